"""Finds the fastest plan for one stage on one mesh whose program, as simulated, fits the memory limit.

1. The ILP is solved without a limit. If that plan fits, it is the answer.
2. Otherwise `memory_limit` chooses how much to recompute, and solves it under the limit.
3. If the device waits for the host, all of that is done again with a price on each launch.
4. Or else, if the program shows that the objective has misjudged overlap, it is done once more with other prices.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace

from autosolve.intra_op.ilp import (
    OutOfBudget,
    StageIlp,
    formulate,
    overlap_model,
    reprice,
    solve_under,
)
from autosolve.intra_op.memory_limit import WORTH_A_SOLVE, FrontierSearch, faster, near_smallest
from autosolve.intra_op.overlap import traffic_of
from autosolve.intra_op.programs import build_plan
from autosolve.intra_op.spec import Budget, Infeasible, StagePlan, StageSpec, TimedOut
from autosolve.program.instructions import Launch, LocalReshard
from autosolve.program.launches import Host
from autosolve.space.overlap import EXPOSED_FRACTIONS, OverlapModel, OverlapPricing

LIGHT_LOAD = 0.7  # the ratio of traffic to other work under which more traffic could be hidden
LAUNCH_FACTORS = 1, 4  # on the price of a launch, for as long as the device still waits
# Of a step, in launches of redistributions. Below it, solving again gained up to 3% and planned up to 5 times as long.
MIN_RESHARDING_FRACTION = 0.05


def solve_stage(spec: StageSpec, budget: Budget) -> StagePlan | Infeasible | TimedOut:
    with budget.progress.phase("analysis"):
        overlap = overlap_model(spec)
    pricing = overlap.first_pricing()
    if fixed := spec.fixed:
        pricing = overlap.pricing(fixed.exposed_fraction, fixed.charge, fixed.launch_price)
    began = time.monotonic()
    try:
        ilp = formulate(spec, budget, spec.recomputed, pricing)
        plan = _fastest(ilp, budget) or near_smallest(spec, budget)
    except OutOfBudget:
        return TimedOut()
    if not (plan.fits and plan.fits_host):
        return Infeasible(plan)
    if spec.fixed:
        return plan
    # A further plan is begun only while there is time to emit and simulate it.
    budget = replace(budget, needs_plan=False, deadline=budget.deadline - (time.monotonic() - began) / 4)
    with contextlib.suppress(OutOfBudget):
        first = plan
        for factor in LAUNCH_FACTORS[: 1 if budget.is_quick else None]:
            if _is_host_bound(plan):
                launches = overlap.pricing(pricing.exposed_fraction, pricing.charge, factor * _launch_price(first))
                plan = _solved_again(plan, ilp, launches, budget)
        if not (budget.is_quick or _is_host_bound(plan)):
            plan = _with_better_fraction(plan, ilp, overlap, budget)
    return plan


def _is_host_bound(plan: StagePlan) -> bool:
    """Returns whether the device waits for launches that another solution could save. A loop's are not among them."""
    spec, step = plan.spec, plan.simulation.step_time
    if spec.costs.device_type == "cpu" or not spec.options.framework.is_own:
        return False
    reshards = [item for item in plan.program.instructions if isinstance(item, Launch | LocalReshard)]
    launching = Host(plan.program, spec.costs).delay(reshards, 0.0) * spec.micro_batching.num_micro_batches
    return plan.simulation.launch_delay > WORTH_A_SOLVE * step and launching > MIN_RESHARDING_FRACTION * step


def _launch_price(plan: StagePlan) -> float:
    """Weighs a second of the host's as the device's waiting stands to its work. That gains up to 27% on such plans."""
    spec, waiting = plan.spec, plan.simulation.launch_delay
    weight = waiting / (plan.simulation.step_time - waiting)
    return weight * spec.options.framework.host_slowdown * spec.costs.eager_seconds


def _with_better_fraction(plan: StagePlan, ilp: StageIlp, overlap: OverlapModel, budget: Budget) -> StagePlan:
    """Counts less of the weights' traffic while other work hides it easily, and more while some of it shows.

    This second solve gains up to 3% on meshes of two axes, and 18% on one of three.
    """
    pricing, load = plan.formulation.pricing, traffic_of(plan).load
    index = EXPOSED_FRACTIONS.index(pricing.exposed_fraction) + (load > 1) - (load < LIGHT_LOAD)
    if not overlap.can_hide or LIGHT_LOAD <= load <= 1 or index not in range(len(EXPOSED_FRACTIONS)):
        return plan
    pricing = overlap.pricing(EXPOSED_FRACTIONS[index], pricing.charge, pricing.launch_price)
    return _solved_again(plan, ilp, pricing, budget)


def _solved_again(plan: StagePlan, ilp: StageIlp, pricing: OverlapPricing, budget: Budget) -> StagePlan:
    start = plan.solution.choices if plan.formulation.operations is ilp.formulation.operations else None
    return faster(plan, _fastest(reprice(ilp, budget, pricing), budget, start))


def _fastest(ilp: StageIlp, budget: Budget, start: Sequence[int] | None = None) -> StagePlan | None:
    """Returns `None` if only the smallest plan could fit the devices. The plan may be too large for the hosts."""
    spec, solution = ilp.spec, solve_under(ilp, budget, None, start)
    assert solution is not None  # every operator can at least be replicated
    if solution.peak > spec.memory and not spec.offload:
        return FrontierSearch(ilp, budget, solution).fastest()
    plan = build_plan(ilp, budget, solution, None)
    if plan.fits or not plan.fits_host:
        return plan
    squeezed = build_plan(ilp, budget, solution, spec.memory) if solution.peak <= spec.memory else plan
    if not squeezed.fits:
        return FrontierSearch(ilp, budget, solution).fastest()
    if squeezed.simulation.step_time > (1 + WORTH_A_SOLVE) * plan.simulation.step_time:
        with contextlib.suppress(OutOfBudget):
            return faster(squeezed, FrontierSearch(ilp, replace(budget, needs_plan=False), solution).fastest())
    return squeezed
