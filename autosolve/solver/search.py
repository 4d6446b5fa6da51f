"""Branch and bound over relaxations, until what is left of a branch is small enough for the ILP solver."""

import heapq
import itertools
import math
import os
from dataclasses import dataclass, field

import numpy as np

from autosolve.solver.clock import Clock
from autosolve.solver.finisher import Finisher
from autosolve.solver.floors import Floors
from autosolve.solver.graph import Empty, Graph
from autosolve.solver.incumbent import Incumbent
from autosolve.solver.problem import Ints
from autosolve.solver.reductions import shrink
from autosolve.solver.relaxation import Relaxation

ILP_PAIRS = int(os.environ.get("PAIRS", 5000))


@dataclass(order=True)
class _Branch:
    bound: float
    number: int
    graph: Graph = field(compare=False)
    prices: dict[int, float] = field(compare=False)
    depth: int = field(compare=False)


class Search:
    def __init__(self, best: Incumbent, finisher: Finisher, clock: Clock) -> None:
        self._best, self._finisher, self._clock = best, finisher, clock
        self._open: list[_Branch] = []
        self._numbers = itertools.count()
        # The lowest bound of all that was set aside.
        self._closed = math.inf
        self._explored = 0

    def run(self, graph: Graph) -> None:
        self._push(self._best.bound, graph, {}, 0)
        while self._open and not self._best.done:
            branch = heapq.heappop(self._open)
            try:
                self._explore(branch)
            except Empty:
                pass
            self._prove(math.inf)

    def _push(self, bound: float, graph: Graph, prices: dict[int, float], depth: int) -> None:
        heapq.heappush(self._open, _Branch(bound, next(self._numbers), graph, prices, depth))

    def _prove(self, current: float) -> None:
        """`current` bounds the branch in hand."""
        self._best.prove(min(current, self._closed, self._open[0].bound if self._open else math.inf))

    def _close(self, bound: float) -> None:
        self._closed = min(self._closed, bound)

    def _explore(self, branch: _Branch) -> None:
        best, graph = self._best, branch.graph
        shrink(graph, self._clock)
        if not graph.costs:
            best.offer(graph.expand(np.zeros(0, np.int64)))
            return self._close(graph.constant)
        relaxation = Relaxation(graph, branch.prices, best, self._clock)
        relaxation.run(60 if branch.depth else 300, 0.2 if branch.depth else 0.1, self._prove)
        bound = max(branch.bound, relaxation.bound)
        self._explored += 1
        thorough = not branch.depth or self._explored % 8 == 0
        if bound < best.cutoff and thorough:
            relaxation.round()
        if os.environ.get("T"): print("  node", self._explored, branch.depth, graph.sizes(), len(graph.spans.times), f"{branch.bound:.6g} -> {bound:.6g} {relaxation.market.value:.6g} ub {best.cost:.6g}", relaxation.sweeps, len(relaxation.market.mixture()), round(self._clock.left(),1))
        if bound >= best.cutoff:
            return self._close(bound)
        floors, prices = relaxation.floors(), relaxation.prices_by_time()
        self._finisher.times |= set(prices)
        threshold = floors.threshold(ILP_PAIRS, best.cutoff)
        if (threshold >= best.cutoff or thorough) and not self._finisher.failure:
            bound = max(bound, self._finish(relaxation, floors, threshold))
            if os.environ.get("T"): print(f"     ilp thr {threshold:.6g} {bound:.6g} ub {best.cost:.6g}", self._finisher.calls, len(self._finisher.times), round(self._clock.left(),1))
            if bound >= best.cutoff:
                return self._close(bound)
            self._prove(bound)
        self._close(floors.choices[floors.choices >= best.cutoff].min(initial=math.inf))
        alive = floors.choices < best.cutoff
        if alive.mean() < 0.7:
            return self._push(bound, relaxation.network.restricted(alive), prices, branch.depth)
        for side in _sides(relaxation, floors):
            try:
                self._push(max(bound, floors.choices[side].min()), relaxation.network.restricted(alive & side), prices, branch.depth + 1)
            except Empty:
                pass

    def _finish(self, relaxation: Relaxation, floors: Floors, threshold: float) -> float:
        also = []
        if threshold < self._best.cutoff:
            also = [column.picks for _, column in relaxation.market.mixture()]
            if self._best.choices is not None:
                own = relaxation.graph.project(self._best.choices)
                also.append(np.where(own < 0, also[0], own))
        try:
            graph, rest = floors.under(threshold, also)
        except Empty:
            return threshold
        bound, _ = self._finisher.solve(graph, self._best, relaxation.typical(), nodes=200)
        return min(bound, rest)


def _sides(relaxation: Relaxation, floors: Floors) -> list[np.ndarray]:
    """Two flat masks that split one node's choices: by bytes, at the node that the market's mixture blurs most."""
    network = relaxation.network
    weights, columns = zip(*relaxation.market.mixture())
    charges = network.usage.charges(relaxation.prices)
    paid = np.array([charges[network.offsets[:-1] + column.picks] for column in columns])
    mean = np.array(weights) @ paid
    spread = np.where(np.ptp(paid, axis=0) > 0, np.array(weights) @ np.abs(paid - mean), 0)
    node = int(spread.argmax())
    own = network.split(charges)[node]
    left = own <= mean[node]
    if not spread[node] > 0 or left.all() or not left.any():
        ranked = network.split(floors.choices)
        node = int(np.argmax([len(links) + 0.0 for links in network.links]))
        left = np.arange(len(ranked[node])) == ranked[node].argmin()
    sides = np.ones((2, len(charges)), bool)
    sides[:, network.offsets[node] : network.offsets[node + 1]] = left, ~left
    return list(sides)
