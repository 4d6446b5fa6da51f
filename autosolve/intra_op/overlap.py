"""Judges from a program's totals how much of the weights' and gradients' traffic its other work hides.

The ILP's objective can only count a fixed fraction of that traffic; see `space.overlap`.
"""

from collections import defaultdict
from typing import NamedTuple

from autosolve.intra_op.spec import StagePlan
from autosolve.program.instructions import Instruction, Launch, Wait
from costmodels.model import CostModel


class Traffic(NamedTuple):
    """The collectives of weights and gradients, which can run beside other work."""

    counted: float = 0.0  # the seconds that the ILP counted
    exposed: float = 0.0  # the seconds that other work does not hide
    load: float = 0.0  # their time over that of the other work, on the busiest medium


def traffic_of(plan: StagePlan) -> Traffic:
    costs, count = plan.spec.costs, plan.spec.micro_batching.num_micro_batches
    # A gradient's launch in backward is the mirror image of the wait for a weight in forward.
    directions: dict[type[Launch | Wait], list[Instruction]] = {
        Wait: plan.program.forward,
        Launch: plan.program.backward[::-1],
    }
    # Some collectives run for only one micro-batch of a step.
    parts = [
        (times, _traffic_in(instructions, due, costs, with_once))
        for times, with_once in ((1, True), (count - 1, False))
        for due, instructions in directions.items()
        if times
    ]
    counted, exposed = (sum(times * part[field] for times, part in parts) for field in range(2))
    if not costs.can_overlap():
        return Traffic(counted, counted)
    return Traffic(counted, exposed, max(part.load for _, part in parts))


def _traffic_in(
    instructions: list[Instruction], due: type[Launch | Wait], costs: CostModel, with_once: bool
) -> Traffic:
    """Adds up what each medium exposes in one direction.

    At each instruction of the kind `due`, a medium's traffic so far shows by as much as it exceeds the other work.
    """
    work = counted = 0.0
    # Seconds on each medium: of collectives that can be hidden, of those that compute waits for, and of what shows.
    hideable, blocking, exposed = (defaultdict[str, float](float) for _ in range(3))

    def cover(medium: str) -> float:
        return work + sum(blocking.values()) - blocking[medium]

    for instruction in instructions:
        work += instruction.seconds
        if isinstance(instruction, due) and not (sent := instruction.exchange).is_move and (with_once or not sent.once):
            medium = costs.medium(sent.axes)
            if sent.purpose in ("activations", "tokens"):
                blocking[medium] += sent.seconds
            else:
                hideable[medium] += sent.seconds
                counted += sent.overlap.exposed * sent.seconds
                exposed[medium] = max(exposed[medium], hideable[medium] - cover(medium))
    loads = {medium: seconds / (cover(medium) or 1.0) for medium, seconds in hideable.items()}
    for medium, load in loads.items():
        # A collective of activations goes at half speed while it shares its medium.
        exposed[medium] = max(exposed[medium], min(1.0, load) * min(blocking[medium], hideable[medium]))
    return Traffic(counted, sum(exposed.values()), max(loads.values(), default=0.0))


def cost_of(plan: StagePlan) -> float:
    """Returns the plan's objective with the terms that are not linear: the traffic that shows, and the host's delay."""
    if plan.formulation.pricing.launch_price:  # which has taken the objective out of the step's seconds
        return plan.simulation.step_time
    traffic = traffic_of(plan)
    return plan.solution.cost - traffic.counted + traffic.exposed + plan.simulation.launch_delay
