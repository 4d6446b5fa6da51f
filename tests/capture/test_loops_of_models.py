"""Loops as research code writes them give the plain model's outputs, gradients and buffers."""

import array
import collections
import copy
import dataclasses
import functools
import math
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from autosolve import trees
from autosolve.capture import Precision, capture
from autosolve.capture.loops import rolling
from tests.rules.checker import CPU, THOROUGH, values

T = 11
CASES = []
QUICK = {"counting_in_a_function", "state_whose_last_values_are_unused", "with_a_hook_on_a_listed_state"}
QUICK |= {"filtering_by_a_mapped_type", "adding_to_a_transposed_state", "flattening_the_last_state"}
QUICK |= {"masked_from_a_cache", "scaled_from_numpy"}
Pair = collections.namedtuple("Pair", "h c")


@dataclasses.dataclass
class State:
    h: torch.Tensor


class Model(nn.Module):
    def __init__(self, function, parts):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("memory", torch.randn(3, 4))
        self.register_buffer("betas", torch.linspace(0.1, 0.5, T))
        for name, make in parts.items():
            setattr(self, name, make())

    def step(self, h, x):
        return (self.a(h) + x).tanh()

    def run(self, x):
        h, ys = x[:, 0], []
        for t in range(x.shape[1]):
            h = self.step(h, x[:, t])
            ys.append(h)
        return torch.stack(ys, 1)

    def forward(self, x):
        return self.function(self, x, x[:, 0] * 1)


def case(function=None, **parts):
    """Adds `function(model, x, h)` as a model's forward. `parts` make further submodules."""
    if function is None:
        return lambda function: case(function, **parts)
    CASES.append(pytest.param(function, parts, id=function.__name__))
    return function


def stepping(name, step, **parts):
    """Adds a loop whose iteration is `h = step(model, x, h, t)`."""

    def function(m, x, h):
        ys = []
        for t in range(T):
            h = step(m, x, h, t)
            ys.append(h)
        return torch.stack(ys, 1)

    function.__name__ = name
    case(function, **parts)


def hooked(register, hook):
    module = nn.Linear(4, 4)
    getattr(module, register)(hook)
    return module


def through_c(m, x, h, t):
    return m.c(h).tanh() + x[:, t]


def lengths(x):
    return (x[:, 0, :1].detach().abs() * 6).long()


def places():
    return torch.arange(T)


@functools.lru_cache(maxsize=8)
def triangle(size):
    return torch.ones(size, size, dtype=torch.float64).tril()


