"""Lower bounds by sequential tree-reweighted message passing (TRW-S; Kolmogorov, 2006).

Messages move cost between a link and its two nodes without changing the cost of any solution. After a sweep no link
has a negative cost, so the nodes' minima add up to a bound, converged or not.
"""

from collections import deque

import numpy as np

from autosolve.solver.clock import Clock
from autosolve.solver.memory import join
from autosolve.solver.network import Network
from autosolve.solver.problem import Floats, Ints

# (neighbour, pair costs, the message to this node, the message to the neighbour)
_Arc = tuple[int, Floats, Floats, Floats]


class Messages:
    def __init__(self, network: Network, clock: Clock) -> None:
        self._network, self._clock = network, clock
        self._inboxes: list[Floats] = []
        into: dict[tuple[int, int], Floats] = {}
        for a, (node, links) in enumerate(zip(network.nodes, network.links)):
            # The last row holds the node's own costs, so that one sum gives its belief.
            inbox = np.zeros((len(links) + 1, len(network.graph.costs[node])))
            known = network.graph.messages[node]
            for message, (b, _) in zip(inbox, links):
                message[:] = known.get(network.nodes[b], 0.0)
                into[a, b] = message
            self._inboxes.append(inbox)
        self._arcs = [[(b, pairs, into[a, b], into[b, a]) for b, pairs in arcs] for a, arcs in enumerate(network.links)]
        self._later = [[arc for arc in arcs if arc[0] > a] for a, arcs in enumerate(self._arcs)]
        self._earlier = [[arc for arc in arcs if arc[0] < a] for a, arcs in enumerate(self._arcs)]
        self._shares = [1 / max(len(later), len(earlier), 1) for later, earlier in zip(self._later, self._earlier)]
        self._constant = 0.0

    def set_prices(self, prices: Floats) -> None:
        network = self._network
        for inbox, costs in zip(self._inboxes, network.priced(prices)):
            inbox[-1] = costs
        self._constant = network.graph.constant - float(prices @ network.room)

    def sweep(self) -> float:
        """Pass messages forward and back, and return the bound."""
        order = range(len(self._inboxes))
        self._pass(order, self._later)
        return self._constant + self._pass(order[::-1], self._earlier)

    def _pass(self, order: range, targets: list[list[_Arc]]) -> float:
        total, least, check = 0.0, np.minimum.reduce, self._clock.check
        for node in order:
            check()
            belief = np.add.reduce(self._inboxes[node])
            arcs, share = targets[node], self._shares[node]
            kept = 1 - share * len(arcs)
            if kept > 1e-9:
                total += kept * belief[belief.argmin()]
            if share != 1:
                belief *= share
            for _, pairs, inward, outward in arcs:
                least(pairs + (belief - inward)[:, None], 0, None, outward)
        return float(total)

    def decode(self) -> Ints:
        """Choose node by node, given the earlier choices and the later nodes' messages."""
        picks: list[int] = []
        for inbox, earlier in zip(self._inboxes, self._earlier):
            self._clock.check()
            costs = np.add.reduce(inbox[len(earlier) :])
            terms = [pairs[:, picks[other]] for other, pairs, _, _ in earlier]
            total = sum(terms, costs)
            pick = total.argmin()
            if total[pick] == np.inf:
                pick = np.lexsort((costs, np.isinf(terms).sum(axis=0)))[0]
            picks.append(int(pick))
        return np.array(picks, np.int64)

    def save(self) -> None:
        """Leave the messages in the graph, as a start for whatever is made from it."""
        nodes = self._network.nodes
        for node, arcs in zip(nodes, self._arcs):
            self._network.graph.messages[node] = {nodes[other]: inward.copy() for other, _, inward, _ in arcs}

    def floors(self) -> tuple[Floats, list[Floats]]:
        """For each choice (flat) and each pair of each edge, a bound on the solutions that use it.

        Links outside a spanning forest give their cost to their nodes as far as they can, and the forest is then
        solved exactly. That gathers the reduced costs that message passing spreads thinly over many nodes.
        """
        parents = self._forest()
        beliefs = [inbox[-1].copy() for inbox in self._inboxes]
        rests: dict[tuple[int, int], Floats] = {}
        for a, arcs in enumerate(self._earlier):
            self._clock.check()
            for b, pairs, _, outward in arcs:
                if parents[a] != b and parents[b] != a:
                    rest = pairs - outward
                    to_a = rest.min(axis=1)
                    beliefs[a] += to_a
                    beliefs[b] += outward
                    rests[b, a] = (rest - to_a[:, None]).T
        links = [dict(links) for links in self._network.links]
        upward: dict[int, Floats] = {}
        bound = self._constant
        for node, parent in reversed(parents.items()):
            self._clock.check()
            if parent < 0:
                bound += beliefs[node].min()
            else:
                upward[node] = (links[node][parent] + beliefs[node][:, None]).min(axis=0)
                beliefs[parent] += upward[node]
        pair_floors: dict[tuple[int, int], Floats] = {}
        for node, parent in parents.items():
            self._clock.check()
            if parent < 0:
                beliefs[node] += bound - beliefs[node].min()
            else:
                joint = links[node][parent] + beliefs[node][:, None] + (beliefs[parent] - upward[node])
                pair_floors[node, parent], pair_floors[parent, node] = joint, joint.T
                beliefs[node] = joint.min(axis=1)
        for (a, b), rest in rests.items():
            self._clock.check()
            pair_floors[a, b] = rest + np.maximum(beliefs[a][:, None], beliefs[b])
        return join(beliefs), [pair_floors[a, b] for a, b, _ in self._network.edges]

    def _forest(self) -> dict[int, int]:
        """The parent of each node (-1 for a root), parents first."""
        parents: dict[int, int] = {}
        for root in range(len(self._arcs)):
            queue = deque([] if root in parents else [root])
            parents.setdefault(root, -1)
            while queue:
                node = queue.popleft()
                for other, *_ in self._arcs[node]:
                    if other not in parents:
                        parents[other] = node
                        queue.append(other)
        return parents
