"""What forward reads in Python is never stale, and what it writes there is written in every call."""

import array as arrays
import collections
import contextlib
import contextvars
import copy
import dataclasses
import functools
import gc
import io
import itertools
import multiprocessing
import os
import random
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import autosolve
from autosolve.runtime import traces
from tests.parity import assert_close, assert_same_state, assert_same_step, whole
from tests.runtime.twins import Small, captures, rows, train, twins
from tests.zoo.test_decoders import FLOAT32, gpt2, llama

SCALE, COUNT, TENSOR = 1.0, 0, torch.ones(4).double()
VARIABLE = contextvars.ContextVar("scale", default=1.0)


class Settings:
    scale = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


@functools.cache
def singleton():
    return SimpleNamespace(scale=1.0)


def global_scale():
    return SCALE


def _what_forward_reads_is_watched():
    enclosed, outside, slotted = 1.0, SimpleNamespace(inner={"list": [1.0]}, scale_3=1.0), Slotted()
    array, defaulted = np.ones(3), lambda box=[1.0]: box[0]
    local, shared, packed, trainer = threading.local(), multiprocessing.Value("d"), arrays.array("d", [1]), Settings()
    proxy = weakref.proxy(trainer)

    def set_enclosed(value):
        nonlocal enclosed
        enclosed = value

    ways = {
        "a global in a helper": (lambda: global_scale(), lambda value: globals().update(SCALE=value)),
        "a closure": (lambda: enclosed, set_enclosed),
        "a class": (lambda: Settings.scale, lambda value: setattr(Settings, "scale", value)),
        "a nested list": (lambda: outside.inner["list"][0], lambda value: outside.inner["list"].__setitem__(0, value)),
        "a computed name": (lambda: getattr(outside, f"scale_{len(array)}"), lambda v: setattr(outside, "scale_3", v)),
        "a slot": (lambda: slotted.scale, lambda value: setattr(slotted, "scale", value)),
        "an array": (lambda: float(array[1]), array.fill),
        "a default": (defaulted, lambda value: defaulted.__defaults__[0].__setitem__(0, value)),
        "a singleton": (lambda: singleton().scale, lambda value: setattr(singleton(), "scale", value)),
        "a thread's variable": (lambda: local.scale, lambda value: setattr(local, "scale", value)),
        "a weak proxy": (lambda: proxy.scale, lambda value: setattr(trainer, "scale", value)),
        "shared memory": (lambda: shared.value, lambda value: setattr(shared, "value", value)),
        "a packed array": (lambda: packed[0], lambda value: packed.__setitem__(0, value)),
        "a context variable": (VARIABLE.get, VARIABLE.set),
        "the environment": (lambda: float(os.getenv("TEST_SCALE")), lambda v: os.environ.update(TEST_SCALE=str(v))),
    }
    model, plain = twins()
    for way, (read, write) in ways.items():
        model.function = plain.function = lambda self, x, read=read: self.layers(x) * read()
        before = captures(model)
        for value in (2.0, 2.0, 3.0, 2.0):
            write(value)
            assert_same_step(model, plain, (rows(),))
        assert captures(model) - before == 2, way


def _a_parameters_attributes_are_seen_and_its_gradient_is_not():
    model, plain = twins(lambda: Small(lambda self, x: self.layers(x) * getattr(self.first.weight, "scale", 1.0)))
    for scale in (2.0, 3.0):
        train(model, plain, 1)
        model.first.weight.scale = plain.first.weight.scale = scale
    train(model, plain, 1)
    model.function = lambda self, x: self.layers(x) * (1 if self.first.weight.grad is None else 2)
    with pytest.raises(autosolve.CaptureError, match=r"its \.grad"):
        model(rows())


def _a_new_tensor_needs_no_new_capture():
    model, plain = twins(lambda: Small(lambda self, x: self.layers(x) * TENSOR))
    for step in range(3):
        globals().update(TENSOR=torch.full([4], step + 2.0).double(), SCALE=step)
        model.best_step = step
        train(model, plain, 1)
    assert captures(model) == 1


def _counts_go_on():
    def count(self, x):
        global COUNT
        COUNT += 1
        self.calls += 1
        self.nested.stats["calls"] += 1
        self.array[0] += 1
        return self.layers(x) * self.calls * self.nested.stats["calls"] + float(self.array[0])

    globals().update(COUNT=0)
    model, plain = twins(lambda: Small(count, calls=0, nested=SimpleNamespace(stats={"calls": 0}), array=np.zeros(1)))
    assert (COUNT, model.calls) == (0, 0)
    with mock.patch.object(traces, "MAX_TRACES", 2), pytest.warns(UserWarning, match=r"model\.calls changes"):
        train(model, plain)
    assert (COUNT, model.calls, model.nested.stats, model.array[0]) == (6, 3, {"calls": 3}, 3)