STEPS = {
    "truncated": lambda m, x, h, t: m.step(h.detach() if t % 4 == 0 else h, x[:, t]),
    "truncated_once": lambda m, x, h, t: m.step(h.detach() if t == T - 3 else h, x[:, t]),
    "truncated_always": lambda m, x, h, t: m.step(h.detach(), x[:, t]),
    "only_the_last_has_gradients": lambda m, x, h, t: m.step(h, x[:, t]).detach() if t < T - 1 else m.b(h),
    "teacher_forcing": lambda m, x, h, t: m.step(h, x[:, t - 1] if t else m.memory),
    "forcing_a_prefix": lambda m, x, h, t: m.step(h, x[:, t] if t < 5 else m.b(h)),
    "forcing_by_a_mask": lambda m, x, h, t: m.step(h, torch.where((x > 0)[:, t], x[:, t], m.b(h))),
    "greedy": lambda m, x, h, t: m.step(h, F.embedding(h.argmax(-1), m.b.weight)),
    "wrapping_around": lambda m, x, h, t: m.step(h, x[:, t - 2]),
    "clamped_index": lambda m, x, h, t: m.step(h, x[:, min(t + 1, T - 1)] * x[:, max(t - 1, 0)]),
    "sliding_window": lambda m, x, h, t: m.step(h, x[:, t : t + 3].mean(1)),
    "slice_from_the_end": lambda m, x, h, t: m.step(h, x[:, -t - 1 : -t].sum(1)),
    "slice_past_the_end": lambda m, x, h, t: m.step(h, x[:, 2 * t : 2 * t + 2].sum(1)),
    "suffix": lambda m, x, h, t: m.step(h, x[:, t:].mean(1)),
    "listed_index": lambda m, x, h, t: m.step(h, x[:, [t]].squeeze(1)),
    "index_after_none": lambda m, x, h, t: m.step(h, x[None, :, t][0] + x[1, t, None, :] + x[..., t, 2, None]),
    "diagonal": lambda m, x, h, t: m.step(h, (x @ x.mT)[:, t, t, None]),
    "narrowed": lambda m, x, h, t: m.step(h, x.narrow(1, t, 1)[:, 0] + x.select(1, t)),
    "mask_by_length": lambda m, x, h, t: torch.where(lengths(x) > t, m.step(h, x[:, t]), h),
    "mask_by_equality": lambda m, x, h, t: m.step(h, x[:, t]) * (lengths(x) - 1 == t) + h * (t >= lengths(x)),
    "mask_by_method": lambda m, x, h, t: m.step(h, x[:, t]) * lengths(x).gt(t),
    "mask_by_scalar": lambda m, x, h, t: m.step(h, x[:, t]) * (lengths(x).max() > t),
    "causal_mask": lambda m, x, h, t: m.step(h, (x * (places() <= t)[:, None]).sum(1)),
    "mask_in_half": lambda m, x, h, t: m.step(h, (x * ((places() * 257).bfloat16() == t * 257)[:, None]).sum(1)),
    "mask_in_bytes": lambda m, x, h, t: m.step(h, x[:, t]) * (lengths(x).byte() > t * 50 - 100),
    "alibi": lambda m, x, h, t: m.step(h, (x * (-(places() - t).abs().double()).exp()[:, None]).sum(1)),
    "decay": lambda m, x, h, t: m.step(h, x[:, t] * 0.9**t),
    "running_mean": lambda m, x, h, t: h + (m.a(x[:, t]) - h) / (t + 1),
    "time_by_math": lambda m, x, h, t: m.step(h, x[:, t] * math.cos(t)),
    "time_by_numpy": lambda m, x, h, t: m.step(h, x[:, t] * float(np.linspace(0, 1, T)[t])),
    "numpy_comparison": lambda m, x, h, t: m.step(h, x[:, t] * (2 if np.int64(5) == t else 1)),
    "numpy_membership": lambda m, x, h, t: m.step(h, x[:, t] * (2 if t in np.array([4, 6]) else 1)),
    "numpy_equality": lambda m, x, h, t: m.step(h, x[:, t] * (2 if np.array_equal(t, 5) else 1)),
    "numpy_scalar_test": lambda m, x, h, t: m.step(h, x[:, t] * (2 if np.isscalar(t) else 1)),
    "membership": lambda m, x, h, t: m.step(h, x[:, t] * (2 if t in (4, 6) or t in range(8, 9) else 1)),
    "tensor_membership": lambda m, x, h, t: m.step(h, x[:, t] * (2 if t in torch.arange(4, 6) else 1)),
    "named_by_index": lambda m, x, h, t: m.step(h, x[:, t] * len(f"{t * 3}" + str(t * 2))),
    "time_as_tensor": lambda m, x, h, t: m.step(h, torch.tensor(t) * x[:, t]),
    "time_as_full": lambda m, x, h, t: m.step(h, m.betas[torch.full((3, 1), t)]),
    "time_as_fill": lambda m, x, h, t: m.step(h, torch.empty_like(h).fill_(t) + h.new_tensor([t])),
    "rolled_by_index": lambda m, x, h, t: m.step(h.roll(t, 1), x[:, t]),
    "diffusion": lambda m, x, h, t: (h - m.betas[T - 1 - t] * m.a(h)) / (1 - m.betas).cumprod(0)[-t - 1].sqrt(),
    "ddim": lambda m, x, h, t: m.a(h) * m.betas[t] + h * (m.betas[t - 1] if t > 0 else 1),
    "power_iteration": lambda m, x, h, t: F.normalize(h @ m.a.weight @ m.a.weight.T, dim=-1),
    "newton_schulz": lambda m, x, h, t: 1.5 * (g := h / h.norm()) - 0.5 * g @ g.T @ g,
    "sinkhorn": lambda m, x, h, t: (h - h.logsumexp(0, True)).log_softmax(1),
    "slot_attention": lambda m, x, h, t: m.step(h, (x @ m.b(h).T).softmax(-1).mT.matmul(x).mean(0)),
    "attention": lambda m, x, h, t: m.step(h, F.scaled_dot_product_attention(h[:, None], x, x)[:, 0]),
    "straight_through": lambda m, x, h, t: m.step(h + (h.sign() - h).detach(), x[:, t]),
    "checkpointed": lambda m, x, h, t: checkpoint(m.step, h, x[:, t], use_reentrant=False),
    "reentrant": lambda m, x, h, t: checkpoint(m.step, h, x[:, t], use_reentrant=True),
    "ema_buffer": lambda m, x, h, t: m.step(h, m.memory.mul_(0.9).add_(h.detach()).clone()),
    "nested": lambda m, x, h, t: m.run(x * h[:, None])[:, -1] + x[:, t],
    "complex_rotation": lambda m, x, h, t: torch.fft.irfft(torch.fft.rfft(h) * torch.fft.rfft(x[:, t])).tanh(),
    "masked_by_numpy": lambda m, x, h, t: m.step(h, x[:, t] * float((np.arange(T) == t)[5])),
    "masked_fill_by_index": lambda m, x, h, t: m.step(h, x[:, t].masked_fill(x[:, t] > 0, t)),
    "compared_as_tuples": lambda m, x, h, t: m.step(h, x[:, t] * (2 if (t, 1) == (5, 1) or [t] > [8] else 1)),
    "compared_with_a_float": lambda m, x, h, t: m.step(h, x[:, t] * (2 if t > T / 2 else 1)),
    "indexed_by_a_comparison": lambda m, x, h, t: m.step(h, x[:, t] + x[:, t - t + 3] * [1, 2][t > 0]),
    "indexed_twice": lambda m, x, h, t: m.step(h, x[:, t : t + 1][:, 0] + x[0][t] + x[:, -1 - t : T - t].sum(1)),
    "under_autocast": lambda m, x, h, t: (
        torch.autocast("cpu")(torch.matmul)(h.float(), x[:, t].T.float())[:, :1] * x[:, t]
    ),
    "without_gradients_inside": lambda m, x, h, t: m.step(h, torch.no_grad()(m.step)(h, x[:, t])),
    "shape_of_an_item": lambda m, x, h, t: m.step(h, x[:, t] * x[:, t].stride(0) / 40),
    "in_eval_mode_by_turns": lambda m, x, h, t: m.step(h, x[:, t] * m.a.train(not m.a.training).training),
    "masked_from_a_cache": lambda m, x, h, t: m.step(h @ triangle(4), x[:, t]),
    "scaled_from_numpy": lambda m, x, h, t: m.step(h, x[:, t]) * torch.from_numpy(np.linspace(0, 1, 4)),
    "kalman": lambda m, x, h, t: torch.linalg.solve_ex(m.a.weight + torch.eye(4), (h + x[:, t]).T)[0].T.contiguous(),
    "crf": lambda m, x, h, t: (h[:, :, None] + m.a.weight + x[:, t, None]).logsumexp(1),
    "scattering": lambda m, x, h, t: m.step(h.scatter(1, h.argmax(1, True), x[:, t, :1]), x[:, t]),
}
for name, step in STEPS.items():
    stepping(name, step)
