"""The model's modules and parameters as a tree in which repeated blocks that are placed alike appear once."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from autosolve.report.explanation import stage_of
from autosolve.report.facts import Facts
from autosolve.report.summary import placements_text, ranks_text
from autosolve.space.blocks import family


@dataclass
class Branch:
    """A parameter has a `placement`. The figures are of all `repeats` together."""

    name: str
    kind: str = ""  # a module's class, or a parameter's shape
    placement: dict[str, str] | None = None
    elements: int = 0
    seconds: float = 0.0  # of its operators in a step
    stages: set[int] = field(default_factory=set)
    repeats: int = 1
    children: list["Branch"] = field(default_factory=list)

    def likeness(self) -> Hashable:
        inside = tuple((child.name, child.likeness()) for child in self.children)
        return self.kind, tuple((self.placement or {}).items()), inside

    def absorb(self, other: "Branch") -> None:
        self.elements, self.seconds = self.elements + other.elements, self.seconds + other.seconds
        self.stages |= other.stages
        for own, theirs in zip(self.children, other.children):
            own.absorb(theirs)


def module_tree(plan: Facts, classes: Mapping[str, str], seconds: Mapping[str, float]) -> Branch:
    """`seconds` is what each module's own code takes."""
    details, modules = plan._details, {"": Branch(plan._details.model)}

    def module(path: str) -> Branch:
        if path not in modules:
            parent, _, name = path.rpartition(".")
            modules[path] = Branch(name, classes.get(path, ""))
            module(parent).children.append(modules[path])
        return modules[path]

    for path in classes:
        module(path)
    for name in (*details.parameters, *details.tied):
        (index, stage), (path, _, own) = stage_of(plan, name), name.rpartition(".")
        shape = details.parameters[details.tied.get(name, name)]
        kind = ("\N{MULTIPLICATION SIGN}".join(map(str, shape)) or "scalar") + ", tied" * (name in details.tied)
        placement = dict(zip(stage.mesh, placements_text(plan.placements[name])))
        elements = math.prod(shape) * (name not in details.tied)
        module(path).children.append(Branch(own, kind, placement, elements, stages={index}))
    for path, own_seconds in seconds.items():
        module(path).seconds += own_seconds
    _fold(modules[""])
    return modules[""]


def _fold(branch: Branch) -> None:
    groups: dict[Hashable, list[Branch]] = defaultdict(list)
    for child in branch.children:
        _fold(child)
        branch.elements, branch.seconds = branch.elements + child.elements, branch.seconds + child.seconds
        branch.stages |= child.stages
        groups[family(child.name), child.name[-1:].isdecimal(), child.likeness()].append(child)
    for first, *others in groups.values():
        numbers = [re.search(r"\d{1,18}$", own.name) for own in (first, *others)] if others else []
        if numbers and numbers[0]:
            first.name = first.name[: numbers[0].start()] + ranks_text(int(own[0]) for own in numbers if own)
        first.repeats += len(others)
        for other in others:
            first.absorb(other)
    branch.children = [first for first, *_ in groups.values()]
