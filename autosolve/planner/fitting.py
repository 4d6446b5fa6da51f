"""Solves until the program, as simulated, fits the memory limit.

The ILP counts bytes by variable, so it misses some aliasing and the buffers inside a redistribution. The simulator
misses neither. The ILP's own limit is therefore moved by what the two disagree on.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from autosolve.errors import InfeasibleError
from autosolve.planner.workbench import Candidate, Variant, Workbench
from autosolve.report.progress import solver_progress
from autosolve.report.summary import memory_parts
from autosolve.solver import NoSolution, Solution, smallest_peak, solve
from costmodels.units import format_bytes

MAX_ROUNDS = 6
MAX_PINS_TRIED = 6
SMALLEST_SECONDS = 5.0


@dataclass(frozen=True)
class Result:
    candidate: Candidate
    solution: Solution

    @property
    def peak(self) -> int:
        return self.candidate.simulation.peak_memory


class Fitter:
    def __init__(self, bench: Workbench) -> None:
        self.bench, self.options, self.limit = bench, bench.options, bench.options.memory
        self.seconds_left = self.options.time_limit

    def best(self) -> Result:
        variant = self.bench.variant({})
        free = self._solve(variant, None)
        assert free is not None
        if free.peak <= self.limit:
            return free
        found = self._within_limit(variant, free)
        if found is None:
            raise self._infeasible(self._smallest(self.bench, variant))
        return found

    def _solve(self, variant: Variant, limit: float | None, start: Sequence[int] | None = None) -> Result | None:
        options, began = self.options, time.monotonic()
        try:
            with self.bench.timings.of("solving"), solver_progress() as progress:
                solution = solve(
                    variant.formulation.problem(limit),
                    time_limit=max(self.seconds_left, 1e-3),
                    gap=options.gap,
                    solver=options.solver,
                    start=start,
                    progress=progress,
                )
        except NoSolution:
            return None
        finally:
            self.seconds_left -= time.monotonic() - began
        return Result(self.bench.candidate(variant, solution.choices), solution)

    def _within_limit(self, variant: Variant, free: Result) -> Result | None:
        smallest = self._smallest(self.bench, variant)
        if smallest.peak > self.limit:
            return None
        limit = smallest.solution.peak + self.limit - smallest.peak
        for attempt in range(MAX_ROUNDS):
            found = self._solve(variant, max(limit, smallest.solution.peak), smallest.solution.choices)
            if found is None:
                break
            if found.peak <= self.limit:
                return found
            limit = found.solution.peak - (found.peak - self.limit) * 2**attempt
        return smallest

    @staticmethod
    def _smallest(bench: Workbench, variant: Variant) -> Result:
        with bench.timings.of("solving"):
            solution = smallest_peak(variant.formulation.problem(None), time_limit=SMALLEST_SECONDS)
        return Result(bench.candidate(variant, solution.choices), solution)

    def _infeasible(self, smallest: Result) -> InfeasibleError:
        lines = [
            f"No plan fits in {format_bytes(self.limit)} per device; the smallest needs {format_bytes(smallest.peak)}, "
            f"which is {format_bytes(smallest.peak - self.limit)} more\n({memory_parts(smallest.candidate.simulation.bytes)})."
        ]
        pins = self.bench.pins
        suspects = [[glob] for glob in pins] if len(pins) <= MAX_PINS_TRIED else []
        savings = [(self._saving(smallest, globs), globs) for globs in suspects]
        if len(pins) > 1 and not any(saving >= smallest.peak - self.limit for saving, _ in savings):
            savings.append((self._saving(smallest, list(pins)), list(pins)))
        saving, globs = max(savings, key=lambda pair: pair[0], default=(0, []))
        if saving > 0:
            names = ", ".join(f'"{glob}"' for glob in globs[:MAX_PINS_TRIED]) + (
                ", ..." if len(globs) > MAX_PINS_TRIED else ""
            )
            subject = f"The pin {names} costs" if len(globs) == 1 else f"The pins {names} cost"
            lines.append(
                f"{subject} {format_bytes(saving)} of that. Drop {'it' if len(globs) == 1 else 'some'}, lower the batch, or use more devices."
            )
        else:
            lines.append("Lower the batch, use more devices, or raise `memory` if the device has more.")
        return InfeasibleError("\n".join(lines))

    def _saving(self, smallest: Result, globs: list[str]) -> int:
        bench = self.bench.with_pins({glob: pin for glob, pin in self.bench.pins.items() if glob not in globs})
        return smallest.peak - self._smallest(bench, bench.variant(smallest.candidate.variant.recomputed)).peak