stepping("spectral_norm", through_c, c=lambda: parametrizations.spectral_norm(nn.Linear(4, 4)))
stepping("spectral_norm_hook", through_c, c=lambda: nn.utils.spectral_norm(nn.Linear(4, 4)))
stepping("weight_norm", through_c, c=lambda: parametrizations.weight_norm(nn.Linear(4, 4)))
stepping("batch_norm", through_c, c=lambda: nn.BatchNorm1d(4))
stepping(
    "instance_norm",
    lambda m, x, h, t: m.c(x.mT * h[..., None]).amax(2),
    c=lambda: nn.InstanceNorm1d(4, track_running_stats=True),
)
stepping("forward_hook", through_c, c=lambda: hooked("register_forward_hook", lambda _, args, y: y * args[0]))
stepping("pre_hook", through_c, c=lambda: hooked("register_forward_pre_hook", lambda _, args: args[0].sin()))
stepping("backward_hook", through_c, c=lambda: hooked("register_full_backward_hook", lambda _, g, __: (g[0] * 2,)))


def scaled(name, make, draw):
    """Adds a loop that scales each input by `draw(state)`, for Python state from `make()`."""

    def function(m, x, h):
        state = make()
        for t in range(T):
            h = m.step(h, x[:, t] * draw(state))
        return h

    function.__name__ = name
    case(function)


