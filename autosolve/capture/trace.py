"""One run of a model's Python under the recorder: its graph, its effects, and the state that it could read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, fx

from autosolve import trees
from autosolve.capture.digest import Digest, digest_of
from autosolve.capture.effects import Callback, Effects, OutputUse
from autosolve.capture.graph import JointGraph, Source
from autosolve.capture.hooks import HookSite
from autosolve.capture.input_reads import Guards
from autosolve.capture.reads import is_known
from autosolve.capture.state import ReadSet
from autosolve.capture.symbolic_recorder import SymbolicRecorder


class BackwardRequest(NamedTuple):
    """The outputs that a backward starts from, and the outputs whose own gradient someone wants to see."""

    roots: frozenset[str]
    watched: frozenset[str] = frozenset()


@dataclass
class Backward:
    """One recording of backward. A forward may have several."""

    tangents: list[Source] = field(default_factory=list)
    gradients: dict[Source, fx.Node] = field(default_factory=dict)
    watched: dict[str, fx.Node] = field(default_factory=dict)  # the gradients of those outputs that backward reaches
    constants: list[Source] = field(default_factory=list)
    effects: Effects = field(default_factory=Effects)
    io: str | None = None  # its first input or output


@dataclass(frozen=True)
class GraphVariant:
    """The graph that a runner needs for one request: with the tensors that effects use among its outputs."""

    graph: JointGraph
    backward: Backward

    @cached_property
    def live(self) -> dict[tuple[str, str], Source]:
        """The sources for which a call has to bring a tensor, sorted by kind and name."""
        nodes, graph = self.graph.live_nodes(), self.graph
        used = (source for source in graph.sources if source.node in nodes or source in graph.updates)
        given = {
            (source.kind, source.name): source
            for source in used
            if source.kind != "tangent" and "value" not in source.node.meta
        }
        return {key: given[key] for key in sorted(given)}

    @cached_property
    def digest(self) -> Digest:
        return digest_of(self.graph)


def gradient_name(output: str) -> str:
    return f"gradient of {output}"


@dataclass(eq=False)
class Trace:
    """One run of a model's Python. It builds a graph for each backward that is asked for."""

    forward: JointGraph  # of what the model returns, with no backward
    effects: Effects
    expected: BackwardRequest  # the backward that plans are made for
    read_set: ReadSet
    arguments: dict[str, Any]  # as forward was given them
    # By the name of its hole: each of the model's tensors, and each object that an effect refers to.
    objects: dict[str, Any]
    closed_over: list[Any]
    unregistered: set[Source]
    sites: frozenset[HookSite]
    retained: set[str]
    not_repeatable: str | None  # why the next call must run the Python again
    record_backward: Callable[[BackwardRequest], Backward]
    backwards: dict[BackwardRequest, Backward]
    symbolic: SymbolicRecorder | None  # if some of the inputs' sizes were symbols
    guards: Guards
    has_rolled_loops: bool
    _variants: dict[BackwardRequest, GraphVariant] = field(default_factory=dict)

    @cached_property
    def without_effects(self) -> GraphVariant:
        """The graph with the expected backward, and no outputs for effects."""
        backward = self.backwards[self.expected]
        return GraphVariant(self._joined(self.forward, backward), backward)

    @cached_property
    def with_input_checks(self) -> JointGraph:
        """The graph without effects, but with the scalars that assertions on the inputs look at, such as counts."""
        inputs = {source.node for source in self.forward.sources if source.kind == "input"}
        checks = (step for step in self.effects.steps if isinstance(step, Callback) and step.is_assertion)
        sides = self.effects.outputs
        operands = {name: sides[name].node for check in checks for name in trees.holes_in(check.arguments)}
        kept = {name: node for name, node in operands.items() if not node.meta["spec"].shape and is_known(node, inputs)}
        graph = replace(self.forward, outputs=self.forward.outputs | kept, side_outputs=dict.fromkeys(kept, False))
        return self._joined(graph, self.backwards[self.expected])

    @cached_property
    def with_assertions(self) -> GraphVariant:
        """The graph without effects, with one more output for each assertion: the count of its failures."""
        backward = self.backwards[self.expected]
        in_forward, in_backward = (
            {name: assertion.failures for name, assertion in effects.assertions.items()}
            for effects in (self.effects, backward.effects)
        )
        graph = replace(
            self.forward,
            outputs=self.forward.outputs | in_forward,
            side_outputs=dict.fromkeys(in_forward | in_backward, True),
            backward_outputs=in_backward,
        )
        return GraphVariant(self._joined(graph, backward), backward)

    @cached_property
    def read_scalars(self) -> dict[Source, Tensor]:
        """The attributes whose values the Python read, and those values."""
        return {source: source.node.meta["read"] for source in self.unregistered if "read" in source.node.meta}

    @cached_property
    def state_only(self) -> dict[str, fx.Node]:
        """The stored tensors that follow from buffers and constants alone, such as a table that forward caches."""
        state = {source.node for source in self.forward.sources if source.kind in ("buffer", "constant")}
        stored = {name: side.node for name, side in self.effects.outputs.items() if side.use is not OutputUse.OBSERVED}
        return {name: node for name, node in stored.items() if is_known(node, state)}

    @cached_property
    def differentiable(self) -> frozenset[str]:
        return frozenset(
            [*self.forward.differentiable, *(name for name, side in self.effects.outputs.items() if side.edge)]
        )

    def request_for(self, roots: frozenset[str], watched: frozenset[str]) -> BackwardRequest:
        """Returns the backward to run.

        The expected one also serves fewer roots, with zeros, unless a hook would see them. Nor may they enter a rolled
        loop, where they would give NaN if a derivative is infinite.
        """
        takes_zeros = not (watched or self.backwards[self.expected].effects.steps or self.has_rolled_loops)
        return self.expected if roots <= self.expected.roots and takes_zeros else BackwardRequest(roots, watched)

    def variant(self, request: BackwardRequest) -> GraphVariant:
        if request not in self._variants:
            if request not in self.backwards:
                self.backwards[request] = later = self.record_backward(request)
                if later.io or any("value" not in source.node.meta for source in later.constants):
                    self.not_repeatable = "its backward uses what is outside the model"
            forward, backward, side = self.forward, self.backwards[request], self.effects.outputs
            whole = {
                name: True for name, output in side.items() if output.use is OutputUse.BUFFER or name in self.state_only
            }
            seen = {gradient_name(name): node for name, node in backward.watched.items()}
            graph = replace(
                forward,
                outputs=forward.outputs | {name: output.node for name, output in side.items()},
                differentiable=set(self.differentiable),
                side_outputs={name: False for name, output in side.items() if output.use is OutputUse.OBSERVED} | whole,
                backward_outputs=seen | {name: output.node for name, output in backward.effects.outputs.items()},
            )
            self._variants[request] = GraphVariant(self._joined(graph, backward), backward)
        return self._variants[request]

    def _joined(self, forward: JointGraph, backward: Backward) -> JointGraph:
        graph = replace(forward, gradients=backward.gradients)
        live = graph.live_nodes()
        sources = [
            source
            for source in forward.sources
            if source not in self.unregistered or source.node in live or source in graph.updates
        ]
        graph.sources = [*sources, *backward.tangents, *backward.constants]
        return graph
