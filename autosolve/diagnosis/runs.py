"""Plans one way of training, and attributes its step's time to compute, network, host link and disk."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from autosolve.analysis.description import solved_recipe
from autosolve.analysis.infeasibility import plan_or_error
from autosolve.analysis.likely_ranges import likely_range_of
from autosolve.diagnosis.deepspeed import DeepSpeed
from autosolve.diagnosis.throughput import StepWork
from autosolve.inter_op.config import ParallelConfig
from autosolve.inter_op.context import PlanningContext
from autosolve.inter_op.evaluate import Evaluation, evaluate_options
from autosolve.inter_op.model import CapturedModel, capture_model
from autosolve.inter_op.results import EvaluatedConfig, SolvedStage
from autosolve.intra_op.spec import Budget
from autosolve.options import Options, resolve_options
from autosolve.plans.plan import check_plain
from autosolve.program.instructions import Launch
from autosolve.report.progress import Progress
from autosolve.space.frameworks import AUTOSOLVE, Framework
from autosolve.space.offload import Offload
from autosolve.space.recipes import Recipe, as_run_by
from autosolve.space.recomputation import block_names

GAP = 0.01  # far below the error of a prediction, and quicker to reach than a plan's


@dataclass(frozen=True)
class Setup:
    """The options, the batch and the offload of one way of training."""

    options: dict[str, Any]  # of `plan`
    batch: int | None = None  # by default the model's own
    offload: str | None = None  # in the place of the recipe's: DeepSpeed has more kinds
    framework: Framework = AUTOSOLVE
    deepspeed: DeepSpeed | None = None
    notes: tuple[str, ...] = ()  # what was assumed

    @property
    def recipe(self) -> Recipe | None:
        return self.options.get("recipe")

    def with_options(self, **options: Any) -> "Setup":
        return replace(self, options=self.options | options)

    def with_recipe(self, **fields: Any) -> "Setup":
        other = self.with_options(recipe=replace(self.recipe or Recipe(), **fields))
        return replace(other, offload=None) if "offload" in fields else other

    def resolved(self) -> Options:
        """Returns the checked options, for what the framework makes of the recipe."""
        framework, recipe = as_run_by(self.framework, self.recipe or Recipe())
        framework = self.deepspeed.applied_to(framework) if self.deepspeed else framework
        options = resolve_options({"gap": GAP, **self.options, **({"recipe": recipe} if self.recipe else {})})
        if options.optimizer and Offload(self.offload or recipe.offload or "none") and framework.name == "deepspeed":
            return replace(options.under(framework), optimizer=options.optimizer.on_deepspeeds_host())
        return options.under(framework)


@dataclass(frozen=True)
class PlannedRun:
    """A setup with its plan, and the figures that a diagnosis reads from that."""

    setup: Setup
    context: PlanningContext
    evaluated: EvaluatedConfig
    recipe: Recipe | None
    flops: float  # in a step, without recomputation
    recomputed_flops: float
    work: StepWork
    seconds: dict[str, float]  # for each resource, on the busiest device; they add up to the step

    @property
    def config(self) -> ParallelConfig:
        return self.evaluated.config

    @property
    def offload(self) -> Offload:
        return Offload(self.config.offload)

    @property
    def step_time(self) -> float:
        return self.evaluated.step_time

    @property
    def likely_range(self) -> tuple[float, float]:
        return likely_range_of(self.context, self.evaluated)

    @property
    def rate(self) -> float:
        """The samples that it trains on in a second."""
        return self.work.samples / self.step_time

    @property
    def bottleneck(self) -> str:
        return max(self.seconds, key=self.seconds.__getitem__)


class RunPlanner:
    """Captures the model once for each batch and precision. `build` gives the model and its examples for a batch."""

    def __init__(self, build: Callable[[int | None], tuple[Any, Any, Any]], progress: Progress) -> None:
        self.build, self.progress = build, progress
        self._models: dict[tuple[int | None, str | None], CapturedModel] = {}

    def run(self, setup: Setup) -> PlannedRun:
        context, result, budget = self._evaluate(setup)
        return _planned_run(setup, context, plan_or_error(context, result, budget))

    def run_if_it_fits(self, setup: Setup) -> PlannedRun | None:
        context, result, _ = self._evaluate(setup)
        return _planned_run(setup, context, result) if isinstance(result, EvaluatedConfig) else None

    def _evaluate(self, setup: Setup) -> tuple[PlanningContext, Evaluation, Budget]:
        options = setup.resolved()
        if (key := (setup.batch, setup.options.get("precision"))) not in self._models:
            model, args, kwargs = self.build(setup.batch)
            check_plain(model)
            self._models[key] = capture_model(model, args, kwargs or {}, options, self.progress)
        model = self._models[key].with_pins(options.pins, len(options.axes)) if options.pins else self._models[key]
        context = PlanningContext(model, options)
        budget = Budget(time.monotonic() + options.time_limit, options.gap, self.progress, needs_plan=True)
        return context, evaluate_options(context, budget, setup.offload), budget


def _planned_run(setup: Setup, context: PlanningContext, evaluated: EvaluatedConfig) -> PlannedRun:
    model = context.model
    samples, length, flops = model.size_of("batch"), model.size_of("sequence"), model.count_flops()
    recomputed = sum(map(_recomputed_flops, evaluated.stages)) * model.batch / evaluated.config.micro_batch
    work = StepWork(samples, samples * length if length > 1 else 0, (flops + recomputed) / context.options.cluster.size)
    recipe = solved_recipe(evaluated) if context.options.recipe else None
    return PlannedRun(setup, context, evaluated, recipe, flops, recomputed, work, _seconds_by_resource(evaluated))


def _recomputed_flops(stage: SolvedStage) -> float:
    """Counts the FLOPs of recomputation. A block that is recomputed in full counts with its whole forward."""
    plan = stage.plan
    full = {
        block for block, name in block_names(plan.spec.dataflow.blocks).items() if plan.recomputed.get(name) == "full"
    }
    repeated = (op for op in plan.formulation.operations if (not op.backward if op.block in full else op.recomputed))
    return sum(operation.rule.flops for operation in repeated if operation.rule)


def _seconds_by_resource(evaluated: EvaluatedConfig) -> dict[str, float]:
    """Returns the seconds of a step that each resource adds. Transfers that compute hides add nothing."""
    parts = defaultdict(float, evaluated.seconds)
    busiest = max(evaluated.busy, key=evaluated.busy.__getitem__)
    stage = evaluated.stages[busiest.stage]
    launches = stage.simulations[busiest.replica].launch_delay
    parts["compute"] -= launches
    computes, network = stage.computes(), _network_share(stage)
    in_products = sum(compute.seconds for compute in computes if compute.splitting.rule.flops)
    products = in_products / (sum(compute.seconds for compute in computes) or 1.0)
    on_host = parts["optimizer"] if stage.plan.spec.offload else 0.0
    return {
        "compute": parts["compute"] * products,
        "memory": parts["compute"] * (1 - products) + parts["copies"] + parts["optimizer"] - on_host,
        "launches": launches,
        "link": parts["communication"] * (1 - network),
        "network": parts["communication"] * network,
        "host": parts["host transfers"] + on_host,
        "disk": parts["disk"],
        "pipeline": parts["pipeline"] + parts["waiting"],
    }


def _network_share(stage: SolvedStage) -> float:
    """Returns the network's share of the collectives. A stage without any can only be talking to other stages."""
    spec, seconds = stage.plan.spec, {"link": 0.0, "network": 0.0}
    for launch in stage.program.instructions:
        if isinstance(launch, Launch) and not (exchange := launch.exchange).is_move:
            times = 1 if exchange.once else spec.micro_batching.num_micro_batches
            seconds[spec.costs.medium(exchange.axes)] += times * exchange.seconds
    total = sum(seconds.values())
    return seconds["network"] / total if total else float(len(spec.costs.cluster.machines) > 1)