def count_in_item(state):
    state[0] += 1
    return 2 if state[0] == 6 else 1


def count_in_attribute(state):
    state.n = getattr(state, "n", 0) + 1
    return 2 if state.n == 6 else 1


class Slotted:
    __slots__ = ("n",)


scaled("scheduled_sampling", lambda: random.Random(0), lambda generator: generator.random() < 0.7)
scaled("sampling_by_numpy", lambda: np.random.default_rng(0), lambda generator: float(generator.random() < 0.7))
scaled("sampling_by_old_numpy", lambda: np.random.RandomState(0), lambda generator: float(generator.rand() < 0.7))
scaled("counting_in_numpy", lambda: np.zeros(1), count_in_item)
scaled("counting_in_a_large_array", lambda: np.zeros(1 << 20, np.int8), count_in_item)
scaled("counting_in_an_array", lambda: array.array("i", [0]), count_in_item)
scaled("counting_in_bytes", lambda: bytearray(1), count_in_item)
scaled("counting_in_a_counter", collections.Counter, count_in_item)
scaled("counting_in_a_tensor", lambda: torch.zeros(1), count_in_item)
scaled("counting_in_a_thread", threading.local, count_in_attribute)
scaled("counting_in_a_slot", Slotted, count_in_attribute)
scaled("counting_in_a_function", lambda: lambda: None, count_in_attribute)
scaled("counting_in_a_class", lambda: type("Counts", (), {}), count_in_attribute)
scaled("popping_a_schedule", lambda: [1] * 5 + [2] * 6, list.pop)
scaled("rotating_a_schedule", lambda: collections.deque([1] * 5 + [2] * 3), lambda ring: ring.rotate() or ring[0])
scaled("growing_a_set", set, lambda seen: seen.add(len(seen)) or 1 + (len(seen) == 6))


@case(c=lambda: nn.GRUCell(4, 4), d=lambda: nn.LSTMCell(4, 4))
def bidirectional(m, x, h):
    ahead, behind, pair = [], [], None
    for t in range(T):
        h = m.c(x[:, t], h)
        ahead.append(h)
    for t in range(T - 1, -1, -1):
        pair = m.d(x[:, t], pair)
        behind.append(pair[0])
    behind.reverse()
    return torch.cat([torch.stack(ahead, 1), torch.stack(behind, 1)], -1)


@case
def inserting_in_front(m, x, h):
    ys = []
    for t in reversed(range(T)):
        h = m.step(h, x[:, t])
        ys.insert(0, h)
    return torch.stack(ys)


@case
def stacked_and_called_again(m, x, h):
    for _ in range(2):
        x = m.run(x) + m.run(x.flip(1)[:, :9]).mean(1, True)
    return x


@case
def over_the_last_list(m, x, h):
    ys, zs = [], []
    for t in range(T):
        ys.append(m.a(x[:, t]))
    for _ in range(T):
        h = m.step(h, torch.stack(ys).mean(0))
        zs.append(h)
    return torch.stack(ys + zs)


