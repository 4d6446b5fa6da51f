"""Random problems, and an oracle that shares no code with the solver."""

import itertools
import math
from dataclasses import replace

import numpy as np

from autosolve.solver import Edge, Load, Problem


def measure(problem, choices):
    """The cost and the peak. With an array for each node's choice, those of many assignments at once."""
    cost = sum(costs[choice] for costs, choice in zip(problem.costs, choices))
    cost += sum(edge.costs[choices[edge.first], choices[edge.second]] for edge in problem.edges)
    live = np.zeros((max((int(load.spans.max(initial=0)) for load in problem.loads), default=0) + 1, *np.shape(cost)))
    for load in problem.loads:
        for start, end in load.spans:
            live[start:end] += load.bytes[choices[load.node]]
    return cost, live.max(0)


def allowed(problem):
    """The cost and the peak of every allowed assignment."""
    everything = list(itertools.product(*(range(len(costs)) for costs in problem.costs)))
    costs, peaks = measure(problem, np.array(everything).T)
    results = zip(costs.tolist(), peaks.tolist())
    return {choices: result for choices, result in zip(everything, results) if result[0] < math.inf}


def optimum(problem):
    limit = math.inf if problem.limit is None else problem.limit
    return min((cost for cost, peak in allowed(problem).values() if peak <= limit), default=math.inf)


def random_problem(seed, nodes=6, choices=4, density=1.6):
    """Has ties, forbidden choices and pairs, equality edges, loops, repeated edges, and overlapping and empty spans."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1 if seed % 3 == 0 else 2, choices + 1, nodes)
    top, banned = rng.choice([3, 30, 1000]), rng.choice([0, 0.3, 1.2]) / nodes

    def table(*shape):
        costs = rng.integers(0, top, shape) * (1.0 if seed % 2 else 0.37)
        return np.where(rng.random(shape) < banned, np.inf, costs)

    edges = []
    for first, second in rng.integers(0, nodes, (int(nodes * density), 2)).tolist():
        costs = table(sizes[first], sizes[second])
        if rng.random() < 0.12:
            matching = np.arange(sizes[first])[:, None] % sizes[second] == np.arange(sizes[second])
            costs = np.where(matching, costs, np.inf)
        edges.append(Edge(first, second, costs))
    loads = []
    for node in rng.integers(0, nodes, rng.integers(nodes // 2, 2 * nodes)).tolist():
        spans = np.sort(rng.integers(0, nodes + 3, (rng.integers(1, 4), 2)), axis=1)
        loads.append(Load(node, rng.integers(0, 20, sizes[node]).astype(float), spans))
    problem = Problem([table(size) for size in sizes], edges, loads)
    for array in [*problem.costs, *(edge.costs for edge in edges), *(load.bytes for load in loads)]:
        array.flags.writeable = False
    peaks = [measure(problem, rng.integers(0, sizes))[1] for _ in range(8)]
    return replace(problem, limit=None if seed % 7 == 0 else float(np.quantile(peaks, rng.random() * 0.4) // 1))


def knapsack(items):
    """Its linear relaxation is fractional, and no reduction applies."""
    sizes = np.random.default_rng(items).integers(100, 1000, items).astype(float)
    loads = [Load(item, np.array([0, size]), np.array([[0, 1]])) for item, size in enumerate(sizes)]
    return Problem([np.array([size + 10, 0]) for size in sizes], [], loads, sizes.sum() // 2)
