"""Diagnoses one training setup: its expected speed, how a measured one compares, and the changes that help."""

import contextlib
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from autosolve.diagnosis.changes import HelpfulChange, helpful_changes
from autosolve.diagnosis.deepspeed import DeepSpeed
from autosolve.diagnosis.runs import PlannedRun, RunPlanner, Setup
from autosolve.diagnosis.throughput import Measured
from autosolve.errors import InputError
from autosolve.inter_op.context import planning
from autosolve.space.frameworks import AUTOSOLVE, DEEPSPEED, FRAMEWORKS, Framework
from autosolve.space.offload import Offload
from autosolve.space.recipes import Recipe, as_run_by, with_degrees

# A measured step is in line if it is within this factor of the expected one. Offload's figures are only estimates.
TOLERANCE, OFFLOAD_TOLERANCE = 1.25, 1.5
_NEAREST = {"all-optimizer-nvme": "optimizer-nvme", "all-nvme-parameters": "all-nvme"}  # that a recipe can name


@dataclass(frozen=True)
class Diagnosis:
    run: PlannedRun
    measured_step_time: float | None
    changes: list[HelpfulChange]
    notes: tuple[str, ...]

    @property
    def tolerance(self) -> float:
        return OFFLOAD_TOLERANCE if self.run.offload else TOLERANCE

    @property
    def verdict(self) -> str | None:
        if self.measured_step_time is None:
            return None
        ratio = self.measured_step_time / self.run.step_time
        return "in line" if abs(math.log(ratio)) <= math.log(self.tolerance) else "slower" if ratio > 1 else "faster"


def setup_of(
    options: dict[str, Any], batch: int | None, devices: int, deepspeed: DeepSpeed | None, framework: str | None = None
) -> Setup:
    """Returns the setup to diagnose. Flags override DeepSpeed's file; with no recipe or mesh, it is data parallel."""
    if deepspeed is None:
        return _setup_of_flags(options, batch, FRAMEWORKS[framework or AUTOSOLVE.name])
    if framework not in (None, DEEPSPEED.name):
        raise InputError(f"--deepspeed describes a run of DeepSpeed, but --framework is {framework}. Drop one of them.")
    return _setup_of_file(options, batch, devices, deepspeed)


def _setup_of_file(options: dict[str, Any], batch: int | None, devices: int, deepspeed: DeepSpeed) -> Setup:
    flags: Recipe = options.get("recipe") or Recipe()
    degrees: dict[str, Any] = {name: size for name, size in deepspeed.degrees.items() if getattr(flags, name) is None}
    given, notes = replace(flags, **degrees), list(deepspeed.notes)
    if not (batch or given.micro_batch or deepspeed.batch or deepspeed.micro_batch):
        notes.append("The file leaves the batch open, so a micro-batch is 1 sample. Give --micro-batch and --batch.")
    if assumes_recomputation := deepspeed.recomputes and given.recompute is None:
        notes.append("The file configures recomputation, so all blocks are recomputed unless --recompute says less.")
    batch, micro_batch = deepspeed.batches(with_degrees(given, devices).dp or 1, batch, given.micro_batch)
    offload = given.offload or deepspeed.offload
    recipe = replace(
        given,
        micro_batch=micro_batch,
        zero=_deepspeed_stage(given, deepspeed.zero, offload, notes),
        offload=_NEAREST.get(offload, offload),
        recompute="full" if assumes_recomputation else given.recompute,
    )
    known = {name: value for name in ("precision", "optimizer") if (value := getattr(deepspeed, name))}
    return Setup(known | options | {"recipe": recipe}, batch, offload, DEEPSPEED, deepspeed, tuple(notes))


