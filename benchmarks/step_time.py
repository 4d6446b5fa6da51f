"""Measured seconds of a training step on gloo ranks, against torch's DDP, FSDP2 and tensor parallelism.

The contenders take their steps in turn, in shuffled order, and each one's figure is its median.
"""

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import autosolve
from autosolve.cli.local_ranks import LocalRanks
from benchmarks import workloads
from benchmarks.tables import Table

_DECODER = partial(workloads.decoder, "tiny-llama", layers=4, vocab=1024, heads=8, kv_heads=8)
MODELS = {
    "small weights, large batch": partial(_DECODER, batch=32, seq=128, hidden=128, ffn=384),
    "in between": partial(_DECODER, batch=8, seq=64, hidden=512, ffn=1408),
    "large weights, small batch": partial(_DECODER, batch=2, seq=16, hidden=768, ffn=3072),
}


def contenders(model: nn.Module, args: tuple[torch.Tensor, ...]) -> dict[str, tuple[nn.Module, Any]]:
    size = dist.get_world_size()
    found = {"autosolve": (autosolve.parallelize(copy.deepcopy(model), args), args)}
    if size == 1:
        return found | {"plain": (model, args)}
    mesh = init_device_mesh("cpu", (size,))
    own = tuple(tensor.chunk(size)[dist.get_rank()] for tensor in args)
    sharded, split = copy.deepcopy(model), copy.deepcopy(model)
    for module in (*sharded.get_submodule("layers").children(), sharded):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    columns = {
        f"layers.*.{name}": ColwiseParallel()
        for name in ("attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up")
    }
    rows = {f"layers.*.{name}": RowwiseParallel() for name in ("attention.out", "mlp.down")}
    return found | {
        "ddp": (nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), own),
        "fsdp2": (sharded, own),
        "tensor_parallel": (parallelize_module(split, mesh, columns | rows), args),
    }


def stepper(model: nn.Module, args: Any) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> float:
        dist.barrier()
        start = time.perf_counter()
        model(*args)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return time.perf_counter() - start

    return step


def on_rank(name: str, steps: int) -> dict[str, Any]:
    torch.manual_seed(0)
    model, args, _ = MODELS[name]()
    entries = contenders(model, args)
    steppers = {label: stepper(*entry) for label, entry in entries.items()}
    shuffled = random.Random(0).sample  # what a step costs depends on the state in which the last one left malloc
    rounds = [
        {label: steppers[label]() for label in shuffled(list(steppers), len(steppers))} for _ in range(steps + 2)
    ][2:]
    seconds = {label: statistics.median(one[label] for one in rounds) for label in steppers}
    best = min(spent for label, spent in seconds.items() if label != "autosolve")
    plan = autosolve.plan_of(entries["autosolve"][0])
    return seconds | {"over_best_other": seconds["autosolve"] / best, "plan": plan._details.amounts_to}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 1])
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder for the CSV file")
    flags = parser.parse_args()
    table = Table(flags.out / "step_time.csv")
    for size in flags.ranks:
        with LocalRanks(size) as ranks:
            for name in MODELS:
                table.add(model=name, ranks=size, **ranks.run(on_rank, name, flags.steps)[0])


if __name__ == "__main__":
    main()
