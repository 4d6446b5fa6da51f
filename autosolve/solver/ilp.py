"""The integer program.

minimise    sum costs[n][i] x[n,i]  +  sum pairs[a,b][i,j] y[a,b,i,j]
subject to  sum_i x[n,i] = 1                                            for each node
            sum_j y[a,b,i,j] = x[a,i],  sum_i y[a,b,i,j] = x[b,j]       for each edge
            sum bytes[t,n,i] x[n,i] <= room[t]                          for each memory row

x is binary and y is continuous. A forbidden pair has no y.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from autosolve.solver import backend
from autosolve.solver.backend import SolverFailed
from autosolve.solver.clock import Clock
from autosolve.solver.network import Network
from autosolve.solver.problem import Floats, Ints

# The objective is scaled to about this, which puts the solver's absolute tolerances near our own rounding error.
_MAGNITUDE = 1e6


@dataclass(frozen=True)
class Result:
    """Nothing is cheaper than `bound`. `picks` may be over the limit by the solver's tolerance."""

    picks: Ints | None
    bound: float
    finished: bool


class Program:
    """`typical` is the size of a good objective. With `fines`, a row may overflow at that price a byte."""

    def __init__(self, network: Network, solver: str, clock: Clock, typical: float) -> None:
        self._network, self._solver, self._clock = network, solver, clock
        self._scale = _MAGNITUDE / typical if 0 < typical < math.inf else 1.0
        self._rows: list[tuple[Ints, Floats, float]] = []
        self._units: list[float] = []
        for row, room in enumerate(network.room):
            sizes = network.usage.row(row)
            self._units.append(max(sizes.max(initial=0.0), 1e-300))
            self._add_row(sizes / self._units[-1], room / self._units[-1])
        self._spills: list[tuple[float, dict[int, float]]] = []
        self.pairs = sum(int(np.count_nonzero(matrix < np.inf)) for _, _, matrix in network.edges)

    def _add_row(self, weights: Floats, most: float) -> None:
        columns = np.flatnonzero(weights)
        self._rows.append((columns, weights[columns], most))

    def exclude(self, picks: Ints, row: int) -> None:
        """Cut off picks that overflow a row by less than the solver's tolerance: some node must get smaller."""
        network = self._network
        sizes = network.usage.row(row)
        held = np.repeat(sizes[network.offsets[:-1] + picks], np.diff(network.offsets))
        self._add_row(-(sizes < held).astype(np.float64), -1.0)

    def solve(self, cutoff: float, gap: float, nodes: int | None = None) -> Result:
        """Look for the optimum, to within the absolute `gap`, if it is below `cutoff`."""
        network, constant = self._network, self._network.graph.constant
        answer = self._run(gap=gap * self._scale, cutoff=(cutoff - constant) * self._scale, nodes=nodes)
        bound = answer.bound / self._scale + constant
        if not answer.values:
            return Result(None, cutoff if answer.finished else min(bound, cutoff), answer.finished)
        picks = self._picks(answer)
        cost = network.cost(picks)
        if cost == math.inf:
            raise SolverFailed("it chose a forbidden pair")
        if (network.excess(picks) > 1e-3 * np.array(self._units)).any():
            raise SolverFailed("its answer is over the memory limit")
        return Result(picks, min(cost - gap if answer.finished else bound, cost, cutoff), answer.finished)

    def prices(self, fines: Floats) -> tuple[Floats, Floats] | None:
        """The linear relaxation's memory prices and its x, where a row may overflow for a fine on each byte."""
        self._spills = [(fine * unit * self._scale, {row: -1.0}) for row, (fine, unit) in enumerate(zip(fines, self._units))]
        answer = self._run(relax=True)
        if not (answer.finished and answer.values):
            return None
        duals = np.array([answer.duals.get(row, 0.0) for row in range(len(fines))])
        return np.clip(np.nan_to_num(-duals / self._units / self._scale), 0, fines), self._values(answer)

    def least_overflow(self) -> Result:
        """Minimise the bytes by which the highest row overflows, on a network without costs."""
        unit = max(self._units)
        self._spills = [(unit * self._scale, {row: -unit / own for row, own in enumerate(self._units)})]
        answer = self._run(gap=_MAGNITUDE * 1e-7)
        return Result(self._picks(answer) if answer.values else None, 0.0, answer.finished)

    def _run(self, *, gap: float = 0.0, cutoff: float = math.inf, nodes: int | None = None, relax: bool = False) -> backend.Answer:
        with self._clock.phase("ilp"):
            deadline = time.monotonic() + self._clock.left()
            return backend.run(self._mps(), self._solver, deadline, gap=gap, cutoff=cutoff, nodes=nodes, relax=relax)

    def _values(self, answer: backend.Answer) -> Floats:
        return np.array([answer.values.get(column, 0.0) for column in range(len(self._network.costs))])

    def _picks(self, answer: backend.Answer) -> Ints:
        values = self._network.split(self._values(answer))
        if not all(abs(own.max() - 1) < 1e-3 and abs(own.sum() - 1) < 1e-3 for own in values):
            raise SolverFailed("its answer is fractional")
        return np.array([own.argmax() for own in values], np.int64)

    def _mps(self) -> Iterator[str]:
        """Rows are numbered: memory, nodes, edges. Columns: choices, pairs, overflows."""
        network = self._network
        offsets = network.offsets.tolist()
        first_node = len(self._rows)
        row_count = first_node + len(network.nodes)
        ties: list[list[int]] = [[] for _ in network.nodes]
        edge_rows = []
        for a, b, matrix in network.edges:
            ties[a].append(row_count)
            ties[b].append(row_count + len(matrix))
            edge_rows.append(row_count)
            row_count += sum(matrix.shape)
        yield "NAME model FREE\nROWS\n N COST\n"
        yield "".join(f" {'L' if row < first_node else 'E'} R{row}\n" for row in range(row_count))

        entries: list[list[str]] = [[] for _ in network.costs]
        for row, (columns, weights, _) in enumerate(self._rows):
            self._clock.check()
            for column, weight in zip(columns.tolist(), weights.tolist()):
                entries[column].append(f" C{column} R{row} {weight!r}\n")
        yield "COLUMNS\n M1 'MARKER' 'INTORG'\n"
        for node, costs in enumerate(network.split(self._scaled(network.costs))):
            self._clock.check()
            for choice, cost in enumerate(costs.tolist()):
                column = offsets[node] + choice
                yield f" C{column} COST {cost!r} R{first_node + node} 1\n"
                yield "".join(entries[column] + [f" C{column} R{row + choice} -1\n" for row in ties[node]])
        yield " M2 'MARKER' 'INTEND'\n"

        column = offsets[-1]
        for (_, _, matrix), row in zip(network.edges, edge_rows):
            for i, costs in enumerate(matrix):
                self._clock.check()
                allowed = (costs < np.inf).nonzero()[0]
                pairs = zip((allowed + row + len(matrix)).tolist(), self._scaled(costs[allowed]).tolist())
                yield "".join(
                    f" C{at} COST {cost!r} R{row + i} 1\n C{at} R{other} 1\n"
                    for at, (other, cost) in enumerate(pairs, column)
                )
                column += len(allowed)
        for at, (cost, spilled) in enumerate(self._spills, column):
            yield f" C{at} COST {float(cost)!r}\n"
            yield from (f" C{at} R{row} {float(weight)!r}\n" for row, weight in spilled.items())

        yield "RHS\n"
        yield from (f" RHS R{row} {float(most)!r}\n" for row, (_, _, most) in enumerate(self._rows))
        yield from (f" RHS R{first_node + node} 1\n" for node in range(len(network.nodes)))
        yield "BOUNDS\n"
        yield "".join(f" UP BOUND C{column} 1\n" for column in range(offsets[-1]))
        yield "ENDATA\n"

    def _scaled(self, costs: Floats) -> Floats:
        return costs * self._scale
