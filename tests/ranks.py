"""The pools of real gloo ranks behind the `ranks` fixture.

    def total(offset):                    # at module level; the process group is running
        value = torch.tensor(dist.get_rank() + offset)
        dist.all_reduce(value)
        return value

    def test_total(ranks):
        assert ranks(2).run(total, 1) == [3, 3]

Arguments and results are pickled, so return plain tensors and not DTensors.
"""

import os

from autosolve.cli.local_ranks import LocalRanks

TIMEOUT = float(os.environ.get("AUTOSOLVE_TEST_TIMEOUT", "180"))
PRELOAD = [
    "pytest",
    "torch.distributed.checkpoint",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
]


class Pools:
    """One pool for each world size, started on first use."""

    def __init__(self):
        self._pools = {}

    def __call__(self, size):
        if size not in self._pools:
            self._pools[size] = LocalRanks(size, timeout=TIMEOUT, preload=PRELOAD)
        return self._pools[size]

    def close(self):
        for pool in self._pools.values():
            pool.close()
