"""Reads off a solved program what a plan reports."""

import itertools
import math
from collections import Counter, defaultdict
from typing import Any

from torch import nn

from autosolve.layout.layouts import Sharding, stretch
from autosolve.planner.identity import dtype_name
from autosolve.planner.naming import amounts_to, flops_of, heaviest, role_of, solved_recipe
from autosolve.planner.workbench import Candidate, Workbench
from autosolve.program.blueprint import Blueprint
from autosolve.program.instructions import Compute, Start
from autosolve.report.facts import Collective, Details, Operator, Stage
from autosolve.solver import Solution
from autosolve.space.pins import to_placements


def blueprint_of(bench: Workbench, candidate: Candidate) -> Blueprint:
    options, ends = bench.options, candidate.fitted.program.ends
    return Blueprint(
        bench.costs.cluster,
        options.axes,
        options.copy_efficiency,
        options.precision,
        candidate.variant.formulation.pricing.share,
        candidate.fitted.room,
        {operation.label: end.sharding for operation, end in ends.items() if operation.is_parameter},
        dict(bench.ends.modules),
        dict(bench.ends.outputs),
        candidate.variant.formulation.hints(candidate.picks),
        candidate.variant.recomputed,
    )


def facts_of(model: nn.Module, bench: Workbench, candidate: Candidate, solution: Solution) -> dict[str, Any]:
    """The fields of `Facts`, but for `timings`."""
    program, simulation, options = candidate.fitted.program, candidate.fitted.simulation, bench.options
    instructions = [*program.forward, *program.backward]
    computes = [one for one in instructions if isinstance(one, Compute)]
    names = list(options.axes)
    shapes: dict[Any, tuple[tuple[int, ...], ...]] = {}
    operators = []
    for one in computes:
        if (key := (one.splitting, one.strategy)) not in shapes:
            local = one.splitting.shapes(one.splitting.sizes(one.strategy, program.mesh))
            shapes[key] = tuple(shape for shape, spec in zip(local, one.splitting.specs) if spec)
        operators.append(Operator(one.operation.name, one.operation.scope.path, shapes[key], float(one.seconds)))
    exchanges = [one.exchange for one in instructions if isinstance(one, Start)]
    devices = math.prod(program.mesh)
    modules = tuple(dict.fromkeys(name.rpartition(".")[0] for name, _ in model.named_parameters()))
    return {
        "mesh": dict(options.axes),
        "recipe": options.recipe and solved_recipe(bench, candidate, computes),
        "placements": {name: to_placements(sharding) for name, sharding in _shardings(bench, candidate).items()},
        "step_time": simulation.step_time,
        "peak_memory": simulation.peak_memory,
        "flops": bench.flops,
        "cost": float(solution.cost),
        "bound": float(min(solution.bound, solution.cost)),
        "operators": operators,
        "collectives": [
            Collective(e.kind, "+".join(names[axis] for axis in e.axes), e.bytes, e.seconds) for e in exchanges
        ],
        "fallbacks": [operator for operator, one in zip(operators, computes) if one.operation.fallback],
        "stages": [Stage(modules, tuple(range(devices)), dict(options.axes), _samples(bench, computes))],
        "_details": Details(
            type(model).__name__,
            bench.costs.cluster.describe(),
            devices * bench.costs.peak_flops(_main_dtype(computes)),
            options.memory,
            simulation.seconds,
            simulation.bytes,
            {name: tuple(parameter.shape) for name, parameter in model.named_parameters()},
            amounts_to(bench, candidate, computes),
            (*bench.graph.notes, *_sharing_note(bench)),
            dict(solution.statistics),
        ),
    }


def _shardings(bench: Workbench, candidate: Candidate) -> dict[str, Sharding]:
    formulation = candidate.variant.formulation
    by_kind: dict[str, dict[str, Sharding]] = defaultdict(dict)
    for operation, variable in formulation.variable.items():
        if operation.kind in ("source", "output", "anchor"):
            kind = operation.source.kind if operation.source else operation.kind
            by_kind[kind][operation.label] = formulation.choices[operation].shardings[candidate.picks[variable]]
    # A pinned output that is then returned whole shows its pin.
    outputs = {
        name: by_kind["anchor"].get(name, own) if name in bench.ends.outputs else own
        for name, own in by_kind["output"].items()
    }
    inputs = {alias: by_kind["input"][name] for alias, name in bench.graph.inputs.items()}
    parameters = {alias: by_kind["parameter"][name] for alias, name in bench.aliases.items()}
    return (
        parameters
        | by_kind["buffer"]
        | {name: own for name, own in (inputs | outputs).items() if name not in parameters}
    )


def _main_dtype(computes: list[Compute]) -> str:
    largest = max(heaviest(computes), key=flops_of, default=None)
    inputs = largest.splitting.call.inputs if largest else ()
    return dtype_name(inputs[0].dtype) if inputs else "float32"


def _samples(bench: Workbench, computes: list[Compute]) -> tuple[int, ...]:
    """How many samples each rank has a hand in, going by the way in which most of the time is spent."""
    mesh = bench.options.mesh
    inputs = (source.node.meta["spec"].shape for source in bench.graph.sources if source.kind == "input")
    batch = next((shape[0] for shape in inputs if shape), 1)
    seconds: dict[tuple[int, ...], float] = defaultdict(float)
    for one in heaviest(computes):
        seconds[tuple(axis for axis, cut in enumerate(one.strategy) if role_of(one, cut) == "batch")] += one.seconds
    axes = max(seconds, key=seconds.__getitem__, default=())
    return tuple(stretch(batch, axes, mesh, at)[1] for at in itertools.product(*map(range, mesh)))


def _sharing_note(bench: Workbench) -> list[str]:
    counts = Counter(block.kind for block in bench.dataflow.blocks)
    shared = sum(count for count in counts.values() if count > 1)
    return [f"{shared} repeated blocks share their choices, and the bound is for such plans."] if shared else []
