"""Branch and bound over relaxations, until what is left of a branch is small enough for the ILP solver."""

import contextlib
import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from autosolve.solver.branching import branches, windows
from autosolve.solver.clock import Clock
from autosolve.solver.finisher import Finisher
from autosolve.solver.floors import Floors
from autosolve.solver.graph import Empty, Graph
from autosolve.solver.incumbent import Incumbent
from autosolve.solver.network import Network
from autosolve.solver.reductions import shrink
from autosolve.solver.relaxation import Relaxation

# CBC solves this many pairs in about the time that one branch takes.
ILP_PAIRS = 5_000
WINDOW_NODES = 300
_SWEEPS = 64
_ROOT_ROUNDS = 5
_ILP_EFFORT = 300_000
_HEURISTIC_PERIOD = 8


@dataclass(order=True)
class _Branch:
    bound: float
    number: int
    graph: Graph = field(compare=False)
    prices: dict[int, float] = field(compare=False)
    depth: int = field(compare=False)


class Search:
    """Searches one graph, lowest bound first. Its bounds count only if the graph is the `whole` problem."""

    def __init__(self, best: Incumbent, finisher: Finisher | None, clock: Clock, whole: bool = True) -> None:
        self._best, self._finisher, self._clock, self._whole = best, finisher, clock, whole
        self._open: list[_Branch] = []
        self._numbers = itertools.count()
        self._lowest_closed = math.inf
        self.explored = 0

    def run(
        self,
        graph: Graph,
        most: float = math.inf,
        prices: dict[int, float] | None = None,
        give_up: Callable[[], bool] = lambda: False,
    ) -> None:
        """Explore at most this many branches."""
        self._push(self._best.bound, graph, prices or {}, 0)
        rng, next_windows = np.random.default_rng(0), 0
        while self._open and not self._best.done and self.explored < most:
            branch = self._open[0]
            if most == math.inf and branch.depth and self.explored >= next_windows:
                self._improve_windows(graph, branch.prices, rng)
                next_windows = 2 * self.explored + 16
            heapq.heappop(self._open)
            with contextlib.suppress(Empty):
                self._explore(branch)
            self._prove(math.inf)
            if give_up():
                return

    def _push(self, bound: float, graph: Graph, prices: dict[int, float], depth: int) -> None:
        heapq.heappush(self._open, _Branch(bound, next(self._numbers), graph, prices, depth))

    def _prove(self, current: float) -> None:
        """`current` bounds the branch in hand."""
        if self._whole:
            self._best.prove(min(current, self._lowest_closed, self._open[0].bound if self._open else math.inf))

    def _close(self, bound: float) -> bool:
        """Set aside solutions that have this bound, if it shows that they are not worth finding."""
        if bound >= self._best.cutoff:
            self._lowest_closed = min(self._lowest_closed, bound)
        return bound >= self._best.cutoff

    def _explore(self, branch: _Branch) -> None:
        best, graph = self._best, branch.graph
        if self._close(branch.bound):
            return
        shrink(graph, self._clock)
        if not graph.costs:
            best.offer(graph.expand(np.zeros(0, np.int64)))
            return
        self.explored += 1
        thorough = not branch.depth or self.explored % _HEURISTIC_PERIOD == 0
        relaxation = Relaxation(graph, branch.prices, best, self._clock, self._finisher)
        bound = branch.bound
        for _ in range(1 if branch.depth else _ROOT_ROUNDS):
            converged = relaxation.run(_SWEEPS, 0.2 if branch.depth else 0.1, self._prove)
            bound = max(bound, relaxation.bound)
            if bound < best.cutoff and thorough:
                relaxation.round()
            if self._close(bound):
                return
            floors, prices = relaxation.floors(), relaxation.prices_by_time()
            bound = max(bound, floors.bound, self._finish(relaxation, floors, thorough))
            if self._close(bound):
                return
            self._prove(bound)
            # A graph that lost many choices is shrunk and bounded again before it is split.
            alive = floors.choices < best.cutoff
            split = bool(alive.mean() > 0.7)
            if converged or not split:
                break
        self._close(floors.choices[~alive].min(initial=math.inf))
        for side, floor in branches(relaxation, floors) if split else [(alive, bound)]:
            with contextlib.suppress(Empty):
                self._push(max(bound, floor), relaxation.network.restricted(alive & side), prices, branch.depth + split)

    def _finish(self, relaxation: Relaxation, floors: Floors, thorough: bool) -> float:
        """Give the ILP solver the pairs with the lowest floors, and return a bound for the branch.

        If those are all the pairs under the cutoff, that settles the branch. Otherwise it is only a way to find a
        better answer, and the solutions met so far are added for the solver to cross.
        """
        best, finisher = self._best, self._finisher
        if not finisher or finisher.failure:
            return -math.inf
        with self._clock.phase("bound"):
            threshold, also = floors.threshold(ILP_PAIRS, best.cutoff), []
            if threshold < best.cutoff:
                if not thorough:
                    return -math.inf
                also = [column.picks for column in relaxation.market.best(12, relaxation.prices)]
                if best.choices is not None:
                    own = relaxation.graph.project(best.choices)
                    also.append(np.where(own < 0, also[0], own))
            try:
                graph, rest = floors.under(threshold, also)
            except Empty:
                return threshold
        finisher.times.update(relaxation.prices_by_time())
        bound = min(rest, finisher.solve(graph, best, relaxation.typical(), effort=_ILP_EFFORT))
        return bound

    def _improve_windows(self, graph: Graph, prices: dict[int, float], rng: np.random.Generator) -> None:
        """Search each part of a large graph with the rest held, as branching multiplies the gaps of distant parts."""
        best, before = self._best, math.inf
        if len(graph.costs) < 2 * WINDOW_NODES:
            return
        network = Network(graph)
        while best.choices is not None and best.cost < before - 0.1 * (best.cost - best.bound) and not best.done:
            before = best.cost
            for nodes in windows(network, WINDOW_NODES, rng):
                picks = graph.project(best.choices)
                if picks.min() < 0:
                    return
                window = graph.window(nodes, picks, network.cost(picks))
                Search(best, self._finisher, self._clock, whole=False).run(window, 6, prices)