def _deepspeed_stage(flags: Recipe, stage: int | None, offload: str, notes: list[str]) -> int | None:
    """Returns the flag's ZeRO stage, or else `stage`, raised to one at which DeepSpeed has this offload."""
    least = {"none": 0, "optimizer": 1}.get(offload, 3)
    if flags.zero is not None:
        if flags.zero < least:
            raise InputError(
                f"DeepSpeed has --offload {offload} only from ZeRO-{least} on, and --zero is {flags.zero}. Give "
                f"--zero {least}, or offload less."
            )
        stage = flags.zero
    elif (stage is None and least == 3) or (stage is not None and stage < least):
        notes.append(f"The stage is taken as ZeRO-{least}, the lowest at which DeepSpeed has this offload.")
        stage = least
    if (flags.pp or 1) > 1 and (stage or 0) > 1:
        notes.append(f"DeepSpeed's pipelines run only up to ZeRO-1, so it would refuse this one under ZeRO-{stage}.")
    return stage


def _setup_of_flags(options: dict[str, Any], batch: int | None, framework: Framework) -> Setup:
    if framework.is_own:
        return Setup(options if "mesh" in options else {"recipe": Recipe()} | options, batch)
    if "mesh" in options and "recipe" not in options:
        raise InputError(
            f"--mesh leaves the layout to autosolve's solver, which {framework.name} does not have. Describe the run "
            "with --dp, --tp, --pp, --cp and --zero."
        )
    recipe, notes = options.get("recipe") or Recipe(), list[str]()
    if framework is DEEPSPEED:
        zero = _deepspeed_stage(recipe, framework.usual_zero, recipe.offload or "none", notes)
    elif Offload(recipe.offload or "none").on_disk:
        raise InputError(f"Of the frameworks, only DeepSpeed offloads to NVMe, and --framework is {framework.name}.")
    else:
        zero = framework.usual_zero if recipe.zero is None else recipe.zero
    recipe = replace(recipe, zero=zero)
    if as_run_by(framework, recipe)[1].zero != zero:
        notes.append(f"In a pipeline, {framework.name} keeps a stage's weights gathered for the step, as ZeRO-1 does.")
    return Setup(options | {"recipe": recipe}, batch, framework=framework, notes=tuple(notes))


def diagnose(planner: RunPlanner, setup: Setup, measured: Measured | None = None) -> Diagnosis:
    with planning():
        run, notes = _as_by_hand(planner, setup), list(setup.notes)
        if setup.recipe and setup.recipe.recompute is None and run.config.recompute == "full":
            notes.append("It does not fit without recomputation, so all blocks are taken to be recomputed.")
        if setup.deepspeed and setup.recipe and setup.recipe.zero is None and run.recipe:
            notes.append(f'The stage is "auto", and is taken as {run.recipe.zero} unless --zero says otherwise.')
        if setup.framework.is_own and run.offload.on_disk:
            notes.append("NVMe offload runs only under DeepSpeed. --framework deepspeed adds what that costs.")
        step_time = measured.step_time(run.work) if measured else None
        return Diagnosis(run, step_time, helpful_changes(planner, run), tuple(notes))


def _as_by_hand(planner: RunPlanner, setup: Setup) -> PlannedRun:
    """Plans the run with no recomputation or else with all of it, as people do, and not with just enough.

    If DeepSpeed's stage is left open, it is 2 or else 3, and 1 in a pipeline.
    """
    if not (recipe := setup.recipe):
        return planner.run(setup)
    setups = [setup]
    if setup.deepspeed and recipe.zero is None:
        setups = [setup.with_recipe(zero=stage) for stage in ((1,) if (recipe.pp or 1) > 1 else (2, 3))]
    for staged, recompute in itertools.product(setups, ("none", "full") if recipe.recompute is None else ()):
        with contextlib.suppress(InputError):  # the model has no blocks to recompute
            if run := planner.run_if_it_fits(staged.with_recipe(recompute=recompute)):
                return run
    return next(filter(None, map(planner.run_if_it_fits, setups[:-1])), None) or planner.run(setups[-1])
