"""What offload adds to the journeys of weights and their gradients: the moves from the host and back to it."""

import math
from collections.abc import Sequence

import numpy as np

from autosolve.layout.layouts import Layout, local_shape
from autosolve.solver.problem import Floats
from autosolve.space.dataflow import Anatomy, Operation, Value
from autosolve.space.journeys import AS_STORED, ON_HOST, Journey, Journeys, Stop
from autosolve.space.offload import TO_HOST, Shard, adding_seconds, move_seconds


class Mover:
    """As all of a journey's seconds, these are for one pass."""

    def __init__(self, planner: Journeys, exposed: float) -> None:
        self.planner, self.exposed, self.passes = planner, exposed, planner.passes
        self.costs, self.offload = planner.chooser.costs, planner.chooser.offload

    def add(self, journey: Journey, value: Value, made: Stop, uses: list[tuple[Operation, Stop]]) -> None:
        if value.producer.is_parameter and uses:
            self._add_fetches(journey, value, made, len({user.backward for user, _ in uses}))
        for index, (end, stop) in enumerate(use for use in uses if use[0].is_weight_gradient):
            self._add_returns(journey, end, stop, None if index else journey.stops.get("accumulated"))

    def _add_fetches(self, journey: Journey, value: Value, made: Stop, directions: int) -> None:
        def seconds(layouts: Sequence[Layout]) -> Floats:
            counts = self._elements(value.anatomy, layouts)
            shards = (Shard(count * stored, 0, count * value.spec.dtype.itemsize) for count in counts)
            return self.exposed * np.array([self.offload.fetch_seconds(self.costs, shard) for shard in shards])

        assert value.producer.source is not None
        stored = value.producer.source.dtype.itemsize
        journey.seconds.append((made.variable, seconds(made.layouts) / self.passes))
        for role in journey.stops.keys() & {"resident", "kept"}:
            stop = journey.stops[role]
            if self.offload.streams:
                again = _begins(stop, AS_STORED) * (directions - 1 / self.passes)
                journey.seconds.append((stop.variable, again * seconds(stop.layouts)))
            else:
                journey.loads[role] = stop.variable, self.planner.bytes(value, stop.layouts)

    def _add_returns(self, journey: Journey, end: Operation, stop: Stop, accumulated: Stop | None) -> None:
        def seconds(layouts: Sequence[Layout]) -> tuple[Floats, Floats]:
            sizes = [count * stored for count in self._elements(end.operands[0].anatomy, layouts)]
            moving = np.array([self.exposed * move_seconds(self.costs, TO_HOST, size) for size in sizes])
            return moving, np.array([adding_seconds(self.costs, size) for size in sizes])

        assert end.source is not None
        stored = end.source.dtype.itemsize
        journey.seconds.append((stop.variable, seconds(stop.layouts)[0] / self.passes))
        later = accumulated or stop
        again = (_begins(later, ON_HOST) if accumulated else 1) * (1 - 1 / self.passes)
        journey.seconds.append((later.variable, again * np.add(*seconds(later.layouts))))

    def _elements(self, anatomy: Anatomy, layouts: Sequence[Layout]) -> list[int]:
        return [math.prod(local_shape(anatomy.factors, layout, self.planner.router.mesh)) for layout in layouts]


def _begins(stop: Stop, prefix: str) -> Floats:
    return np.array([text.startswith(prefix) for text in stop.texts], float)
