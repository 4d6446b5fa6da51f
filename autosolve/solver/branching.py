"""Where to cut a graph: into two branches, or into windows."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from autosolve.solver.floors import Floors
from autosolve.solver.network import Network
from autosolve.solver.relaxation import Relaxation


def branches(relaxation: Relaxation, floors: Floors) -> Iterator[tuple[np.ndarray, float]]:
    """Two flat masks that split one node's choices between them, each with a bound."""
    network = relaxation.network
    node, left = _by_bytes(relaxation) or _by_doubt(network, floors)
    own = slice(network.offsets[node], network.offsets[node + 1])
    for side in left, ~left:
        mask = np.ones(len(network.costs), bool)
        mask[own] = side
        yield mask, float(floors.choices[own][side].min())


def _by_bytes(relaxation: Relaxation) -> tuple[int, np.ndarray] | None:
    """The smaller choices of the node whose fractional choices differ most in the memory they pay for."""
    network, shares = relaxation.network, relaxation.market.shares
    starts, charges = network.offsets[:-1], network.usage.charges(relaxation.prices)
    mean = np.add.reduceat(shares * charges, starts)
    spread = np.add.reduceat(shares * np.abs(charges - np.repeat(mean, np.diff(network.offsets))), starts)
    node = int(spread.argmax())
    left = network.split(charges)[node] <= mean[node]
    return (node, left) if spread[node] > 1e-6 * mean.max() and left.any() and not left.all() else None


def _by_doubt(network: Network, floors: Floors) -> tuple[int, np.ndarray]:
    """The best choice of a node with many links whose second-best choice is nearly as good."""
    own = network.split(floors.choices)
    leads = np.array([np.partition(floor, 1)[1] for floor in own]) - floors.choices.min()
    degrees = np.array([len(links) + 1 for links in network.links])
    node = int((degrees / (leads + leads.mean() / 4 + 1e-300)).argmax())
    return node, np.arange(len(own[node])) == own[node].argmin()


def windows(network: Network, size: int, rng: np.random.Generator) -> Iterator[set[int]]:
    """Sets of nearby nodes of the graph, which together hold nearly all of it."""
    covered = np.zeros(len(network.nodes), bool)
    while covered.mean() < 0.9:
        seeds = rng.permutation(np.flatnonzero(~covered)).tolist()
        inside: set[int] = set()
        queue: deque[int] = deque()
        while (queue or seeds) and len(inside) < size:
            node = queue.popleft() if queue else seeds.pop()
            if node not in inside:
                inside.add(node)
                queue.extend(other for other, _ in network.links[node])
        covered[list(inside)] = True
        yield {network.nodes[node] for node in inside}