@case
def ring_in_a_deque(m, x, h):
    ring = collections.deque([h] * 3, maxlen=3)
    for t in range(T):
        ring.append(m.step(ring[0], x[:, t]))
    return ring[-1]


@case
def ring_in_a_list(m, x, h):
    ring = [m.a(h)] * 4
    for t in range(T):
        ring.append(m.step(ring.pop(0), x[:, t]))
    return torch.stack(ring)


@case
def ring_of_zeros(m, x, h):
    ring = [torch.zeros_like(h)] * 5
    for t in range(T):
        ring = [*ring[1:], m.step(ring[0], x[:, t])]
    return ring[-1]


@case
def ring_in_a_tensor(m, x, h):
    ring = x[:, :3]
    for t in range(T):
        ring = ring.roll(1, 1)
        ring[:, 0] = m.step(ring.sum(1), x[:, t])
    return ring


@case
def swapping_buffers(m, x, h):
    old, new = h.clone(), torch.zeros_like(h)
    for t in range(T):
        new.copy_(old * 0.5 + x[:, t])
        old, new = new, old
    return old, new


@case
def rotating_layers(m, x, h):
    layers = [m.a, m.a, m.a, m.b]
    for t in range(T):
        layers = layers[1:] + layers[:1]
        h = layers[0](h) + x[:, t]
    return h


@case
def rotating_weights(m, x, h):
    weights = m.a.weight, m.b.weight, m.a.weight
    for t in range(T):
        weights = *weights[1:], weights[0]
        h = h @ weights[0] + x[:, t]
    return h


@case
def ode_with_a_float_time(m, x, h):
    time = 0.0
    for _ in range(T):
        h = h + 0.1 * m.a(h) * time
        time += 0.1
    return h


@case
def ode_with_a_tensor_time(m, x, h):
    time = h.new_zeros(1)
    for _ in range(T):
        h = h + 0.1 * m.a(h) * time.sin()
        time += 0.1
    return h, time


@case
def ode_over_a_grid(m, x, h):
    grid = torch.linspace(0, 1, T + 1) ** 2
    for start, end in zip(grid[:-1], grid[1:]):  # noqa: RUF007
        h = h + (end - start) * m.a(h + start * m.a(h))
    return h


@case
def returns_written_backwards(m, x, h):
    out = torch.zeros_like(x)
    for t in reversed(range(T - 1)):
        out[:, t] = m.a(x[:, t]) + 0.9 * out[:, t + 1]
    return out


@case
def advantages(m, x, h):
    out, last = torch.zeros_like(x), 0
    with torch.no_grad():
        for t in reversed(range(T)):
            out[:, t] = last = x[:, t] - (m.memory if t == T - 1 else x[:, t + 1]) + 0.9 * last
    return out * m.a(x)


@case
def written_twice(m, x, h):
    out = x.new_zeros(3, T + 1, 4)
    for t in range(T):
        h = m.step(h, x[:, t])
        out[:, t + 1] = h
        out[:, t] = h * 2
    return out


@case
def written_then_changed(m, x, h):
    out, other = torch.zeros_like(x), torch.zeros(T, 3, 4)
    for t in range(T):
        h = m.a(h) + x[:, t]
        out[:, t], other[t] = h, h.sum(0)
        h.relu_()
    return out, other


@case
def written_through_views(m, x, h):
    out = torch.zeros_like(x)
    for row, source in zip(out.unbind(1), x.detach().unbind(1)):
        row.copy_(source * 2)
    return m.a(out)


@case
def reading_what_a_later_write_changes(m, x, h):
    y = x * 1
    for t in range(T - 1):
        row = y[:, t]
        h = h + row
    y.mul_(2)
    return h + row


@case
def chunked_loss(m, x, h):
    total, targets = h.new_zeros(1), x.argmax(-1).flatten()
    for part, target in zip(x.flatten(0, 1).split(4), targets.split(4)):
        total += F.cross_entropy(m.a(part), target, reduction="sum")
    return total


