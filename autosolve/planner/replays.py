"""Prices steps that other software ran: one model on one kind of machine, under many recipes and batches."""

import copy
import math
from dataclasses import replace

from autosolve.planner.options import Options
from autosolve.planner.outcomes import Outcome, Pricer, SolvedStage
from autosolve.planner.sites import Arrangement, Crew, Sites
from autosolve.planner.staging import Stager
from autosolve.program.imitation import launches, reschedule
from autosolve.program.pipelines import Roster, Worker
from autosolve.program.schedules import Turn
from autosolve.program.simulation import Simulation, instructions_of, simulate_program, visits_of
from autosolve.space.dataflow import Phase
from autosolve.space.recipes import Recipe, axes_of
from costmodels.roofline import overlapped

SOLVED_PASSES = 8  # a recipe is solved once, for this many micro-batches, if a step has more than one


class Replayer(Stager):
    """A recipe takes the cluster's first devices. The example's batch need only be larger than any micro-batch."""

    _passes = 1

    def under(self, options: Options) -> "Replayer":
        """On other hardware or software. The graphs are shared, so the precision must be the same."""
        other = copy.copy(self)
        other.options, other.sites, other._outline = options, Sites(options), self._outline
        return other

    def count(self, arrangement: Arrangement) -> int:
        return self._passes

    def shares(self, crew: Crew, arrangement: Arrangement) -> tuple[int, ...]:
        return (self._passes,)

    def solve(self, recipe: Recipe, accumulates: bool) -> Outcome:
        """`recipe` has all of its degrees and its `micro_batch`."""
        axes, self._passes = axes_of(recipe), SOLVED_PASSES if accumulates else 1
        size = math.prod(axes.values())
        # What does not restrict a stage is left out, so that more of the tables are shared.
        own = replace(recipe, pp=None, micro_batch=None, interleave=None)
        stages = (tuple(range(stage * size, (stage + 1) * size)) for stage in range(recipe.pp or 1))
        crews = tuple(Crew(ranks, tuple(axes.items()), own) for ranks in stages)
        self._solved.clear()
        outcome = self.best(
            Arrangement(crews, (recipe.micro_batch or 1) * (recipe.dp or 1), recipe.interleave or 1), True
        )
        assert outcome is not None
        return outcome


def replay(solved: Outcome, passes: int, sites: Sites) -> Outcome:
    """A step of `passes` micro-batches, as the stack of `sites.options` runs it."""
    assert solved.arrangement and solved.division
    roster = Roster([(passes,)] * len(solved.stages), solved.arrangement.interleave, passes, True)
    pricer = Pricer(sites, solved.stages, solved.division)
    blocked = {} if sites.options.stack.overlaps else _blocked(pricer)
    stages = [
        replace(stage, shares=(passes,), simulations=[_simulation(stage, roster.turns[Worker(at, 0)], sites, blocked)])
        for at, stage in enumerate(solved.stages)
    ]
    return Pricer(sites, stages, solved.division).outcome(solved.arrangement, roster)


def _blocked(pricer: Pricer) -> dict[Phase, float]:
    """The seconds for which each phase's messages hold up their sender."""
    seconds: dict[Phase, float] = {}
    for message in pricer.division.messages:
        sender, receiver = (Worker(phase.chunk % len(pricer.stages), 0) for phase in (message.sent, message.received))
        own = pricer.send_seconds([max(pricer.message_bytes(message))], sender, receiver)
        seconds[message.sent] = seconds.get(message.sent, 0.0) + own
    return seconds


def _simulation(stage: SolvedStage, turns: list[Turn], sites: Sites, blocked: dict[Phase, float]) -> Simulation:
    stack, costs = sites.options.stack, sites.of(stage.crew.ranks, stage.crew.mesh).costs
    candidate = stage.result.candidate
    program = reschedule((candidate.roomy if stack.buckets else candidate.tight).program, stack, costs)
    # The program may be that of a twin, whose chunks have other numbers.
    shift = stage.shift
    theirs = [Turn(micro, Phase(phase.chunk - shift, phase.backward)) for micro, phase in turns]
    found = simulate_program(program, costs, sites.options.optimizer, theirs)
    visits, hosts = {}, {}
    for visit, instructions in instructions_of(program, list(found.visits)).items():
        own = visit._replace(phase=Phase(visit.phase.chunk + shift, visit.phase.backward))
        # The host runs ahead of the device, so only their totals compete.
        seconds = overlapped(found.visits[visit], costs.eager_seconds(launches(instructions)) * stack.eager)
        visits[own], hosts[own] = seconds + blocked.get(own.phase, 0.0), seconds - found.visits[visit]
    parts = dict(found.seconds)
    parts["compute"] += sum(hosts[visit] for visit in visits_of(turns))
    parts["communication"] += sum(blocked.get(turn.phase, 0.0) for turn in turns)
    return replace(found, seconds=parts, visits=visits)
