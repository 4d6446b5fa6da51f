"""Searches the share of the weights' traffic that the objective counts (see `space.overlap`).

A plan's cost is a line in the share, whose slope is its traffic less the compute that can hide it. The best cost is
highest, and so closest to the true step, where a rising line crosses a falling one.
"""

from typing import NamedTuple

from autosolve.planner.workbench import Result
from autosolve.program.instructions import Start
from autosolve.space.overlap import LEAST_SHARE

MAX_TRIALS = 4
WORTH_A_TRIAL = 0.02  # of the step time
# Right at a crossing two plans tie. Going this part of the way to the faster one's share breaks the tie.
NUDGE = 0.15


class Trial(NamedTuple):
    share: float
    slope: float
    cost: float
    step_time: float
    result: Result

    @staticmethod
    def of(result: Result, hiding: float) -> "Trial":
        share, (_, program, simulation) = result.candidate.variant.formulation.pricing.share, result.candidate.roomy
        exchanges = (
            one.exchange for one in program.instructions if isinstance(one, Start) and not one.exchange.is_move
        )
        traffic = sum(one.seconds for one in exchanges if one.purpose != "activations" and one.overlap.exposed == share)
        return Trial(share, traffic - hiding, result.solution.cost, simulation.step_time, result)


def best_trial(trials: list[Trial]) -> Trial:
    """The fastest in simulation, of those whose model of the step is no looser than the first one's."""
    tight = [trial for trial in trials if trial.cost >= trials[0].cost]
    fastest = min(trial.step_time for trial in tight)
    return max((trial for trial in tight if trial.step_time <= 1.001 * fastest), key=lambda trial: trial.cost)


def next_share(trials: list[Trial], hiding: float) -> float | None:
    if len(trials) >= MAX_TRIALS or not hiding:
        return None
    best, last = best_trial(trials), trials[-1]
    rising = max((trial for trial in trials if trial.slope > 0), default=None, key=lambda trial: trial.share)
    falling = min((trial for trial in trials if trial.slope <= 0), default=None, key=lambda trial: trial.share)
    if rising and falling:
        apart = falling.cost - falling.slope * falling.share - rising.cost + rising.slope * rising.share
        low, high = sorted((rising.share, falling.share))
        crossing = min(max(apart / (rising.slope - falling.slope), low), high)
        faster = min(rising, falling, key=lambda trial: trial.step_time)
        share = crossing + NUDGE * (faster.share - crossing)
        gain = rising.cost + rising.slope * (crossing - rising.share) - max(trial.cost for trial in trials)
        gain = max(gain, 4 * (best.step_time - faster.step_time))
    else:
        end = 1.0 if rising else LEAST_SHARE
        share = end if last.slope < -hiding / 2 or len(trials) > 1 else (last.share + end) / 2
        gain = last.slope * (end - last.share)
    return share if gain > WORTH_A_TRIAL * best.step_time and all(share != trial.share for trial in trials) else None