@case
def online_softmax(m, x, h):
    top, total = torch.full_like(h, -math.inf), torch.zeros_like(h)
    for start in range(0, 33, 4):
        scores = m.a(x.repeat(1, 3, 1))[:, start : start + 4]
        new = torch.maximum(top, scores.amax(1))
        top, total = new, total * (top - new).exp() + (scores - new[:, None]).exp().sum(1)
    return total.log() + top


@case
def growing_cache(m, x, h):
    keys = x[:, :1]
    for t in range(T):
        keys = torch.cat([keys, m.step(keys.mean(1), x[:, t])[:, None]], 1)[:, -5:]
    return keys


@case
def state_in_containers(m, x, h):
    pair, table, state = Pair(h, h), {"h": h}, State(h)
    for t in range(T):
        pair = Pair(m.step(pair.c, x[:, t]), pair.h)
    for t in range(T):
        table["h"], state.h = m.step(state.h, x[:, t]), m.b(table["h"])
    return pair.h, table["h"], state.h


@case
def state_in_a_buffer(m, x, h):
    for t in range(T):
        h = m.step(h, x[:, t] + m.memory)
        m.memory = h.detach()
    return h


@case
def state_in_a_closure(m, x, h):
    def step(row):
        nonlocal h
        h = m.step(h, row)

    for t in range(T):
        step(x[:, t])
        h = h * 2
    return h


@case
def halting(m, x, h):
    done, steps = torch.zeros(3, 1, dtype=torch.bool), torch.zeros(3, 1, dtype=torch.long)
    for t in range(T):
        h = torch.where(done, h, m.step(h, x[:, t]))
        done = done | (h[:, :1] > 0.8)
        steps = steps + ~done
    return h, steps


@case
def skipping(m, x, h):
    for t in range(T):
        if t in (0, T - 1):
            continue
        h = m.step(h, x[:, t])
    else:
        h = h * t
    return h


@case
def with_a_gradient_for_one_step(m, x, h):
    for t in range(T):
        h = m.b(h) if t == 0 else m.step(h if t == T - 1 else h.detach(), x[:, t])
    return h


@case
def state_whose_last_values_are_unused(m, x, h):
    h, ys, gate = m.a(h).exp(), [], (places() < T - 2).double()
    for t in range(T):
        ys.append(h * 2 if t < T - 1 else x[:, t])
        h = (h * gate[t]).sqrt()
    return torch.stack(ys)


@case
def with_a_weight_that_gets_no_gradient(m, x, h):
    side = h
    for t in range(T):
        h, side = m.step(h, x[:, t]), m.b(side) + h
    return h


@case
def changing_an_input_afterwards(m, x, h):
    y = x * 1
    for t in range(T):
        h = (h + y[:, t]).sin()
    y.zero_()
    return h


@case
def with_a_hook_on_each_state(m, x, h):
    for t in range(T):
        h = m.step(h, x[:, t])
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h


@case
def with_a_hook_on_a_constant(m, x, h):
    bias = m.b(h)
    bias.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    for _ in range(T):
        h = m.step(h, bias)
    return h


@case
def with_a_hook_on_the_previous_state(m, x, h):
    for t in range(T):
        previous, h = h, m.step(h, x[:, t])
    previous.register_hook(lambda gradient: gradient * 3)
    return h


@case
def with_a_hook_on_a_listed_state(m, x, h):
    ys = []
    for t in range(T):
        previous, h = h, m.step(h, x[:, t])
        ys.append(h)
    previous.register_hook(lambda gradient: gradient * 3)
    return torch.stack(ys)


@case
def changing_an_output_in_the_last_iteration(m, x, h):
    ys = [h]
    for t in range(T):
        if t == T - 1:
            ys[-1].mul_(2)
        ys.append(m.a(ys[-1] + x[:, t]))
    return torch.stack(ys)


