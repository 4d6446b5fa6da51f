"""One graph's Lagrangian relaxation: a bound, prices on memory, and the solutions met on the way."""

import math

import numpy as np

from autosolve.solver.clock import Clock
from autosolve.solver.graph import Graph
from autosolve.solver.incumbent import Incumbent
from autosolve.solver.local_search import LocalSearch
from autosolve.solver.messages import Messages
from autosolve.solver.network import Network
from autosolve.solver.prices import Column, Market
from autosolve.solver.problem import Floats, Ints


class Relaxation:
    """The graph must be shrunk. `prices` maps a time to the price of a byte, and may come from a related graph."""

    def __init__(self, graph: Graph, prices: dict[int, float], best: Incumbent, clock: Clock) -> None:
        self.graph, self._best, self._clock = graph, best, clock
        self.network = Network(graph)
        self.messages = Messages(self.network, clock)
        self.local = LocalSearch(self.network, clock)
        self.market = Market(np.array([prices.get(time, 0.0) for time in graph.spans.times.tolist()]))
        self.prices = self.market.prices
        self.bound = self.latest = -math.inf
        self._cheapest = math.inf

    def prices_by_time(self) -> dict[int, float]:
        rows = np.flatnonzero(self.prices)
        return dict(zip(self.graph.spans.times[rows].tolist(), self.prices[rows].tolist()))

    def sweep(self, prices: Floats, most: int) -> None:
        """Pass messages at these prices until the bound stalls."""
        with self._clock.phase("bound"):
            self.messages.set_prices(prices)
            previous = -math.inf
            for _ in range(most):
                self.latest = self.messages.sweep()
                if self.latest > self.bound:
                    self.bound, self.prices = self.latest, prices
                missing = min(self._best.cutoff - self.latest, abs(self.latest))
                if missing <= 0 or self.latest - previous <= 0.02 * missing:
                    break
                previous = self.latest

    def visit(self, prices: Floats, sweeps: int) -> None:
        """Bound at these prices, and add their best solution to the market."""
        self.sweep(prices, sweeps)
        with self._clock.phase("heuristics"):
            picks = self.messages.decode()
            column = self.consider(picks)
            if column.cost + prices @ column.excess > self.latest + 1e-4 * abs(self.latest):
                column = self.consider(self.local.polish(picks, prices))
            if column.cost == math.inf:
                column = column._replace(cost=self.latest - float(prices @ column.excess))
            self.market.add(column)

    def consider(self, picks: Ints) -> Column:
        column = Column(picks, self.network.cost(picks), self.network.excess(picks))
        best = self._best
        if column.cost < best.cost and (best.cost == math.inf or column.excess.max(initial=0.0) <= 0):
            best.offer(self.graph.expand(picks))
        return column

    def step(self, sweeps: int) -> bool:
        """One round of pricing. Returns whether more rounds could raise the bound by much."""
        before, market = self.bound, self.market
        prices = market.prices
        self.visit(prices, sweeps)
        if self.bound >= self._best.cutoff:
            return False
        with self._clock.phase("bound"):
            market.settle(self.typical())
        missing = min(self._best.cutoff - self.bound, abs(self.bound))
        if market.value - self.bound <= 0.1 * missing:
            return False
        return not np.allclose(prices, market.prices, rtol=1e-2, atol=0) or self.bound - before > 0.02 * missing

    def typical(self) -> float:
        """The size of a good solution's cost."""
        known = [self.bound, self._best.bound]
        return max(known) if max(known) > 0 else float(self.network.costs.mean()) or 1.0

    def round(self) -> None:
        """Make solutions that fit out of those that the market mixes."""
        with self._clock.phase("heuristics"):
            for _, column in sorted(self.market.mixture(), key=lambda part: -part[0])[:2]:
                picks = column.picks
                if self.network.cost(picks) == math.inf:
                    continue
                for factor in 1.3, 2, 8, 100:
                    if self.network.excess(picks).max(initial=0.0) > 0:
                        picks = self.local.improve(picks, self.market.caps * 1e-3 + self.prices * factor, 6)
                self.refine(picks)

    def refine(self, picks: Ints) -> None:
        """Spend the memory that a solution leaves unused."""
        if self.consider(picks).excess.max(initial=0.0) <= 0:
            for factor, size in ((1, 20), (0.5, 6), (0, 3)) if self.prices.any() else ((0, len(picks)),):
                picks = self.local.improve(picks, self.prices * factor, size)
            self.consider(picks)
