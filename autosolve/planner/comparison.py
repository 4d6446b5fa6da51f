"""The usual hand recipes for a model on a cluster, to set beside the solved plan."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from autosolve.planner.api import assemble, planning, workbench
from autosolve.planner.fitting import Fitter
from autosolve.planner.options import settle
from autosolve.planner.outcomes import Outcome
from autosolve.planner.plans import Plan
from autosolve.planner.workbench import Timings, Workbench
from autosolve.space.recipes import Recipe


def usual_recipes(devices: int, per_machine: int, batch: int, sequence: int) -> Iterator[Recipe]:
    """Tensor parallelism stays inside a machine. Devices that the batch cannot fill split the sequence."""
    for tp in (2**power for power in range(per_machine.bit_length()) if devices % 2**power == 0):
        rest = devices // tp
        dp = max(count for count in range(1, min(rest, batch) + 1) if rest % count == 0)
        if rest // dp <= sequence:
            degrees = {name: size for name, size in (("dp", dp), ("tp", tp), ("cp", rest // dp)) if size > 1}
            yield from (Recipe(**degrees, zero=zero) for zero in ((0, 2, 3) if rest > 1 else (0,)))  # type: ignore[arg-type]


def recipe_plans(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None, **options: Any) -> list[Plan]:
    """The plans of the usual recipes that fit, fastest first. Each has its own mesh, so pins do not apply."""
    options = {name: value for name, value in options.items() if name not in ("mesh", "pins", "recipe")}
    plans = []
    with planning():
        first = workbench(model, args, kwargs, settle(**options))
        cluster = first.costs.cluster
        per_machine = math.gcd(*(machine.devices for machine in cluster.machines))
        for recipe in usual_recipes(cluster.size, per_machine, first.size_of("batch"), first.size_of("sequence")):
            bench = Workbench(first.graph, first.aliases, first.spread, settle(**options, recipe=recipe), Timings())
            if found := Fitter(bench).search():
                plans.append(assemble(model, args, kwargs, bench, Outcome.of(found)))
    return sorted(plans, key=lambda plan: plan.step_time)
