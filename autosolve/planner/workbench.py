"""One captured model on one mesh, with the tables that all solves of it share."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from autosolve.capture import JointGraph
from autosolve.layout.layouts import Sharding
from autosolve.layout.routes import Router
from autosolve.planner.options import Options
from autosolve.program.emission import emit
from autosolve.program.instructions import Program
from autosolve.program.passes import default_window, finish
from autosolve.program.simulation import Simulation, simulate_program
from autosolve.space.analysis import analyse
from autosolve.space.choices import Chooser
from autosolve.space.dataflow import Pin
from autosolve.space.formulation import Formulation
from autosolve.space.pins import resolve_pins
from autosolve.space.recomputation import block_names, recompute

# Some of the weights' traffic shows however much compute there is: the first gather and the last reduction.
LEAST_EXPOSED = 0.05


class Timings(dict[str, float]):
    @contextlib.contextmanager
    def of(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self[phase] = self.get(phase, 0.0) + time.perf_counter() - start


@dataclass(frozen=True)
class Variant:
    """The ILP for one choice of what to recompute."""

    recomputed: dict[str, str]
    formulation: Formulation


@dataclass(frozen=True)
class Candidate:
    variant: Variant
    picks: Sequence[int]
    window: int
    program: Program
    simulation: Simulation


class Workbench:
    def __init__(
        self,
        graph: JointGraph,
        aliases: Mapping[str, str],
        spread: Mapping[str, Sharding],
        options: Options,
        timings: Timings,
        pins: Mapping[str, Pin] | None = None,
    ) -> None:
        self.graph, self.aliases, self.spread, self.options, self.timings = graph, aliases, spread, options, timings
        self.pins = options.pins if pins is None else pins
        self.costs = options.costs
        with timings.of("analysis"):
            self.ends = resolve_pins(self.pins, graph, aliases, len(options.axes), spread)
            self.dataflow = analyse(graph, self.ends, options.precision)
        self.router = Router(options.mesh, self.costs)
        self.chooser = Chooser(options.mesh, self.costs, options.optimizer)

    def with_pins(self, pins: Mapping[str, Pin]) -> "Workbench":
        other = Workbench(self.graph, self.aliases, self.spread, self.options, self.timings, pins)
        other.router, other.chooser = self.router, self.chooser
        return other

    @cached_property
    def block_names(self) -> list[str]:
        return list(block_names(self.dataflow.blocks).values())

    @cached_property
    def flops(self) -> float:
        rules = (operation.rule for operation in self.dataflow.operations)
        return float(sum(rule.kernel(rule.sizes).flops for rule in rules if rule and rule.kernel))

    @cached_property
    def exposed(self) -> float:
        """The share of the weights' traffic that compute cannot hide, judged on fully sharded data parallelism.

        A step takes about the longer of the two, which a linear objective cannot say. This share makes them agree for
        that one plan; the simulator then times whichever plan is found.
        """
        devices, axes = math.prod(self.options.mesh), tuple(range(len(self.options.mesh)))
        if devices == 1 or self.costs.device_type == "cpu":
            return 1.0
        rules = (operation.rule for operation in self.dataflow.operations)
        kernels = (rule.kernel(rule.sizes) for rule in rules if rule and rule.kernel)
        compute = sum(self.costs.device_seconds(kernel) for kernel in kernels if kernel.flops) / devices
        weights = [source.node.meta["spec"] for source in self.graph.sources if source.kind == "parameter"]
        gathered = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in weights)
        reduced = sum(
            math.prod(spec.shape) * (self.options.precision.reduce or spec.dtype).itemsize for spec in weights
        )
        traffic = self.costs.collective("all_gather", axes, gathered)
        if self.graph.gradients:
            traffic += self.costs.collective("reduce_scatter", axes, reduced)
        return max(LEAST_EXPOSED, 1 - compute / traffic) if traffic else 1.0

    def variant(self, recomputed: dict[str, str]) -> Variant:
        with self.timings.of("tables"):
            operations = recompute(self.dataflow, recomputed)
            return Variant(recomputed, Formulation(operations, self.chooser, self.router, self.exposed))

    def candidate(self, variant: Variant, picks: Sequence[int]) -> Candidate:
        """The program for a solution, with as much overlap as the memory limit leaves room for."""
        with self.timings.of("program"):
            draft = emit(variant.formulation, picks)

            def within(window: int) -> Candidate:
                program = finish(draft, self.costs, window)
                return Candidate(
                    variant, picks, window, program, simulate_program(program, self.costs, self.options.optimizer)
                )

            def fits(candidate: Candidate) -> bool:
                return candidate.simulation.peak_memory <= self.options.memory

            widest = within(default_window(draft))
            if fits(widest) or not widest.window:
                return widest
            narrowest = within(0)
            if not fits(narrowest):
                return narrowest
            return next(filter(fits, (within(widest.window // share) for share in (2, 4, 8, 16))), narrowest)