def _a_generator_that_the_model_holds_moves_on():
    for make in (np.random.default_rng, np.random.RandomState, random.Random):
        train(*twins(lambda make=make: Small(lambda self, x: self.layers(x) * self.rng.random(), rng=make(0))))
    with pytest.raises(autosolve.CaptureError, match=r"iterator model\.schedule"):
        twins(lambda: Small(lambda self, x: self.layers(x) * next(self.schedule), schedule=itertools.count(1)))


def _a_generator_without_a_seed_is_made_in_every_call():
    for make in (random.Random, np.random.default_rng):
        model, _ = twins(lambda make=make: Small(lambda self, x: self.layers(x) * (make().random() < 2)))
        before = captures(model)
        model(rows()), model(rows())
        assert captures(model) == before + 2


def _stored_tensors_are_real_and_pass_gradients():
    def stash(self, x):
        hidden = self.first(x).tanh()
        self.penalty, self.parts, self.seen = hidden.square().mean(), {"hidden": [hidden]}, x
        self.recent.append(hidden.detach().sum(0))
        return self.second(hidden) + sum(self.recent).sum()

    model, plain = twins(lambda: Small(stash, recent=collections.deque(maxlen=2)))
    for step in range(6):
        x, before = rows(seed=step), captures(model)
        for module in (model, plain):
            (module(x).square().sum() + 3 * module.penalty + module.parts["hidden"][0].sum()).backward()
        assert_same_state(model, plain)
        assert_close(torch.stack([*model.recent]), torch.stack([*plain.recent]), 1e-9, "the stored sums")
        assert model.seen is x
    assert captures(model) == before


def _a_forward_without_backward_is_let_go():
    model, _ = twins(lambda: Small(lambda self, x: setattr(self, "last", self.first(x)) or self.layers(x)))
    first, teacher = rows(), torch.ones(3)
    references = [weakref.ref(first), weakref.ref(teacher)]
    globals().update(UNRELATED=teacher)
    model(first)
    del first, teacher, globals()["UNRELATED"]
    for _ in range(3):
        model(rows())
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def _buffers_may_be_made_and_grow():
    def grow(self, x):
        if len(x) > len(getattr(self, "table", ())):
            self.register_buffer("table", torch.arange(len(x)).double()[:, None])
        self.register_buffer("mean", x.mean(0))
        return self.layers(x) + self.table[: len(x)]

    model, plain = twins(lambda: Small(grow))
    for count in (4, 6, 4):
        assert_same_step(model, plain, (rows(count),))
    assert type(model.table) is type(model.mean) is torch.Tensor


def _arguments_are_changed_as_in_one_process():
    def note(self, x, log, counter):
        counter.calls += 1
        log["mean"], log["rows"] = x.mean(), len(x)
        return self.layers(x)

    model, _ = twins(lambda: Small(note), {}, SimpleNamespace(calls=0))
    for seed in range(2):
        model(x := rows(seed=seed), log := {}, counter := SimpleNamespace(calls=0))
        assert (log, counter.calls) == ({"mean": pytest.approx(x.mean()), "rows": 4}, 1)
    assert captures(model) == 1


def _printing_happens_in_every_call():
    model, plain = twins(lambda: Small(lambda self, x: print(len(x), "rows") or self.layers(x)))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        train(model, plain, 2)
    assert printed.getvalue() == "4 rows\n" * 4
    with pytest.raises(autosolve.CaptureError, match=r"prints or logs a tensor.*forward hook"):
        twins(lambda: Small(lambda self, x: print(x) or self.layers(x)))


def _assertions_are_checked():
    def checked(self, x):
        hidden = self.first(x)
        torch._assert_async(~hidden.isnan().any(), "an activation is NaN")
        return self.second(hidden) + torch.linalg.cholesky(x.T @ x + torch.eye(6) * x[0, 0].abs()).sum()

    model, plain = twins(lambda: Small(checked))
    train(model, plain, 2)
    with pytest.raises(RuntimeError, match="an activation is NaN"):
        model(rows().index_fill(0, torch.tensor(3), torch.nan))
    with pytest.raises(torch.linalg.LinAlgError):
        model(rows() * 0)


def _rotary_frequencies_grow_and_shrink():
    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        config = transformers.LlamaConfig(**sizes, vocab_size=20, max_position_embeddings=4, rope_parameters=rope)
        return transformers.LlamaForCausalLM(config)

    ids = torch.arange(20).view(2, 10)
    model, plain = autosolve.parallelize(build(), (ids[:, :4],), {"labels": ids[:, :4]}, gap=0.2), build()
    for length in (10, 6, 3, 6):
        assert_same_step(model, plain, (ids[:, :length],), {"labels": ids[:, :length].contiguous()}, FLOAT32)


