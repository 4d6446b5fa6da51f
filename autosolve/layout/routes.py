"""The cheapest route between two layouts: as a table of seconds for the solver, and as steps for the program."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
from numpy.typing import NDArray

from autosolve.layout.layouts import (
    NO_OVERLAP,
    Layout,
    Mesh,
    Placement,
    R,
    Split,
    TensorType,
    from_sharding,
    layouts,
    local_shape,
    shardings,
)
from autosolve.layout.steps import ReshardStep, coarser, steps_between
from costmodels.model import CostModel

Extra = frozenset[Layout]  # layouts beyond the usual ones, which come from pins


class Router:
    """Finds routes on one mesh, and remembers them for each type of tensor."""

    def __init__(self, mesh: Mesh, costs: CostModel, launch_price: float = 0.0) -> None:
        self.mesh, self.costs, self.launch_price = mesh, costs, launch_price
        self._graphs: dict[tuple[TensorType, Extra], _LayoutGraph] = {}
        self._routes: dict[tuple[TensorType, Extra], _Routes] = {}
        self._repriced: dict[float, Router] = {}

    def with_launch_price(self, seconds: float) -> "Router":
        """Returns a router whose routes also pay this much for each of their launches."""
        if seconds == self.launch_price:
            return self
        if seconds not in self._repriced:
            self._repriced[seconds] = Router(self.mesh, self.costs, seconds)
            self._repriced[seconds]._graphs = self._graphs
        return self._repriced[seconds]

    def table(self, tensor: TensorType, sources: Sequence[Layout], targets: Sequence[Layout]) -> NDArray[np.float64]:
        """Returns a new array of the seconds from each source to each target."""
        # Plans that are only reused ask for single pairs, and most of those need no step at all.
        if len(sources) == len(targets) == 1 and sources[0] == targets[0]:
            return np.zeros((1, 1))
        routes, numbers = self._routes_among(tensor, [*sources, *targets])
        return routes.seconds.take(numbers[: len(sources)], 0).take(numbers[len(sources) :], 1)

    def route(self, tensor: TensorType, source: Layout, target: Layout) -> list[ReshardStep]:
        return [] if source == target else self._routes_among(tensor, [source, target])[0].route(source, target)

    def _routes_among(
        self, tensor: TensorType, needed: list[Layout], extra: Extra = frozenset()
    ) -> tuple["_Routes", list[int]]:
        """Returns routes that reach all of the needed layouts, and the number that each of those has there."""
        if (routes := self._routes.get((tensor, extra))) is None:
            unpriced = replace(tensor, contiguous=True, overlap=NO_OVERLAP)
            if (unpriced, extra) not in self._graphs:
                self._graphs[unpriced, extra] = _LayoutGraph(unpriced, extra, self.mesh)
            routes = self._routes[tensor, extra] = _Routes(tensor, self._graphs[unpriced, extra], self)
        try:
            return routes, list(map(routes.graph.index.__getitem__, needed))
        except KeyError:
            return self._routes_among(tensor, needed, frozenset(needed).difference(routes.graph.index))


def _split_axes(layout: Layout) -> int:
    return sum(1 << axis for axis, placement in enumerate(layout) if isinstance(placement, Split))


def _needs_split(step: ReshardStep) -> int:
    """An all-to-all serves only axes that end up split: it is no detour for a gather to save its copy by."""
    return sum(1 << axis for axis in step.axes) if step.kind == "all_to_all" else 0


class _LayoutGraph:
    """The layouts that a tensor can have, numbered, and the single steps between them."""

    def __init__(self, tensor: TensorType, extra: Extra, mesh: Mesh) -> None:
        self.tensor, self.mesh = tensor, mesh
        self._shortest: dict[tuple[float, ...], NDArray[np.float64]] = {}
        usual = layouts(tensor.factors, tensor.inner, tensor.summable, mesh)
        self.index = {layout: number for number, layout in enumerate(usual)}
        of_dtensors = shardings(tensor, mesh) if tensor.boundary else []
        pending = [from_sharding(tensor.factors, sharding, mesh) for sharding in of_dtensors] + sorted(extra, key=str)
        for layout in pending:
            if layout not in self.index:
                self.index[layout] = len(self.index)
                pending += [whole for _, whole in coarser(tensor, layout, mesh)]

    @cached_property
    def steps(self) -> list[ReshardStep]:
        return list(steps_between(self.tensor, self.index, self.mesh))

    @cached_property
    def digraph(self) -> Any:
        """Joins the layouts' numbers by edges that hold the number of their step."""
        index = self.index
        digraph = nx.DiGraph()
        digraph.add_edges_from(
            (index[step.before], index[step.after], {"step": at}) for at, step in enumerate(self.steps)
        )
        return digraph

    @cached_property
    def _rounds(self) -> list[tuple[NDArray[np.int64], ...]]:
        """Groups the k-th steps out of all layouts: their numbers, starts, ends, and the axes that they need split."""
        table = np.array([(self.index[step.before], self.index[step.after], _needs_split(step)) for step in self.steps])
        order = table[:, 0].argsort(kind="stable")
        rank = np.arange(len(order)) - np.searchsorted(table[order, 0], table[order, 0])
        return [(steps, *table[steps].T) for k in range(rank.max() + 1) for steps in [order[rank == k]]]

    @cached_property
    def _barred(self) -> NDArray[np.float64]:
        """For each set of axes that a step needs split, this is infinite at the targets that leave one unsplit."""
        split = np.array([_split_axes(layout) for layout in self.index])
        return np.where(np.arange(1 << len(self.mesh))[:, None] & ~split, np.inf, 0.0)

    def shortest(self, step_seconds: list[float]) -> NDArray[np.float64]:
        """All pairs at once, by Bellman-Ford on arrays: networkx takes a hundred times as long over the whole table."""
        if (key := tuple(step_seconds)) not in self._shortest:
            table, previous, seconds = np.where(np.eye(len(self.index), dtype=bool), 0.0, np.inf), None, np.array(key)
            while previous is None or not np.array_equal(table, previous):
                previous = table.copy()
                self.relax(table, table, seconds)
            self._shortest[key] = table
        return self._shortest[key]

    def relax(self, best: NDArray[np.float64], onward: NDArray[np.float64], seconds: NDArray[np.float64]) -> None:
        """Lowers `best` wherever one step of these `seconds`, and then a route of `onward`, is faster."""
        for steps, starts, ends, needs in self._rounds:
            through = onward[ends]
            through += seconds[steps, None]
            if needs.any():
                through += self._barred[needs]
            best[starts] = np.minimum(best[starts], through, out=through)

    @cached_property
    def communicates(self) -> NDArray[np.bool_]:
        """Says for all pairs whether the route needs other ranks, as it does to change any placement but `R`."""
        numbers: dict[Placement, int] = {R: 0}
        places = np.array([[numbers.setdefault(place, len(numbers)) for place in layout] for layout in self.index])
        return ((places[:, None] != 0) & (places[:, None] != places)).any(axis=2)


