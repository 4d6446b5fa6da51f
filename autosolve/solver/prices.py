"""Prices on memory, by cutting planes: the next prices are the duals of the cheapest mixture of known solutions."""

import math
from typing import NamedTuple

import numpy as np

from autosolve.solver.memory import worst_rows
from autosolve.solver.problem import Floats, Ints

_NEW_ROWS = 8
_GROWTH = 4.0


class Column(NamedTuple):
    picks: Ints
    cost: float
    excess: Floats

    def priced(self, prices: Floats) -> float:
        return self.cost + float(prices @ self.excess)


class Market:
    """A price stays under its cap, which grows while it binds. `value` is the cost of a mixture that fits, or inf."""

    def __init__(self, prices: Floats) -> None:
        self.prices, self.caps = prices, prices * 2
        self.columns: list[Column] = []
        self.weights = np.zeros(0)
        self.value = math.inf

    def add(self, column: Column) -> None:
        if not any(np.array_equal(column.picks, known.picks) for known in self.columns):
            self.columns.append(column)

    def settle(self, typical: float) -> None:
        """Find the best mixture, and the prices that prove it the best. `typical` is the size of a good cost."""
        costs = np.array([column.cost for column in self.columns])
        excess = np.array([column.excess for column in self.columns])
        for _ in range(4):
            rows = np.flatnonzero(self.caps)
            fines = excess[:, rows].T * (self.caps[rows, None] / typical)
            self.weights, duals = _best_mixture((costs - costs.min()) / typical, fines)
            over = self.weights @ excess - 1e-9 * (self.weights @ np.abs(excess))
            fresh = worst_rows(np.where(self.caps > 0, 0.0, over), _NEW_ROWS)
            self.prices = np.zeros(len(self.caps))
            self.prices[rows] = duals * self.caps[rows]
            if not len(fresh):
                break
            self.caps[fresh] = self.caps.max() / 2 or typical / over.max() / len(fresh) / 4
        self.value = math.inf if (over > 0).any() else float(self.weights @ costs)
        self.caps[over > 0] *= _GROWTH

    def mixture(self) -> list[tuple[float, Column]]:
        return [(weight, column) for weight, column in zip(self.weights.tolist(), self.columns) if weight > 1e-9]


def _best_mixture(costs: Floats, fines: Floats) -> tuple[Floats, Floats]:
    """Minimise `costs @ w + sum(max(0, fines @ w))` over weights that add up to 1; return w and the rows' duals.

    A dense simplex. It runs hundreds of times a second on a few rows, which a child process cannot. Its answer only
    steers the search, so no bound depends on its accuracy.
    """
    rows, count = fines.shape
    table = np.zeros((rows + 2, count + 2 * rows + 1))
    table[:rows, :-1] = np.hstack([fines, np.eye(rows), -np.eye(rows)])
    table[rows, :count] = table[rows, -1] = 1
    table[-1, :count], table[-1, count + rows : -1] = costs, 1
    basis = np.zeros(rows + 1, np.int64)

    def pivot(row: int, column: int) -> None:
        scaled = table[row] / table[row, column]
        table[:] -= table[:, column, None] * scaled
        table[row], basis[row] = scaled, column

    first = int((costs + np.maximum(fines, 0).sum(axis=0)).argmin())
    pivot(rows, first)
    for row in range(rows):
        pivot(row, count + row + (rows if fines[row, first] > 0 else 0))
    for _ in range(20 + 5 * rows):
        entering = int(table[-1, :-1].argmin())
        rising = np.flatnonzero(table[:-1, entering] > 1e-11)
        if table[-1, entering] > -1e-12 or not len(rising):
            break
        pivot(rising[(table[rising, -1] / table[rising, entering]).argmin()], entering)
    values = np.zeros(table.shape[1])
    values[basis] = np.maximum(table[:-1, -1], 0)
    return values[:count], np.clip(table[-1, count : count + rows], 0, 1)
