"""The entry points."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from autosolve.errors import InputError
from autosolve.solver.backend import SolverFailed, check_solver
from autosolve.solver.clock import Clock, OutOfTime
from autosolve.solver.feasibility import assign, find_small, without_costs
from autosolve.solver.graph import Empty, Graph
from autosolve.solver.ilp import Program
from autosolve.solver.incumbent import Incumbent, NoSolution, Progress, as_choices, validate
from autosolve.solver.memory import worst_rows
from autosolve.solver.network import Network
from autosolve.solver.problem import Problem, Solution
from autosolve.solver.reductions import drop_impossible, shrink
from autosolve.solver.relaxation import Relaxation
from autosolve.solver.search import Search
from autosolve.solver.finisher import Finisher

# The first answer is worth this long even if the deadline is nearer.
_GRACE = 0.4


def solve(
    problem: Problem,
    *,
    time_limit: float = 60.0,
    gap: float = 1e-3,
    solver: str = "cbc",
    reduce: bool = True,
    start: Sequence[int] | None = None,
    progress: Progress | None = None,
) -> Solution:
    """The cheapest choices that fit, to within the relative `gap`, or the best found in `time_limit` seconds."""
    if not time_limit > 0:
        raise InputError(f"time_limit is {time_limit}; give a number of seconds above 0.")
    if not 0 <= gap < 1:
        raise InputError(f"gap is {gap}; give a share from 0 up to 1, such as 0.001.")
    clock, grace = Clock(time_limit), Clock(time_limit + _GRACE)
    finisher = Finisher(check_solver(solver), clock)
    best = _begin(problem, start, gap, progress)
    statistics = {}
    try:
        if best.cost == math.inf:
            find_small(Graph(without_costs(problem), best.usage.spans), best, grace)
        graph = Graph(problem, best.usage.spans)
        statistics.update(graph.sizes())
        shrink(graph, clock)
        if graph.costs:
            Search(best, finisher, clock).run(graph)
        else:
            best.offer(graph.expand(np.zeros(0, np.int64)))
            best.prove(math.inf)
    except Empty:
        best.prove(math.inf)
    except OutOfTime:
        pass
    if best.cost == math.inf:
        raise NoSolution("Nothing fits.", best.bound == math.inf)
    return best.solution({**statistics, "pairs_to_ilp": finisher.pairs, **clock.phases})


def _begin(problem: Problem, start: Sequence[int] | None, gap: float, progress: Progress | None = None) -> Incumbent:
    validate(problem)
    best = Incumbent(problem, gap, progress)
    if start is not None:
        best.offer(as_choices(problem, start))
    return best


def descend(problem: Problem, start: Sequence[int] | None = None) -> Solution:
    """Good choices from the heuristics alone: no child process and no clock. They may be over the limit."""
    best, clock = _begin(problem, start, 1e-3), Clock()
    for spans in [None] if problem.limit is None else [None, best.usage.spans]:
        with contextlib.suppress(Empty):
            graph = Graph(problem, spans)
            shrink(graph, clock)
            if not graph.costs:
                best.offer(graph.expand(np.zeros(0, np.int64)))
                best.prove(graph.constant)
                continue
            relaxation = Relaxation(graph, {}, best, clock)
            relaxation.run(48, 0.1)
            best.prove(relaxation.bound)
            if not best.done:
                relaxation.round()
    if best.cost == math.inf:
        with contextlib.suppress(Empty):
            find_small(Graph(without_costs(problem), best.usage.spans), best, clock)
    if best.choices is None:
        best.offer(np.array(sample(problem, np.random.default_rng(0))))
    return best.solution({})


def smallest_peak(problem: Problem, *, time_limit: float = 2.0) -> Solution:
    """The allowed choices with the lowest peak, and a low cost among those. The problem's limit is ignored."""
    clock = Clock(time_limit)
    bare = without_costs(problem)
    lowest = _begin(replace(bare, limit=-1.0), None, 0.0)
    lowest.offer(np.array(sample(bare, np.random.default_rng(0))))
    with contextlib.suppress(OutOfTime, Empty, SolverFailed):
        graph = Graph(replace(bare, limit=lowest.peak), lowest.usage.spans)
        shrink(graph, clock)
        rows: list[int] = []
        while True:
            assert lowest.choices is not None
            top = int(lowest.usage.profile(lowest.choices).argmax()) if problem.loads else 0
            graph = Graph(replace(bare, limit=lowest.peak * (1 - 1e-9)), lowest.usage.spans)
            found = Incumbent(replace(bare, limit=lowest.peak * (1 - 1e-9)))
            find_small(graph, found, clock)
            if found.cost == math.inf:
                Finisher("PULP_CBC_CMD", clock).solve(graph, found, 1.0)
            if found.cost == math.inf or found.peak >= lowest.peak:
                break
            lowest.offer(found.choices)
    return descend(replace(problem, limit=lowest.peak), lowest.solution({}).choices)


def sample(problem: Problem, rng: np.random.Generator) -> tuple[int, ...]:
    """A random allowed assignment; any one can be drawn. The limit is ignored."""
    network = Network(Graph(without_costs(problem)))
    scores = network.split(rng.random(len(network.costs)))
    try:
        picks = assign(network, scores, rng.permutation(len(scores)).tolist(), Clock())
    except Empty:
        raise NoSolution("Every assignment has a forbidden choice or pair.", proved=True) from None
    if picks is None:
        raise NoSolution("No assignment without a forbidden choice or pair was found.")
    return tuple(picks.tolist())