def _a_set_may_have_another_order_on_each_rank():
    def branches(self, x):
        order = [0, 8] if dist.get_rank() else [8, 0]  # they collide, so the first comes first
        total = 0
        for key in set(order):
            total = total + (self.first(x).sin() * TENSOR.sum() if key else self.other(x * 2).cos())
        return self.second(total)

    def build():
        model = Small(branches)
        model.other = nn.Linear(6, 8).double()
        for layer in (model.first, model.other):
            layer.register_forward_hook(lambda module, args, output: seen.append(output))
        return model

    seen = []
    train(*twins(build), steps=1)
    torch.testing.assert_close(seen[2:], seen[:2])


def _flops_can_be_counted():
    class Child(nn.Module):
        def forward(self, x, weight):
            return x @ weight.T

    model, plain = twins(lambda: Small(lambda self, x: self.child(x, self.first.weight), child=Child()))
    with FlopCounterMode(display=False) as counter:
        model(rows()).sum().backward()
    plain(rows()).sum().backward()
    assert_same_state(model, plain)
    assert counter.get_total_flops() > 0


def _counts_in_c_memory_go_on():
    def counted(self, x):
        with self.shared.get_lock():
            self.shared.value += 1
        self.packed.append(2)
        return self.layers(x) * self.shared.value * sum(self.packed)

    train(*twins(lambda: Small(counted, shared=multiprocessing.Value("i"), packed=arrays.array("i"))))


def _forward_may_mark_ranges_for_the_profiler():
    def marked(self, x):
        with torch.profiler.record_function("layers"):
            return self.layers(x)

    model, plain = twins(lambda: Small(marked))
    train(model, plain)
    assert captures(model) == 1


def _libraries_are_captured_once():
    for build, more in itertools.product((llama, gpt2), ({}, {"output_hidden_states": True})):
        torch.manual_seed(0)
        model, args, kwargs = build()
        autosolve.parallelize(model, args, kwargs, gap=0.2)
        for _ in range(3):
            before = captures(model)
            output = model(*args, **kwargs, **more)
            output.loss.backward()
        assert captures(model) == before
        assert len(output.hidden_states or ()) == (model.config.num_hidden_layers + 1) * len(more)


def _micro_batches_repeat_what_they_can():
    def loss(self, x):
        self.calls += 1
        self.table = torch.arange(4.0).double() if self.table is None else self.table
        self.hidden = self.first(x)
        return (self.second(self.hidden) * self.table).square().mean() * self.calls

    model, plain = twins(lambda: Small(loss, calls=0, table=None), recipe=autosolve.Recipe(dp=2, micro_batch=1))
    for _ in range(3):
        plain(rows()).backward()
        autosolve.forward_backward(model, (rows(),))
        assert_same_state(model, plain)
    assert (model.calls, whole(model.table).tolist()) == (3, [0, 1, 2, 3])
    with pytest.raises(autosolve.CaptureError, match="micro-batches"):
        model.hidden.sum()
    assert_close(autosolve.forward_backward(copy.deepcopy(model), (rows(),)), plain(rows()), 1e-9, "a copy's loss")
    if dist.get_rank() == 0:
        model.first.register_forward_hook(lambda module, args, output: print(output.norm().item()))
    with pytest.raises(autosolve.InputError, match=r'hook 0 of "first".*without micro-batches'):
        autosolve.forward_backward(model, (rows(),))


@pytest.mark.parametrize(
    "case",
    [
        _what_forward_reads_is_watched,
        _a_parameters_attributes_are_seen_and_its_gradient_is_not,
        _a_new_tensor_needs_no_new_capture,
        _counts_go_on,
        _a_generator_that_the_model_holds_moves_on,
        _a_generator_without_a_seed_is_made_in_every_call,
        _stored_tensors_are_real_and_pass_gradients,
        _a_forward_without_backward_is_let_go,
        _buffers_may_be_made_and_grow,
        _arguments_are_changed_as_in_one_process,
        _printing_happens_in_every_call,
        _assertions_are_checked,
        _rotary_frequencies_grow_and_shrink,
        _a_set_may_have_another_order_on_each_rank,
        _flops_can_be_counted,
        _counts_in_c_memory_go_on,
        _forward_may_mark_ranges_for_the_profiler,
        _libraries_are_captured_once,
        _micro_batches_repeat_what_they_can,
    ],
)
def test_on_two_ranks(ranks, case):
    ranks(2).run(case)
