import os

import pytest

from tests.ranks import Pools

os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(4).run(function, *args, **kwargs)` calls the function on 4 gloo ranks and returns their results."""
    pools = Pools()
    yield pools
    pools.close()
