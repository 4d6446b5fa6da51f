"""A backward from some of a rolled loop's results skips the others, as torch's does."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import autosolve
from autosolve.capture import Precision, capture
from tests.parity import assert_same_state, check_model, whole
from tests.rules.checker import THOROUGH, only_when_thorough


def with_infinite_slopes(x, w):
    state, side, roots = x[:, 0] * w, x[:, 0] * w * 0, []
    for t in range(x.shape[1]):
        state = (state * w + x[:, t]).tanh()
        side = (side + state * 0).sqrt()
        roots.append((state * 0).sqrt())
    return state, side, torch.stack(roots)


def delayed(x, w):
    first = second = third = x[:, 0] * w
    for t in range(x.shape[1]):
        first, second, third = (first * w + x[:, t]).tanh(), first.sin() * w, second.cos() + x[:, t] * w
    return third, second, first


def swapped(x, w):
    """Each iteration's gradient reaches only one of the states, and the other's slope is infinite."""
    state, other = x[:, 0] * w * 0, x[:, 0].abs() * w
    for t in range(x.shape[1]):
        state, other = (other * x[:, t].abs()).sqrt(), (state * w).sqrt()
    return other, state


class Looping(nn.Module):
    def __init__(self, function, outputs=slice(None)):
        super().__init__()
        self.function, self.outputs = function, outputs
        self.weight = nn.Parameter(torch.rand(4, dtype=torch.float64))

    def forward(self, x):
        return self.function(x * self.weight, self.weight)[self.outputs]


def example(function, outputs=slice(None)):
    return Looping(function, outputs), (torch.randn(4, 10, 4, dtype=torch.float64),), {}


def differentiate_each_output(function, count):
    torch.manual_seed(0)
    model, args, _ = example(function)
    plain, graph = copy.deepcopy(model), capture(model, args, {}, Precision(), training=True)
    assert "scan" in [node.meta["call"].name for node in graph.live_nodes() if "call" in node.meta]
    autosolve.parallelize(model, args, mesh=(2,), recipe=autosolve.Recipe(dp=2))
    for output in range(count):
        for each in (model, plain):
            each.zero_grad()
            whole(each(*args)[output]).sum().backward()
        assert output or plain.weight.grad.isfinite().all()
        assert_same_state(model, plain)


COUNTS = {with_infinite_slopes: 3, delayed: 3, swapped: 2} if THOROUGH else {with_infinite_slopes: 1}


@pytest.mark.parametrize(("function", "count"), COUNTS.items())
def test_a_backward_from_one_output_gives_the_plain_gradients(ranks, function, count):
    ranks(2).run(differentiate_each_output, function, count)


@only_when_thorough
@pytest.mark.parametrize("function", [delayed, swapped])
def test_iterations_with_a_backward_of_their_own_run_under_random_plans(ranks, function):
    ranks(2).run(check_model, partial(example, function, 0), (2,), (None, 0, 1, 2))
