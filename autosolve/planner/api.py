"""The entry points. docs/api.md describes the options."""

import contextlib
import gc
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from autosolve import trees
from autosolve.capture import capture
from autosolve.capture.modules import name_arguments
from autosolve.errors import InputError
from autosolve.planner import plan_file
from autosolve.planner.fitting import Fitter
from autosolve.planner.identity import identify
from autosolve.planner.options import ClusterLike, MeshLike, Options, PrecisionLike, settle
from autosolve.planner.plans import Model, Plan, check_plain
from autosolve.planner.reading import blueprint_of, facts_of
from autosolve.planner.workbench import Result, Timings, Workbench
from autosolve.runtime import batches, world
from autosolve.runtime.runner import runner_of, sharding_of
from autosolve.runtime.weights import Weights
from autosolve.space.recipes import Recipe
from autosolve.torch_internals import without_dispatch_modes


def plan(
    model: nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    cluster: ClusterLike | None = None,
    mesh: MeshLike | None = None,
    memory: int | str | None = None,
    precision: "PrecisionLike | None" = None,
    optimizer: str | None = "adamw",
    pins: Mapping[str, Any] | None = None,
    recipe: Recipe | None = None,
    copy_efficiency: float | None = None,
    time_limit: float = 60.0,
    gap: float = 1e-3,
    solver: str = "cbc",
) -> Plan:
    """The best plan for `model(*args, **kwargs)` on one mesh. The examples are the global batch, at its largest.

    Needs no GPU and no process group, and leaves the model and all global state as they were.
    """
    options = settle(
        cluster, mesh, memory, precision, optimizer, pins, recipe, copy_efficiency, time_limit, gap, solver
    )
    with planning():
        bench = workbench(model, args, kwargs, options)
        return assemble(model, args, kwargs, bench, Fitter(bench).best())


def parallelize(
    model: Model,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    weights: Weights = None,
    cluster: ClusterLike | None = None,
    mesh: MeshLike | None = None,
    memory: int | str | None = None,
    precision: "PrecisionLike | None" = None,
    optimizer: str | None = "adamw",
    pins: Mapping[str, Any] | None = None,
    recipe: Recipe | None = None,
    copy_efficiency: float | None = None,
    time_limit: float = 60.0,
    gap: float = 1e-3,
    solver: str = "cbc",
) -> Model:
    """Plans on rank 0, sends the plan or the error to every rank, and applies it. Call it on every rank."""
    world.start()
    text = ""
    with world.together("planning"):
        if dist.get_rank() == 0:
            found = plan(
                model,
                args,
                kwargs,
                cluster=cluster,
                mesh=mesh,
                memory=memory,
                precision=precision,
                optimizer=optimizer,
                pins=pins,
                recipe=recipe,
                copy_efficiency=copy_efficiency,
                time_limit=time_limit,
                gap=gap,
                solver=solver,
            )
            text = plan_file.to_text(found)
    shared = Plan(**plan_file.from_text(world.broadcast(text), "rank 0's message"))
    return shared.apply(model, mesh if isinstance(mesh, DeviceMesh) else None, weights=weights)


def plan_of(model: nn.Module) -> Plan:
    """The plan that a parallel model runs."""
    found: Plan = runner_of(model).plan
    return found


def shard_batch(model: nn.Module, batch: Any, *, pad: batches.Pad = None) -> Any:
    """Joins each rank's own samples into one batch of DTensors. `pad` gives a fill value for each key."""
    return batches.shard_batch(runner_of(model).world, batch, pad=pad)


@contextlib.contextmanager
def gathered(model: Model) -> Iterator[Model]:
    """A context in which the model is whole and plain, for `generate` and `save_pretrained`. Enter it on every rank."""
    with runner_of(model).gathered():
        yield model


def workbench(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Options) -> Workbench:
    check_plain(model)
    if not isinstance(args, tuple | list):
        raise InputError(f"args must be a tuple of the model's arguments, not a {type(args).__name__}: write (x,).")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs must be a dict of the model's keyword arguments, not a {type(kwargs).__name__}.")
    timings = Timings()
    with timings.of("capture"):
        graph = capture(model, args, kwargs or {}, options.precision, training=options.optimizer is not None)
    if any(source.kind == "parameter" and source.dtype.itemsize == 2 for source in graph.gradients):
        warnings.warn(
            "The model's weights are stored in 16 bits, so small updates will be rounded away. Keep them in float32 "
            'and pass precision="bf16" to compute in 16 bits.',
            stacklevel=3,
        )
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    aliases = {name: first_names[id(parameter)] for name, parameter in model.named_parameters(remove_duplicate=False)}
    inputs = trees.tensors_in(name_arguments(model, args, kwargs or {}))
    spread = {name: sharding_of(tensor) for name, tensor in inputs.items() if isinstance(tensor, DTensor)}
    return Workbench(graph, aliases, spread, options, timings)


def assemble(model: nn.Module, args: Any, kwargs: Any, bench: Workbench, result: Result) -> Plan:
    with bench.timings.of("report"):
        facts = facts_of(model, bench, result.candidate, result.solution)
        blueprint = blueprint_of(bench, result.candidate)
        identity = identify(model, args, kwargs or {}, bench.graph, bench.options.optimizer is not None)
    return Plan(**facts, timings=dict(bench.timings), _blueprint=blueprint, _identity=identity)


@contextlib.contextmanager
def planning() -> Iterator[None]:
    """Hides from the caller's dispatch modes, and rests the collector, which would scan many live objects."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        with without_dispatch_modes():
            yield
    finally:
        if enabled:
            gc.enable()
