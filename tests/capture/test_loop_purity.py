"""A loop rolls only if all the code in C that it can call is known to be pure."""

import ctypes
import functools
import math
import operator
import os
import random
import sys
import time

import numpy as np
import pytest
import torch

from autosolve.capture import Precision, capture
from tests.rules.checker import THOROUGH, Function, values

LIBC = ctypes.CDLL(None)
RAND = LIBC.rand
CLOCK = functools.partial(time.perf_counter)
UNCACHED = functools.lru_cache(maxsize=0)(os.urandom)
CACHED = functools.lru_cache(maxsize=1)(lambda: RAND())

IMPURE = {
    "ctypes": lambda: RAND(),
    "partial": lambda: CLOCK(),
    "map": lambda: max(map(os.urandom, [1]))[0],
    "clock": lambda: time.perf_counter(),
    "interpreter": lambda: sys.getallocatedblocks(),
    "new generator": lambda: random.Random().random(),
    "new NumPy generator": lambda: np.random.default_rng().random(),
    "new torch generator": lambda: torch.Generator().seed() % 7,
    "torch's seed": lambda: torch.seed() % 7,
    "empty cache": lambda: UNCACHED(1)[0],
    "cleared cache": lambda: CACHED.cache_clear() or CACHED(),
}
PURE = {
    "cache": lambda: CACHED(),
    "plain values": lambda: math.sqrt(len("a b".split())) + max(sorted({1: 2}.values())),  # noqa: SIM905
    "NumPy": lambda: functools.reduce(operator.mul, [np.sqrt(2.0), np.ones(2).sum()]),
}


def is_rolled(number):
    def function(x):
        for _ in range(10):
            x = x.sin() * float(number())
        return x

    graph = capture(Function(function), (values(2),), {}, Precision(), training=False)
    return "scan" in [node.meta["call"].name for node in graph.live_nodes() if "call" in node.meta]


@pytest.mark.parametrize("name", IMPURE if THOROUGH else [*IMPURE][:3])
def test_a_loop_that_calls_impure_code_stays_unrolled(name):
    assert not is_rolled(IMPURE[name])


@pytest.mark.parametrize("name", PURE)
def test_a_loop_that_calls_pure_code_is_rolled(name):
    assert is_rolled(PURE[name])


def test_each_iteration_gets_its_own_value_from_a_function_in_c():
    def function(x):
        LIBC.srand(1)
        for _ in range(10):
            x = x * float(RAND())
        return x

    graph = capture(Function(function), (values(2),), {}, Precision(), training=False)
    LIBC.srand(1)
    factors = [node.meta["call"].arguments["other"] for node in graph.graph.nodes if "call" in node.meta]
    assert factors == [RAND() for _ in range(10)]
