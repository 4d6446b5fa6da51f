"""What a plan keeps so that it can be asked more later."""

from functools import cached_property
from typing import Any, NamedTuple

from autosolve.planner.alternatives import alternatives_of
from autosolve.planner.comparison import compare
from autosolve.planner.outcomes import Outcome
from autosolve.planner.sites import Sites
from autosolve.planner.timelines import timeline_of
from autosolve.planner.workbench import Workbench, planning
from autosolve.report.explanation import NEEDS_MODEL, Alternatives, Subject
from autosolve.report.facts import Comparison
from autosolve.report.timeline import Timeline


class Solved(NamedTuple):
    """The captured graph, the tables and the solution. None of them refers to the model."""

    whole: Workbench
    outcome: Outcome


class Origin:
    """A fresh plan's solution, or only the timeline of one that came from a file, another rank or a pickle."""

    def __init__(self, source: Solved | Timeline) -> None:
        self._source = source
        self.solved = source if isinstance(source, Solved) else None

    @cached_property
    def timeline(self) -> Timeline:
        if isinstance(self._source, Timeline):
            return self._source
        whole, outcome = self._source
        with planning():
            return timeline_of(outcome, outcome.sites or Sites(whole.options))

    @cached_property
    def comparison(self) -> Comparison | None:
        with planning():
            return compare(*self.solved) if self.solved else None

    def alternatives(self, subject: Subject) -> Alternatives | str:
        with planning():
            return alternatives_of(*self.solved, self.timeline, subject) if self.solved else NEEDS_MODEL

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.timeline,)

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self
