"""Hands graphs to the ILP solver."""


import heapq
import itertools
import math
from dataclasses import dataclass

import numpy as np

from autosolve.solver.backend import SolverFailed
from autosolve.solver.clock import Clock
from autosolve.solver.graph import Empty, Graph
from autosolve.solver.ilp import Program
from autosolve.solver.incumbent import Incumbent
from autosolve.solver.memory import join, worst_rows
from autosolve.solver.network import Network
from autosolve.solver.problem import Floats
from autosolve.solver.reductions import shrink
from autosolve.solver.relaxation import Relaxation


class Finisher:
    """Solves graphs with the ILP solver, adding memory rows only when they are violated."""

    def __init__(self, solver: str, clock: Clock) -> None:
        self.solver, self._clock = solver, clock
        self.pairs = self.calls = 0
        self.failure: SolverFailed | None = None
        self.times: set[int] = set()

    def solve(self, graph: Graph, best: Incumbent, typical: float, *, reduce: bool = True, nodes: int | None = None) -> tuple[float, bool]:
        """Offer the graph's optimum to `best`. Returns a bound for the graph, and whether the search finished."""
        bound = -math.inf
        try:
            while True:
                part = graph.copy()
                part.keep_rows(np.flatnonzero(np.isin(graph.spans.times, list(self.times))))
                if reduce:
                    shrink(part, self._clock)
                choices, reached, finished = self._solve_rows(part, best, typical, nodes)
                bound = max(bound, reached)
                if choices is None:
                    return bound, finished
                best.offer(choices)
                rows = worst_rows(best.usage.profile(choices) - best.limit, 32)
                fresh = set(best.usage.spans.times[rows].tolist()) - self.times
                if not len(rows) or bound >= best.cutoff:
                    return bound, finished or bound >= best.cutoff
                if not fresh or self._clock.left() <= 0:
                    return bound, False
                self.times |= fresh
        except Empty:
            return math.inf, True
        except SolverFailed as failure:
            self.failure = failure
            return bound, False

    def _solve_rows(self, graph: Graph, best: Incumbent, typical: float, nodes: int | None) -> tuple[np.ndarray | None, float, bool]:
        if not graph.costs:
            return graph.expand(np.zeros(0, np.int64)), graph.constant, True
        network = Network(graph)
        program = Program(network, self.solver, self._clock, typical)
        self.pairs = max(self.pairs, program.pairs)
        while True:
            self.calls += 1
            result = program.solve(best.cutoff, best.gap * best.bound * 0.5, nodes)
            if result.picks is None:
                return None, result.bound, result.finished
            rows = worst_rows(network.excess(result.picks), 1)
            if not len(rows):
                return graph.expand(result.picks), result.bound, result.finished
            program.exclude(result.picks, rows[0])


