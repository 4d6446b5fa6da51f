"""Records one iteration of a loop in a graph of its own, and checks that it can stand for all the others."""

import itertools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autosolve import torch_internals
from autosolve.capture.calls import TensorSpec
from autosolve.capture.loops.scan_recorder import ScanRecorder, ancestors, placeholder, same_value
from autosolve.capture.loops.stand_ins import CannotRoll, laid_out_as
from autosolve.capture.loops.windows import Window, split_subscript
from autosolve.capture.recorder import Recorder
from autosolve.capture.state.keys import metadata_of

_REFUSED_FUNCTIONS = frozenset(
    [
        # These reach into autograd's graph, which a rolled loop does not have for each iteration.
        *("grad", "backward", "register_hook", "retain_grad", "requires_grad_", "grad_fn", "is_leaf", "__set__"),
        # These depend on memory, which may be laid out otherwise in each iteration.
        *("is_contiguous", "storage_offset", "data_ptr", "as_strided", "as_strided_", "_base", "_version"),
    ]
)


class TensorValue(NamedTuple):
    """What a tensor stands for at one moment. Its version would miss changes through `data` and `detach_`."""

    tensor: Tensor
    node: fx.Node
    requires_grad: bool

    @staticmethod
    def of(recorder: Recorder, tensor: Tensor) -> "TensorValue":
        return TensorValue(tensor, recorder.traced(tensor).node, tensor.requires_grad)

    def is_current(self, recorder: Recorder) -> bool:
        return self[1:] == TensorValue.of(recorder, self.tensor)[1:]


@dataclass(eq=False)
class Input:
    """A tensor from before the iteration, or a window's part of one, and the copy that the iteration gets instead."""

    outer: Tensor
    window: Window | None
    node: fx.Node
    leaf: Tensor
    copy: Tensor

    @property
    def first_value(self) -> TensorValue:
        return TensorValue(self.copy, self.node, self.leaf.requires_grad)

    @property
    def is_changed(self) -> bool:
        return torch_internals.version_of(self.copy) > 0