class _Routes:
    """The shortest paths through a layout graph, at the prices of one type of tensor."""

    def __init__(self, tensor: TensorType, graph: _LayoutGraph, router: Router) -> None:
        self.tensor, self.graph, self.costs, self._launch_price = tensor, graph, router.costs, router.launch_price
        self._found: dict[tuple[Layout, Layout], list[ReshardStep]] = {}

    @cached_property
    def _step_seconds(self) -> list[float]:
        costs, overlap, price = self.costs, self.tensor.overlap, self._launch_price
        return [step.seconds(costs, overlap) + price * step.launches for step in self.graph.steps]

    def _as_first(self, step: ReshardStep) -> ReshardStep:
        """A collective cannot read a tensor with other strides where it lies."""
        if self.tensor.contiguous or step.copied_before or not step.communicates:
            return step
        elements = math.prod(local_shape(self.tensor.factors, step.before, self.graph.mesh))
        return step._replace(copied_before=elements * self.tensor.itemsize)

    def _first_seconds(self, step: ReshardStep, seconds: float) -> float:
        return seconds + self.costs.copy(self._as_first(step).copied_before - step.copied_before)

    @cached_property
    def seconds(self) -> NDArray[np.float64]:
        graph, charge = self.graph, self.tensor.overlap.charge
        staying = np.where(np.eye(len(graph.index), dtype=bool), 0.0, np.inf)
        if not graph.steps:
            return staying
        table = graph.shortest(self._step_seconds)
        if not self.tensor.contiguous:
            graph.relax(staying, table, np.array(list(map(self._first_seconds, graph.steps, self._step_seconds))))
            table = staying
        return np.maximum(table - charge * graph.communicates, 0.0) if charge else table

    def route(self, source: Layout, target: Layout) -> list[ReshardStep]:
        if (source, target) not in self._found:
            graph, split = self.graph, _split_axes(target)
            start = graph.index[source]

            def weight(before: int, after: int, edge: dict[str, int]) -> float | None:
                step, seconds = graph.steps[edge["step"]], self._step_seconds[edge["step"]]
                if _needs_split(step) & ~split:
                    return None
                return self._first_seconds(step, seconds) if before == start else seconds

            path = nx.dijkstra_path(graph.digraph, start, graph.index[target], weight)
            first, *rest = (graph.steps[graph.digraph.edges[pair]["step"]] for pair in itertools.pairwise(path))
            self._found[source, target] = [self._as_first(first), *rest]
        return self._found[source, target]