@case
def changing_an_output_through_its_base(m, x, h):
    both, ys = torch.cat([h, h], 1), []
    for t in range(T):
        previous, both = both, both.sin() + x[:, t].repeat(1, 2)
        ys.append(both[:, :4])
    previous.detach().mul_(1)
    return torch.stack(ys).detach() * h


@case
def changing_a_state_that_nothing_reads(m, x, h):
    ys, y = [], h
    for t in range(T):
        previous, y = y, m.a(x[:, t])
        ys.append(y)
    previous.mul_(2)
    return torch.stack(ys)


@case
def in_two_lists(m, x, h):
    ys, zs = [], []
    for t in range(T):
        h = m.step(h, x[:, t])
        ys.append(h)
        zs += [h.float() if t else h]
    return torch.cat(ys[::-1], -1), torch.cat(zs), torch.stack(tuple(ys) * 2, -2)


@case
def reassigning_what_it_iterates_over(m, x, h):
    for row in x.transpose(0, 1):
        x = x.roll(1, 1)
        h = m.step(h, row + x[:, 0])
    return h


@case
def adding_to_a_transposed_state(m, x, h):
    state = m.a.weight * 1
    for t in range(T):
        state = state.T + x[0, t]
        flat = state.contiguous()
        flat.mul_(0.5)
    return state


@case
def keeping_the_best(m, x, h):
    best, where = h, torch.zeros(3, 4, dtype=torch.long)
    for t in range(T):
        better = x[:, t] > best
        best, where = torch.where(better, x[:, t], best), torch.where(better, places()[t], where)
    return best, where


@case
def checkpointed_as_a_whole(m, x, h):
    return checkpoint(m.run, x, use_reentrant=False) + checkpoint(m.run, x * 2, use_reentrant=True)


@case
def projecting_without_gradients(m, x, h):
    for t in range(T):
        h += m.a(x[:, t])
        with torch.no_grad():
            h.clamp_(-1, 1)
    return h


@case
def warming_up_without_gradients(m, x, h):
    with torch.no_grad():
        for t in range(T):
            h = m.step(h, x[:, t])
    for t in range(T):
        with torch.set_grad_enabled(t == T - 1):
            h = m.step(h, x[:, t])
    return h


@case
def flattening_the_last_state(m, x, h):
    state = h.T * 1
    for t in range(T):
        previous, state = state, state * 0.5 + x[:, t].T
    flat = previous.T.reshape(-1)
    flat.mul_(2)
    return previous.detach() * state


@case
def flattening_a_joined_list(m, x, h):
    ys = []
    for t in range(T):
        ys.append(m.a(x[:, t]).view(1, 2, 2, 3).permute(0, 3, 1, 2))
    joined = torch.cat(ys)
    joined.contiguous().mul_(2)
    return joined


@case
def flattening_an_item(m, x, h):
    y = x.transpose(0, 1).contiguous().detach()
    for t in range(T):
        y[t].reshape(-1).mul_(2)
        h = m.step(h, x[:, t])
    return h, y


@case
def changing_rows_in_place(m, x, h):
    y = m.a(x)
    for t in range(1, T):
        y[:, t] += y[:, t - 1]
    for t in range(T):
        y[:, t].mul_(0.5)
    return y


@case
def changing_a_view_of_what_it_reads(m, x, h):
    y = m.a(x)
    first = y[:, 5]
    for t in range(T):
        first += 1
        h = h.sin() + y[:, t]
    return h


@case
def with_the_index_in_an_attribute(m, x, h):
    holder = State(0)
    for t in range(T):
        h = m.step(h, x[:, holder.h])
        holder.h = t
    return h


@case
def with_a_deferred_closure(m, x, h):
    pending = None
    for t in range(T):
        h = pending() if pending else h
        pending = lambda: m.step(h, x[:, t])  # noqa: B023, E731
    return h


@case
def with_a_view_of_the_state(m, x, h):
    for t in range(T):
        if t:
            h = h + part.sum(1, True)  # noqa: F821
        h = m.step(h, x[:, t])
        part = h[:, :2]  # noqa: F841
    return h


