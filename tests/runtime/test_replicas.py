"""Replicas that round differently, as on GPUs, are brought together again."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import autosolve
from autosolve.runtime import runner
from autosolve.torch_internals import local_of
from tests.parity import assert_close
from tests.runtime.twins import Small, rows, twins

OPTIONS = {
    "one pass": {"mesh": (2,), "pins": {"first.*": [Replicate()], "second.weight": [Shard(0)]}},
    "micro-batches": {"recipe": autosolve.Recipe(dp=2, zero=0, micro_batch=1)},
    "offload": {"recipe": autosolve.Recipe(tp=2, offload="optimizer"), "pins": {"first.*": [Replicate()]}},
}


def _replicas_take_the_first_ones_values(name):
    model, plain = twins(lambda: Small(lambda self, x: self.layers(x).square().mean()), **OPTIONS[name])
    drifting, other = local_of(model.first.weight).data, local_of(model.second.weight).clone()
    drifting += 1e-3 * dist.get_rank()
    with mock.patch.object(runner, "CALLS_BETWEEN_CHECKS", 2):
        autosolve.forward_backward(model, (rows(),))
        assert torch.equal(drifting, plain.first.weight) == (dist.get_rank() == 0)
        loss = autosolve.forward_backward(model, (rows(),))
    assert torch.equal(drifting, plain.first.weight) and torch.equal(local_of(model.second.weight), other)
    assert_close(loss, plain(rows()), 1e-12, "the loss")


@pytest.mark.parametrize("name", OPTIONS)
def test_replicas_take_the_first_ones_values(ranks, name):
    ranks(2).run(_replicas_take_the_first_ones_values, name)