class BodyRecorder:
    """Stands between the model and torch for one iteration, and gives it placeholders for all earlier tensors.

    `close` sorts those into the scan's operands: *carries*, which an iteration hands to the next, *sequences*, of which
    each iteration reads one part, and *constants*. Its results are the new carries and the values that are stacked.
    """

    def __init__(self, recorder: Recorder, site: Hashable, length: int) -> None:
        self.recorder, self.site, self.length = recorder, site, length
        self.graph, self._has_gradients = fx.Graph(), torch.is_grad_enabled()
        self._inputs: dict[Hashable, Input] = {}
        self._made: dict[int, Any] = {}  # what the iteration's calls have returned
        self._writes: list[tuple[Tensor, Window, Tensor]] = []

    def require(self, condition: Any, is_unsettled: bool = False) -> None:
        """Gives up rolling this loop unless the condition holds."""
        if not condition:
            raise CannotRoll(self.site, is_unsettled)

    def input_for(self, outer: Tensor, key: Hashable, window: Window | None = None) -> Input:
        if key not in self._inputs:
            spec = TensorSpec.of(outer)
            node, leaf = placeholder(self.recorder, window.item_of(spec) if window else spec)
            with torch.enable_grad():
                # Autograd lets no leaf change in place.
                copy = _Unrecorded.apply(self.recorder, leaf.requires_grad_(outer.requires_grad))
            self._made[id(copy)] = copy
            self._inputs[key] = Input(outer, window, node, leaf, copy)
        return self._inputs[key]

    def inner(self, tensor: Tensor) -> Tensor:
        """Returns what stands for a tensor in this graph."""
        return tensor if id(tensor) in self._made else self.input_for(tensor, id(tensor)).copy

    def outer_of(self, value: Any) -> Any:
        """Returns the earlier tensor that `value` stands for, as after `state += x`, or else `value`."""
        return next(
            (given.outer for key, given in self._inputs.items() if given.copy is value and type(key) is int), value
        )

    def call(self, run: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a torch function of the model's in this graph."""
        name = getattr(func, "__name__", "")
        self.require((getattr(func.__self__, "__name__", "") if name == "__get__" else name) not in _REFUSED_FUNCTIONS)
        if func in (Tensor.__getitem__, Tensor.__setitem__) and (split := split_subscript(*args[:2])):
            outer, (window, rest) = args[0], split
            self.require(id(outer) not in self._made, is_unsettled=True)  # the first iteration may have made it
            if func is Tensor.__getitem__:
                args = self.input_for(outer, (id(outer), window), window).copy, rest
            else:
                self.require(all(entry is None or entry is ... or entry == slice(None) for entry in rest))
                self.require(torch.is_grad_enabled() == self._has_gradients)  # `apply` writes in the loop's own mode
                part = torch.zeros(window.item_of(TensorSpec.of(outer)).shape, dtype=outer.dtype)
                self._made[id(part)] = part
                self._writes.append((outer, window, part))
                args = part, rest, args[2]
        args, keywords = torch_internals.map_tensors(self.inner, (args, list(kwargs.values())))
        result = run(func, args, dict(zip(kwargs, keywords)))
        self._made |= {id(item): item for item in (result if isinstance(result, tuple | list) else [result])}
        return result

    def close(self, variables: Sequence[tuple[Input, Tensor]], appended: Sequence[Tensor]) -> None:
        """Ends the iteration, given the new value of each variable and what it has appended to each list."""
        new = {given: self.inner(value) for given, value in variables}
        stacked = [*map(self.inner, appended), *(part for _, _, part in self._writes)]
        inputs = list(self._inputs.values())
        self._changed = [given for given in inputs if given.is_changed]
        self._check_changes(inputs, new)
        new |= {given: given.copy for given in self._changed}
        self._replaced = list(new)
        for given, result in new.items():
            self.require(_form_of(given.outer) == _form_of(result), is_unsettled=True)

        self._sort_operands(inputs, new, stacked)
        # A scalar is usually a loss over the batch, which could then not be split.
        self.require(self.operands and self.results and all(result.dim() for result in self.results))
        self._check_aliases()
        self._check_autograd(inputs)
        groups = self.carries, self.sequences, self.constants
        self._scans = ScanRecorder(self.recorder, self.graph, self.length, groups, self.results, self.require)

    def _sort_operands(self, inputs: Sequence[Input], new: dict[Input, Tensor], stacked: Sequence[Tensor]) -> None:
        # A variable that is assigned before it is read need not be carried.
        used = {node for call in self.graph.nodes for node in call.meta.get("operands", ())}
        used.update(self.recorder.traced(tensor).node for tensor in (*stacked, *new.values()))
        self.carries = [given for given in new if given.node in used or given.is_changed]
        self.results = [*(new[given] for given in self.carries), *stacked]
        live = ancestors([self.recorder.traced(result).node for result in self.results])
        others = [given for given in inputs if given.node in live and given not in new]
        self.sequences = [given for given in others if given.window]
        self.constants = [given for given in others if not given.window]
        self.operands = [*self.carries, *self.sequences, *self.constants]

    def _check_changes(self, inputs: Sequence[Input], variables: Container[Input]) -> None:
        """Checks that each change in place is to one whole tensor in all iterations, and shows in its version."""
        self.require(not any(given.window for given in self._changed))
        self.require(not any(given in variables for given in self._changed), is_unsettled=True)
        self.require(all(given.is_changed or given.first_value.is_current(self.recorder) for given in inputs))

    def _check_aliases(self) -> None:
        # What one iteration changes in place, the next must not see under another name.
        shares = torch_internals.shares_memory
        changed = [*(given.outer for given in self._changed), *(outer for outer, _, _ in self._writes)]
        read = [given.outer for given in self.operands if not given.is_changed]
        self.require(not any(itertools.starmap(shares, itertools.combinations(changed, 2))))
        self.require(not any(itertools.starmap(shares, itertools.product(changed, read))))
        # The results become tensors of their own, so none may be a view that a later change should show in. The only
        # such pairs are the changed tensors, each with itself.
        lasting = [given.copy for given in (*self.sequences, *self.constants, *self._changed)]
        self.require(sum(itertools.starmap(shares, itertools.product(self.results, lasting))) == len(self._changed))

    def _check_autograd(self, inputs: Sequence[Input]) -> None:
        self.require(torch.is_grad_enabled() or not any(result.requires_grad for result in self.results))
        leaves = {id(given.leaf) for given in inputs}
        for node in _autograd_nodes(self.results):
            self.require(not hasattr(node, "variable") or id(node.variable) in leaves)
            # The Python of a custom backward would run once for all iterations.
            function = torch_internals.custom_function_of(node)
            self.require(function is None or function.__module__.startswith("autosolve.capture."))

    def state(self) -> list[Tensor]:
        """Returns the tensors from before the iteration that it replaces or writes to."""
        return [*(given.outer for given in self._replaced), *(outer for outer, _, _ in self._writes)]

    def aliased(self, lasts: dict[Input, Tensor]) -> list[Tensor]:
        """Returns the first and the last values of the variables, which in the plain loop may share their memory.

        Here they do not, so the model must not change them in place afterwards.
        """
        variables = [given for given in self._replaced if not given.is_changed]
        return [*(given.outer for given in variables), *(lasts[given] for given in variables if given in lasts)]

    def apply(self) -> tuple[dict[Input, Tensor], Sequence[Tensor]]:
        """Records all iterations in the model's graph. Returns the last carries, and a stack for each list."""
        operands = [given.window.read(given.outer) if given.window else given.outer for given in self.operands]
        results = self._scans.apply(operands)
        lasts = {given: laid_out_as(last, given.outer) for given, last in zip(self.carries, results)}
        stacks = results[len(self.carries) :]
        appended = len(stacks) - len(self._writes)
        for (outer, window, _), parts in zip(self._writes, stacks[appended:]):
            window.write(outer, parts)
        for given in self._changed:
            given.outer.copy_(lasts[given])
        return lasts, stacks[:appended]


def _form_of(tensor: Tensor) -> Hashable:
    """Returns what a carry must keep. Its strides decide whether `contiguous` and `reshape` give views or copies."""
    return metadata_of(tensor), tuple(stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1)


class _Unrecorded(torch.autograd.Function):
    """A copy that autograd sees and the graph does not."""

    @staticmethod
    def forward(ctx: Any, recorder: Recorder, leaf: Tensor) -> Any:
        return same_value(recorder, leaf)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, gradient


def _autograd_nodes(tensors: Sequence[Tensor]) -> Iterator[Any]:
    pending, seen = [tensor.grad_fn for tensor in tensors], set[Any]([None])
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
