"""One graph's Lagrangian relaxation: a bound, prices on memory, and the solutions met on the way."""

import math
from collections.abc import Callable

import numpy as np

from autosolve.solver.clock import Clock
from autosolve.solver.finisher import Finisher
from autosolve.solver.floors import Floors
from autosolve.solver.graph import Graph
from autosolve.solver.incumbent import Incumbent
from autosolve.solver.local_search import LocalSearch
from autosolve.solver.memory import worst_rows
from autosolve.solver.messages import Messages
from autosolve.solver.network import Network
from autosolve.solver.prices import Column, Market
from autosolve.solver.problem import Floats, Ints

# Sweeps between two decodings.
_BATCH = 4
# Sweeps at each of the first prices: converging at wrong prices is wasted.
_PATIENT_SWEEPS = 12


class Relaxation:
    """The graph must be shrunk. `prices` maps a time to the price of a byte, and may come from a related graph."""

    def __init__(
        self, graph: Graph, prices: dict[int, float], best: Incumbent, clock: Clock, finisher: Finisher | None
    ) -> None:
        self.graph, self._best, self._clock = graph, best, clock
        self.network = Network(graph)
        self.messages = Messages(self.network, clock)
        self._local = LocalSearch(self.network, clock)
        start = np.array([prices.get(time, 0.0) for time in graph.spans.times.tolist()])
        self.market = Market(self.network, start, finisher)
        self.prices = self.market.prices
        self.bound = -math.inf
        self.sweeps = 0
        self._report: Callable[[float], None] | None = None

    def prices_by_time(self) -> dict[int, float]:
        rows = np.flatnonzero(self.prices)
        return dict(zip(self.graph.spans.times[rows].tolist(), self.prices[rows].tolist()))

    def run(self, sweeps: int, accuracy: float, report: Callable[[float], None]) -> bool:
        """Raise the bound, and return whether more sweeps would gain under `accuracy` times what it still lacks."""
        market, self._report = self.market, report
        end = self.sweeps + sweeps
        prices = market.prices
        while self.sweeps < end and self.bound < self._best.cutoff:
            before = self.bound
            self._visit(prices, end, accuracy)
            with self._clock.phase("bound"):
                market.settle(self.typical())
            tolerance = accuracy * self._missing()
            if market.value - self.bound <= tolerance:
                return True
            if np.allclose(prices, market.prices, rtol=1e-2, atol=0) and self.bound - before <= tolerance / 10:
                return True
            # Prices that did not raise the bound overshot, so the next ones stay nearer the best.
            prices = market.prices if self.bound > before else (market.prices + self.prices) / 2
            # With no solution known on the other side, prices fall to 0 at once; they go there by steps instead.
            if market.prices.sum() < self.prices.sum() / 2:
                prices = (market.prices + self.prices) / 2
        return self.bound >= self._best.cutoff

    def _missing(self) -> float:
        """How far the bound is from the cutoff. A poor incumbent must not make it look finished."""
        return min(self._best.cutoff - self.bound, 0.05 * self.typical())

    def _visit(self, prices: Floats, end: int, accuracy: float) -> None:
        """Pass messages at these prices until they yield a solution that is news to the market, or stall."""
        self.messages.set_prices(prices)
        known = min((column.priced(prices) for column in self.market.columns), default=math.inf)
        found, latest, start = None, -math.inf, self.sweeps
        while True:
            previous, latest = latest, self._sweep(prices, _BATCH)
            column = self._decode(prices, latest)
            found = column if found is None or column.priced(prices) < found.priced(prices) else found
            unsure = min(found.priced(prices), known) - latest
            tolerance = accuracy * self._missing()
            if unsure <= max(tolerance / 2, 0.5 * min(known - latest, 0.1 * self.typical())):
                break
            if self.sweeps >= end or self.bound >= self._best.cutoff or latest - previous <= tolerance / 20:
                break
            if self.sweeps - start >= max(_PATIENT_SWEEPS, start / 4) and len(prices):
                break
        if found.cost == math.inf:
            found = found._replace(cost=latest - float(prices @ found.excess))
        self.market.add(found)

    def _sweep(self, prices: Floats, count: int) -> float:
        with self._clock.phase("bound"):
            for _ in range(count):
                self.sweeps += 1
                latest = self.messages.sweep()
                if latest > self.bound:
                    self.bound, self.prices = latest, prices
                    self.messages.remember()
                    if self._report:
                        self._report(latest)
        return latest

    def _decode(self, prices: Floats, bound: float) -> Column:
        with self._clock.phase("heuristics"):
            column = self._consider(self.messages.decode())
            if column.priced(prices) > bound + 1e-3 * abs(bound):
                column = self._consider(self._local.polish(column.picks, prices))
        return column

    def floors(self) -> Floors:
        """The reduced costs at the best prices. The messages stay in the graph for whatever is made from it."""
        with self._clock.phase("bound"):
            self.messages.recall()
            self.messages.save()
            return Floors(self.network, self.messages, self._clock)

    def _consider(self, picks: Ints) -> Column:
        column = Column(picks, self.network.cost(picks), self.network.excess(picks))
        best = self._best
        if column.cost < best.cost and (best.cost == math.inf or column.excess.max(initial=0.0) <= 0):
            best.offer(self.graph.expand(picks))
        return column

    def typical(self) -> float:
        """The size of a good solution's cost."""
        bound = max(self.bound, self._best.bound)
        cost = min([self._best.cost, *(column.cost for column in self.market.columns)])
        return bound if bound > 0 else cost if 0 < cost < math.inf else 1.0

    def round(self) -> None:
        """Make solutions that fit out of those that the market mixes."""
        with self._clock.phase("heuristics"):
            for column in self.market.best(2, self.prices):
                picks = column.picks
                if self.network.cost(picks) == math.inf:
                    continue
                self._refine(self._repair(picks))

    def _repair(self, picks: Ints) -> Ints:
        """Raise the prices of the rows that overflow until local search makes them fit."""
        prices = self.prices * 1.3
        for factor in 0.1, 1, 8, 100, 1e4:
            excess = self.network.excess(picks)
            rows = worst_rows(excess, len(excess))
            if not len(rows):
                break
            prices[rows] += factor * self.market.fair_price(excess, rows, self.typical())
            picks = self._local.improve(picks, prices, 6 if factor < 8 else 30)
            prices *= 1.5
        return picks

    def _refine(self, picks: Ints) -> None:
        """Spend the memory that a solution leaves unused."""
        if self._consider(picks).excess.max(initial=0.0) <= 0:
            for factor, size in ((1, 20), (0.5, 6), (0, 3)) if self.prices.any() else ((0, len(picks)),):
                picks = self._local.improve(picks, self.prices * factor, size)
            self._consider(picks)
