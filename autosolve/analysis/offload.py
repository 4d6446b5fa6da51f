"""What an offloaded plan keeps on each machine, and the DeepSpeed configuration that runs one on NVMe."""

import json
import math
from collections import Counter
from typing import Any

import torch

from autosolve.analysis.description import solved_recipe
from autosolve.inter_op.context import PlanningContext
from autosolve.inter_op.results import EvaluatedConfig
from autosolve.report.facts import Offloaded
from autosolve.space.offload import Offload
from autosolve.space.optimizers import OPTIMIZERS, Optimizer

NVME_PATH, LEARNING_RATE = "/local_nvme", 1e-4  # for the user to change
_HALF = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def offloaded_of(context: PlanningContext, evaluated: EvaluatedConfig) -> Offloaded | None:
    if not (offload := Offload(evaluated.config.offload)):
        return None
    host, disk, machines = Counter[int](), Counter[int](), context.options.cluster.machines
    for stage in evaluated.stages:
        for simulation, ranks in zip(stage.simulations, stage.mesh.replicas):
            for machine in map(context.submeshes.machine_of, ranks):
                host[machine] += simulation.host_memory
                disk[machine] += simulation.disk_space
    fullest = max(host, key=lambda machine: host[machine] / machines[machine].host_memory)
    configuration = json.dumps(_deepspeed_config(context, evaluated), indent=2) if offload.on_disk else ""
    return Offloaded(offload.name, host[fullest], machines[fullest].host_memory, disk[fullest], configuration)


def deepspeed_notes(evaluated: EvaluatedConfig) -> list[str]:
    """Returns what the DeepSpeed configuration of an NVMe plan cannot say."""
    if not Offload(evaluated.config.offload).on_disk:
        return []
    recipe = solved_recipe(evaluated)
    notes = ["The step lacks what DeepSpeed adds to it. For that, run diagnose with --framework deepspeed."]
    if others := [f"{name}={size}" for name in ("tp", "cp", "pp") if (size := getattr(recipe, name) or 1) > 1]:
        notes.append(f"The DeepSpeed configuration covers only the data parallelism, and not {', '.join(others)}.")
    if recipe.zero != 3:
        notes.append(f"DeepSpeed uses a disk only under ZeRO-3, so it will not run this as ZeRO-{recipe.zero}.")
    if recipe.recompute not in ("none", 0):
        notes.append("DeepSpeed's configuration does not turn recomputation on. Do that in the model.")
    return notes


def _deepspeed_config(context: PlanningContext, evaluated: EvaluatedConfig) -> dict[str, Any]:
    recipe, batch = solved_recipe(evaluated, is_searched=True), context.model.size_of("batch")
    replicas = recipe.dp or 1
    size = min(recipe.micro_batch or batch, math.ceil(batch / replicas))
    passes = math.ceil(batch / (size * replicas))
    disk = {"device": "nvme", "nvme_path": NVME_PATH, "pin_memory": True}
    zero: dict[str, Any] = {"stage": 3, "offload_optimizer": disk}
    if Offload(evaluated.config.offload).streams_parameters:
        # DeepSpeed reads each rank's part of a parameter into one buffer, which must hold the largest.
        shapes = (
            source.node.meta["spec"].shape for source in context.model.graph.sources if source.kind == "parameter"
        )
        largest = math.ceil(max(map(math.prod, shapes), default=0) / replicas)
        zero["offload_param"] = disk | {"buffer_size": max(10**8, math.ceil(largest / 2**20) * 2**20)}
    half = _HALF.get(context.options.precision.compute)  # type: ignore[arg-type]
    return {
        "train_batch_size": size * passes * replicas,
        "train_micro_batch_size_per_gpu": size,
        "gradient_accumulation_steps": passes,
        **({half: {"enabled": True}} if half else {}),
        **_optimizer_keys(context.options.optimizer),
        "zero_optimization": zero,
    }


def _optimizer_keys(optimizer: Optimizer | None) -> dict[str, Any]:
    """DeepSpeed offloads only an optimizer that it builds itself, and takes SGD only on request."""
    name = next((name for name, known in OPTIMIZERS.items() if known == optimizer), "adamw")
    if name in ("adam", "adamw"):
        return {"optimizer": {"type": "AdamW" if name == "adamw" else "Adam", "params": {"lr": LEARNING_RATE}}}
    settings = {"lr": LEARNING_RATE} | ({"momentum": 0.9} if name == "momentum" else {})
    return {"optimizer": {"type": "SGD", "params": settings}, "zero_allow_untested_optimizer": True}
