"""How the objective prices the traffic of weights and of their gradients, which runs beside compute.

With `W` seconds of that traffic and `H` seconds of other work to hide it, a step is longer by about `max(0, W - H)`. No
linear objective can say that, so the objective counts a fixed fraction of `W`: small while `W < H`, and near 1 where
`W` is far larger.
"""

import bisect
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from autosolve.layout.layouts import Overlap
from autosolve.space.dataflow import Operation
from autosolve.space.offload import NO_OFFLOAD, TO_HOST, Offload, Shard, move_seconds
from autosolve.space.strategies import stored_bytes
from costmodels.kernels import Stream
from costmodels.model import CostModel

# However much compute there is, some traffic shows: it shares links with that of activations.
MIN_EXPOSED_FRACTION = 0.04
EXPOSED_FRACTIONS = MIN_EXPOSED_FRACTION, 0.35, 0.8  # for traffic that is hidden, about as long as compute, or longer
# The ratios of ZeRO's traffic to compute above which the next fraction is the first to try. That saves a whole solve.
FIRST_LOADS = 0.85, 8.0
# A detour for every parameter counts as this much of the step's compute, so that plain plans win where a detour gains
# less than the cost model's error.
CHARGE = 0.01


@dataclass(frozen=True)
class OverlapPricing:
    """The prices that one formulation puts on the traffic of weights and gradients."""

    exposed_fraction: float
    charge: float  # for each detour: a collective after the first on a weight's or a gradient's route
    overlaps: dict[str, Overlap]  # by the key of each parameter's source and gradient
    moving: float = 1.0  # the fraction of the moves to and from the host that compute does not hide
    launch_price: float = 0.0  # for each launch of a redistribution, if the host is what limits the step


def exposed_seconds(traffic: Any, cover: Any) -> Any:
    """Returns the part of some traffic that shows beside `cover` seconds of other work. Both may be arrays."""
    return MIN_EXPOSED_FRACTION * traffic + (1 - MIN_EXPOSED_FRACTION) * np.maximum(0.0, traffic - cover)


class OverlapModel:
    """Says which weights' traffic can be hidden, and at what price. It assumes ZeRO, and so depends on no plan."""

    def __init__(
        self, operations: list[Operation], costs: CostModel, num_micro_batches: int = 1, offload: Offload = NO_OFFLOAD
    ) -> None:
        devices, axes = math.prod(costs.mesh_shape), tuple(range(len(costs.mesh_shape)))
        calls = {op.call: op for op in operations} if devices > 1 or offload else {}
        seconds = {call: _ideal_seconds(op, costs, devices) for call, op in calls.items()}
        elapsed = list(itertools.accumulate(seconds.get(op.call, 0.0) for op in operations))
        ideal = elapsed[-1] if elapsed else 0.0
        compute = ideal if costs.can_overlap() else 0.0

        self._is_hideable: dict[str, bool] = {}
        traffic = 0.0
        for terminal, before in zip(operations, elapsed):
            if terminal.source and (terminal.is_parameter or terminal.is_weight_gradient):
                value = terminal.tensor
                size = math.prod(value.spec.shape) * (value.reduce_dtype or value.spec.dtype).itemsize
                alone = costs.collective("all_gather" if terminal.is_parameter else "reduce_scatter", axes, size)
                # Nothing runs before the first gather or after the last reduction.
                is_bare = not terminal.block and (before if terminal.is_parameter else compute - before) < alone / 2
                self._is_hideable[terminal.key] = compute > 0 and not is_bare
                traffic += alone * (not is_bare)
        parameters = sum(operation.is_parameter for operation in operations)
        moving = _moving_seconds(operations, costs, num_micro_batches, offload) if offload else 0.0
        self._moving = max(MIN_EXPOSED_FRACTION, 1 - compute / moving) if moving else 1.0
        self.can_hide = any(self._is_hideable.values())
        self._first_fraction = EXPOSED_FRACTIONS[bisect.bisect_left(FIRST_LOADS, traffic / (compute or 1.0))]
        self._charge = CHARGE * ideal / max(1, parameters)

    def first_pricing(self) -> OverlapPricing:
        return self.pricing(self._first_fraction, self._charge)

    def pricing(self, exposed_fraction: float, charge: float = 0.0, launch_price: float = 0.0) -> OverlapPricing:
        bare = Overlap(bucketed=True, charge=charge, launch_price=launch_price)
        hidden = bare._replace(exposed=exposed_fraction)
        overlaps = {key: hidden if is_hideable else bare for key, is_hideable in self._is_hideable.items()}
        return OverlapPricing(exposed_fraction, charge, overlaps, self._moving, launch_price)


def _moving_seconds(operations: list[Operation], costs: CostModel, num_micro_batches: int, offload: Offload) -> float:
    """Returns the seconds that one pass spends on the busier direction of the host link."""
    up = down = 0.0
    for terminal in operations:
        if terminal.source and (terminal.is_parameter or terminal.is_weight_gradient):
            count = math.prod(terminal.tensor.spec.shape) / math.prod(costs.mesh_shape)
            shard = Shard(count * terminal.source.dtype.itemsize, 0, count * terminal.tensor.spec.dtype.itemsize)
            up += terminal.is_parameter * offload.fetch_seconds(costs, shard)
            down += terminal.is_weight_gradient * move_seconds(costs, TO_HOST, shard.stored)
    return max(up * (1 + bool(down) if offload.streams_parameters else 1 / num_micro_batches), down)


def _ideal_seconds(operation: Operation, costs: CostModel, devices: int) -> float:
    call, rule = operation.call, operation.rule
    if not (call and rule) or rule.aliases:
        return 0.0
    specs = filter(None, (*call.inputs, *call.outputs))
    kernel = rule.kernel(rule.sizes) if rule.kernel else Stream(sum(stored_bytes(spec, spec.shape) for spec in specs))
    return max(costs.device_seconds(kernel) / devices, costs.launch_seconds)