@case
def with_mixed_types(m, x, h):
    h, out = h.float(), torch.zeros(3, T, 4, dtype=torch.long)
    ys = [h]
    for t in range(T):
        h = h * 0.5 + x[:, t]
        out[:, t] = h * 10
        ys.append(h)
    return torch.stack(ys), out


@case
def calling_itself(m, x, h, depth=1):
    for t in range(T):
        h = calling_itself(m, x, h, 0) if depth and t == T - 1 else m.step(h, x[:, t])
    return h


@case
def with_a_hook_on_the_state_in_the_last_iteration(m, x, h):
    ys = []
    for t in range(T):
        if t == T - 1:
            h.register_hook(torch.sign)
        h = m.step(h, x[:, t])
        ys.append(h)
    return torch.stack(ys)


@case
def with_a_zero_output_that_is_dropped(m, x, h):
    ys = []
    for t in range(T):
        ys.append(m.a(x[:, t]))
        h = h * x[:, t]
    ys.pop()
    return torch.stack(ys[1:]), h.detach()


def listed(m, x):
    ys = []
    for t in range(T):
        ys.append(m.a(x[:, t]))
    return ys


@case
def filtering_by_the_first_type(m, x, h):
    ys = listed(m, x)
    return torch.stack(ys), sum(y for y in ys if type(y) is type(h))


@case
def filtering_by_a_mapped_type(m, x, h):
    ys = listed(m, x)
    return torch.stack(ys) / [*map(type, ys)].count(h.__class__)


@case
def comparing_a_state_with_the_list(m, x, h):
    ys = []
    for t in range(T):
        previous, h = h, m.step(h, x[:, t])
        ys.append(h)
    return torch.stack(ys) * position_of(previous, ys)


def position_of(tensor, items):
    return sum(at for at, item in enumerate(items) if item is tensor)


def evaluate(graph, tensors):
    """Returns the value of each live node, given the sources' by kind and name."""
    found = {s.node: tensors.get((s.kind, s.name), s.constant) for s in graph.sources}
    for node in filter(graph.live_nodes().__contains__, graph.graph.nodes):
        if call := node.meta.get("call"):
            result = call.bind(CPU)(*map(found.get, node.meta["operands"]))
            found.update(zip(node.meta["results"], result) if call.returns_many else [(node, result)])
    return found


@pytest.mark.parametrize(("function", "parts"), [each for each in CASES if THOROUGH or each.id in QUICK])
def test_a_model_with_a_loop_gives_the_plain_numbers(function, parts, monkeypatch):
    monkeypatch.setattr(rolling, "MIN_ITERATIONS_WITH_WEIGHTS", rolling.MIN_ITERATIONS)
    torch.manual_seed(0)
    model, x = Model(function, parts).double(), values(3, T, 4)
    graph = capture(model, (x,), {}, Precision(), training=True)

    def state():
        parameters = {("parameter", name): tensor for name, tensor in model.named_parameters()}
        return parameters | {("buffer", name): tensor for name, tensor in model.named_buffers()} | {("input", "x"): x}

    before, outputs = copy.deepcopy(state()), trees.tensors_in(model(x), "output")
    tangents = {name: values(*out.shape).detach().to(out.dtype) for name, out in outputs.items() if out.requires_grad}
    torch.autograd.backward([outputs[name] for name in tangents], list(tangents.values()))
    with torch.no_grad():
        found = evaluate(graph, before | {("tangent", name): tangent for name, tangent in tangents.items()})

    def by_name(nodes):
        return {(source.kind, source.name): found[node] for source, node in nodes.items()}

    torch.testing.assert_close({name: found[node] for name, node in graph.outputs.items()}, outputs)
    gradients = {name: tensor.grad for name, tensor in state().items() if tensor.grad is not None}
    torch.testing.assert_close(by_name(graph.gradients), gradients)
    torch.testing.assert_close(before | by_name(graph.updates), state())
