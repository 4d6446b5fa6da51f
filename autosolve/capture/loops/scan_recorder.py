"""Records the `scan` calls that stand for a rolled loop, forward and backward, from the graph of one iteration."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from autosolve import torch_internals
from autosolve.capture.calls import TensorSpec
from autosolve.capture.composites import primitive
from autosolve.capture.loops.scan import Body, BodyCall, scan
from autosolve.capture.recorder import Recorder


class ScanOperand(Protocol):
    """A placeholder of the iteration's graph, and the leaf by which autograd knows it."""

    node: fx.Node
    leaf: Tensor


class ScanRecorder:
    """Differentiates a recorded iteration, and calls `scan` on it and on its backward.

    `groups` are the carries, the sequences and the constants. `require` gives up rolling unless its argument holds.
    """

    def __init__(
        self,
        recorder: Recorder,
        graph: fx.Graph,
        length: int,
        groups: Sequence[Sequence[ScanOperand]],
        results: Sequence[Tensor],
        require: Callable[[Any], None],
    ) -> None:
        self.recorder, self.graph, self.length, self.results, self.require = recorder, graph, length, results, require
        self.carries, self.sequences, self.constants = groups
        self.operands = [*self.carries, *self.sequences, *self.constants]
        self._nodes = [recorder.traced(result).node for result in results]
        live = ancestors(self._nodes)
        self._draws = [
            result
            for node in self.graph.nodes
            if node in live and "call" in node.meta and node.meta["call"].random
            for result in node.meta.get("results", [node])
        ]
        self._backwards: dict[tuple[int, ...], _BodyBackward] = {}
        self._differentiable = tuple(at for at, result in enumerate(results) if result.requires_grad)
        self.history = self._backward(self._differentiable).history if self._differentiable else []

    def apply(self, operands: Sequence[Tensor]) -> Any:
        """Records forward under autograd, and returns the last carries and the stacks."""
        return _Scan.apply(self, *operands)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        outer = self.recorder.switch_graph(self.graph)
        try:
            yield
        finally:
            self.recorder.switch_graph(outer)

    def forward(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """Records the scan. Its results are followed by the carries and draws that backward needs."""
        carried, first_constant = len(self.carries), len(self.carries) + len(self.sequences)
        stacked = [*self._nodes[carried:], *self.history]
        body = self._body([given.node for given in self.operands], self._nodes[:carried], stacked)
        groups = operands[:carried], operands[carried:first_constant], operands[first_constant:]
        return self._scan(groups, body, self.length, reverse=False)

    def backward(self, gradients: Sequence[Any], saved: Sequence[Tensor]) -> list[Tensor | None]:
        """Records scans that run each iteration again, then backward. `saved` are the operands and the history.

        Autograd skips what gets no gradient, and zeros in its place would give NaN where a derivative is infinite. So
        each iteration has a scan of its own until the carries that get a gradient stay the same.
        """
        carried, first_constant = len(self.carries), len(self.carries) + len(self.sequences)
        values = dict(zip([*(given.node for given in self.operands), *self.history], saved))
        roots = [at for at in self._differentiable if gradients[at] is not None]
        of_stacks = {at: gradients[at] for at in roots if at >= carried}
        # Zeros are harmless for a carry that is also another result, which has a gradient.
        of_carries = {
            at: gradients[at] if at in roots else torch.zeros_like(saved[at])
            for at in self._differentiable
            if at < carried and any(self.results[at] is self.results[root] for root in roots)
        }
        totals: dict[int, Tensor] = {}
        end = self.length
        while end and (of_carries or of_stacks):
            backward = self._backward((*of_carries, *of_stacks))
            start = 0 if backward.repeats else end - 1
            found = self._scan_backward(backward, [*of_carries.values()], [*of_stacks.values()], values, start, end)
            of_carries = {at: gradient for at, gradient in found.items() if at < carried}
            for at in sorted(found.keys() - of_carries.keys()):
                gradient = found[at]
                if at < first_constant and end - start < self.length:
                    gradient = torch.slice_scatter(torch.zeros_like(saved[at]), gradient, 0, start, end)
                totals[at] = totals[at] + gradient if at in totals else gradient
            end = start
        return list(map((of_carries | totals).get, range(len(self.operands))))

    def _scan_backward(
        self,
        backward: "_BodyBackward",
        of_carries: list[Tensor],
        of_stacks: list[Tensor],
        values: dict[fx.Node, Tensor],
        start: int,
        end: int,
    ) -> dict[int, Tensor]:
        """Records backward for the iterations from `start` to `end`. Returns the operands' gradients by position."""
        if not backward.targets:
            return {}
        sequences = [*of_stacks, *(values[node] for node in (*backward.history, *backward.sequences))]
        if end - start < self.length:
            sequences = [sequence[start:end] for sequence in sequences]
        constants = [values[node] for node in backward.constants]
        if backward.repeats:
            results = self._scan((of_carries, sequences, constants), backward.body, end - start, reverse=True)
            return dict(zip(backward.targets, results))
        # Other carries get a gradient than had one, so these enter and leave as sequences of one item.
        sequences = [*(gradient[None] for gradient in of_carries), *sequences]
        results = self._scan(([], sequences, constants), backward.body, 1, reverse=True)
        return {at: result[0] if at < len(self.carries) else result for at, result in zip(backward.targets, results)}

    def _scan(self, groups: Sequence[Sequence[Tensor]], body: Body, length: int, reverse: bool) -> Sequence[Tensor]:
        results: Sequence[Tensor] = primitive(self.recorder, scan, *map(list, groups), body, length, reverse)
        return results

    def _backward(self, roots: tuple[int, ...]) -> "_BodyBackward":
        """Returns the iteration's backward from the results at these positions."""
        if roots not in self._backwards:
            with self._recording(), torch.autocast("cpu", enabled=False):
                tangents, gradients = self._differentiate(roots)
            live = ancestors(list(gradients.values()), self._draws)
            groups = self.carries, self.sequences, self.constants
            carries, sequences, constants = ([given.node for given in group if given.node in live] for group in groups)
            history = [*carries, *filter(live.__contains__, self._draws)]
            ends = itertools.pairwise(itertools.accumulate(map(len, groups), initial=0))
            carried, stacked, summed = (
                [node for at, node in gradients.items() if start <= at < end] for start, end in ends
            )
            repeats = all((at in roots) == (at in gradients) for at in range(len(self.carries)))
            if not repeats:
                carried, stacked = [], carried + stacked
            body = self._body([*tangents, *history, *sequences, *constants], carried, stacked, summed, len(roots))
            self._backwards[roots] = _BodyBackward(body, list(gradients), repeats, history, sequences, constants)
        return self._backwards[roots]

    def _differentiate(self, roots: tuple[int, ...]) -> tuple[list[fx.Node], dict[int, fx.Node]]:
        """Returns placeholders for the roots' gradients, and by position the gradients that the operands get."""
        outputs = [self.results[at] for at in roots]
        tangents = [placeholder(self.recorder, TensorSpec.dense(output.shape, output.dtype)) for output in outputs]
        leaves = {at: given.leaf for at, given in enumerate(self.operands) if given.leaf.requires_grad}
        given = [tangent for _, tangent in tangents]
        found = torch.autograd.grad(outputs, list(leaves.values()), given, retain_graph=True, allow_unused=True)
        gradients = {at: self.recorder.traced(each).node for at, each in zip(leaves, found) if each is not None}
        return [node for node, _ in tangents], gradients

    def _body(
        self,
        inputs: Sequence[fx.Node],
        carried: Sequence[fx.Node],
        stacked: Sequence[fx.Node],
        summed: Sequence[fx.Node] = (),
        gradients: int = 0,
    ) -> Body:
        live = ancestors([*carried, *stacked, *summed], inputs).difference(inputs)
        registers: dict[Any, int] = {node: at for at, node in enumerate(inputs)}
        count, calls = len(inputs), []
        for node in filter(live.__contains__, self.graph.nodes):
            if call := node.meta.get("call"):
                # Backward runs the calls again, and could not get at the draws in attention's tape.
                self.require(not call.random or isinstance(call.target, torch_internals.OpOverload))
                results = tuple(range(count, count := count + len(call.outputs)))
                calls.append(BodyCall(call, tuple(registers[operand] for operand in node.meta["operands"]), results))
                registers.update(zip(node.meta.get("results", [node]), results))
            self.require(call or node in registers)
        lasts, stacks, sums = (tuple(registers[node] for node in nodes) for nodes in (carried, stacked, summed))
        return Body(tuple(node.meta["spec"] for node in inputs), tuple(calls), lasts, stacks, sums, gradients)


@dataclass(frozen=True)
class _BodyBackward:
    """An iteration's backward from some of its results."""

    body: Body
    targets: list[int]  # the positions of the operands that get a gradient
    repeats: bool  # whether it reaches the very carries that it starts from, and so also serves the iteration before
    history: list[fx.Node]  # the carries and random draws that it reads, which forward keeps for each iteration
    sequences: list[fx.Node]
    constants: list[fx.Node]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scans: ScanRecorder, *operands: Tensor) -> Any:
        everything = scans.forward(operands)
        results, history = everything[: len(scans.results)], everything[len(scans.results) :]
        # `save_for_backward` would forbid changes in place also to operands that backward does not read.
        ctx.scans, ctx.saved = scans, [same_value(scans.recorder, tensor) for tensor in (*operands, *history)]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(new for new, old in zip(results, scans.results) if not old.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if all(gradient is None for gradient in gradients):
            return None, *[None] * len(ctx.scans.operands)
        return None, *ctx.scans.backward(gradients, ctx.saved)


def ancestors(nodes: Sequence[fx.Node], given: Sequence[fx.Node] = ()) -> set[fx.Node]:
    """Returns the nodes that these are computed from, back to placeholders or the `given` ones."""
    pending, found = list(nodes), set[fx.Node]()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in given else node.meta.get("operands", node.all_input_nodes)
    return found


def placeholder(recorder: Recorder, spec: TensorSpec) -> tuple[fx.Node, Tensor]:
    traced = recorder.placeholder(spec)
    return traced.node, torch_internals.to_functional(traced)


def same_value(recorder: Recorder, tensor: Tensor) -> Any:
    """Returns a tensor for the same node that shares no memory with `tensor`, without recording a copy."""
    return torch_internals.to_functional(recorder.call(torch.ops.aten.alias.default, tensor))
