"""Calibrates a job's hardware, trains under recipes and solved plans, and sets predicted steps against measured ones.

Under torchrun it uses the job's devices. Alone it starts 2 gloo ranks: on this machine, or with --links on two hosts
that are joined by a slowed link. DDP and FSDP2 run beside the plans, and all take their steps in turn.
"""

import argparse
import contextlib
import copy
import io
import itertools
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import autosolve
from autosolve import cli
from autosolve.cli.local_ranks import LocalRanks
from autosolve.cli.model_spec import ModelSpec
from autosolve.plans import plan_file
from autosolve.runtime import world
from benchmarks.accuracy import exit_on_bad_input
from benchmarks.rounds import Batch, Step, stepper, time_rounds
from benchmarks.tables import Table
from benchmarks.two_hosts import run_on_two_hosts
from costmodels.errors import InputError
from costmodels.hardware import parse_count
from costmodels.units import parse_bandwidth

Row = dict[str, Any]

# For two CPU ranks: the built-in model, its sizes, the samples of a rank, and their length.
_SHARED = {"layers": 4, "vocab": 1024, "heads": 8}
MODELS = {
    "Llama, small weights": ("tiny-llama", _SHARED | {"hidden": 128, "ffn": 384}, 8, 128),
    "GPT": ("tiny-gpt", _SHARED | {"hidden": 256}, 4, 128),
    "Llama, large weights": ("tiny-llama", _SHARED | {"hidden": 512, "ffn": 1408}, 4, 32),
}
# GPUs get larger models. All seven ways to train one are in memory at once, which takes about 30 GiB on each of two.
GPU_FACTORS = {"layers": 2, "hidden": 4, "ffn": 4, "vocab": 4, "length": 8}
SOLVED, PEERS = "solved", ("DDP", "FSDP2")


def recipes(ranks: int, batch: int) -> dict[str, dict[str, Any]]:
    return {
        "data parallel": {"zero": 0, "recompute": "none"},
        "ZeRO-3, recomputed": {"zero": 3, "recompute": "full"},
        "tensor parallel": {"tp": 2, "recompute": "none"},
        "pipeline": {"pp": 2, "micro_batch": batch // (2 * ranks), "recompute": "none"},
    }


def spec_of(name: str) -> ModelSpec:
    preset, sizes, samples, length = MODELS[name]
    factors, ranks = GPU_FACTORS if world.device().type == "cuda" else {}, dist.get_world_size()
    sizes = {key: size * factors.get(key, 1) for key, size in sizes.items()}
    return ModelSpec(preset, sizes, samples * ranks, length * factors.get("length", 1), ranks)


def calibrate(file: Path, *flags: object) -> autosolve.Cluster:
    """Returns the cluster on every rank, though only the first has the file."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = cli.main(["calibrate", "-o", str(file), *map(str, flags)])
    if status:
        raise RuntimeError(errors.getvalue())
    return autosolve.Cluster.from_dict(
        world.broadcast(None if dist.get_rank() else autosolve.Cluster.load(file).to_dict())
    )


def first_ranks_plan(make: Callable[[], autosolve.Plan]) -> autosolve.Plan:
    """Plans on one rank for all, since what a search finds within its time limit differs between ranks."""
    with world.raising_on_all_ranks("planning"):
        text = "" if dist.get_rank() else plan_file.to_text(make())
    return autosolve.Plan(**plan_file.from_text(world.broadcast(text), "rank 0's message"))


def peer_steppers(model: nn.Module, batch: Batch) -> dict[str, Step]:
    device, ranks = world.device(), dist.get_world_size()
    plain, sharded = (copy.deepcopy(model).to(device) for _ in PEERS)
    mesh = init_device_mesh(device.type, (ranks,))
    for module in (*sharded.get_submodule("layers").children(), sharded):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    local = {name: tensor.chunk(ranks)[dist.get_rank()] for name, tensor in batch.items()}
    replicated = nn.parallel.DistributedDataParallel(plain, gradient_as_bucket_view=True)
    return dict(zip(PEERS, (stepper(replicated, local), stepper(sharded, local))))


def measure(name: str, file: Path, steps: int) -> list[Row]:
    """Calibrates the hardware just before the steps and the operators just after, since a machine's speed may drift."""
    spec = spec_of(name)
    torch.manual_seed(0)
    model, (tokens,), kwargs = spec.build("cpu")
    batch = {"input_ids": tokens.to(world.device()), "labels": kwargs["labels"].to(world.device())}
    by_hand, hardware = recipes(spec.devices, len(tokens)), calibrate(file)

    def planned(label: str, cluster: autosolve.Cluster) -> autosolve.Plan:
        if label == SOLVED:
            return first_ranks_plan(lambda: autosolve.search(model, (), batch, cluster=cluster)[0])
        recipe = autosolve.Recipe(**by_hand[label])
        return first_ranks_plan(lambda: autosolve.plan(model, (), batch, cluster=cluster, recipe=recipe))

    rows, steppers = {label: Row() for label in (*by_hand, SOLVED, *PEERS)}, peer_steppers(model, batch)
    for label in (*by_hand, SOLVED):
        plan = planned(label, hardware)
        steppers[label] = stepper(plan.apply(copy.deepcopy(model)), batch, is_scheduled=bool(plan._details.layers))
        rows[label] = {"predicted": plan.step_time, "amounts_to": plan._details.amounts_to}
    time_rounds(steppers, 2)
    for label, seconds in (rounds := time_rounds(steppers, steps)).items():
        # Within a round, the machine's load is about the same for both.
        over = statistics.median(solved / other for solved, other in zip(rounds[SOLVED], seconds))
        rows[label] = {"measured": statistics.median(seconds), "solved_over_this": over} | rows[label]
    flags = ["--model", spec.name, "--batch", spec.batch, "--seq", spec.seq]
    flags += [f"--set={field}={value}" for field, value in spec.changes.items()]
    for label, fields in by_hand.items():
        operators = calibrate(file, *flags, *(f"--{key.replace('_', '-')}={value}" for key, value in fields.items()))
        # A recipe leaves little to choose, so this plan is all but the one that ran.
        rows[label]["with_timed_operators"] = planned(label, operators).step_time
    return [{"model": name, "plan": label, **row} for label, row in rows.items()]


def summary(rows: list[Row]) -> str:
    lines = []
    for column in ("predicted", "with_timed_operators"):
        errors = [row[column] / row["measured"] - 1 for row in rows if column in row]
        lines.append(
            f"{column}: mean error {statistics.fmean(map(abs, errors)):.1%} over {len(errors)} plans "
            f"(signed {statistics.fmean(errors):+.1%}, worst {max(errors, key=abs):+.1%})"
        )
    for model, group in itertools.groupby(rows, key=lambda row: row["model"]):
        over = {row["plan"]: row["solved_over_this"] for row in group}
        by_hand = max(ratio for label, ratio in over.items() if label not in (SOLVED, *PEERS))
        others = {"the fastest recipe": by_hand} | {label: over[label] for label in PEERS}
        ratios = ", ".join(f"{ratio:.2f} of {label}" for label, ratio in others.items())
        lines.append(f"{model}: the solved plan takes {ratios}")
    return "\n".join(lines)


def on_rank(out: Path, name: str, steps: int) -> None:
    world.start()
    if (ranks := dist.get_world_size()) % 2:
        raise InputError(f"Two of the recipes split the ranks in half, and this job has {ranks}. Start an even number.")
    with world.raising_on_all_ranks(f"making the folder {out}"):
        table = None if dist.get_rank() else Table(out / f"{name}.csv")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{index}.toml") for index in range(len(MODELS))]
        rows = [row for model, file in zip(MODELS, files) for row in measure(model, file, steps)]
        if table:
            for row in rows:
                table.add(**row)
            shutil.copy(files[-1], out / f"{name}.toml")
            print(summary(rows), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrated", description=__doc__)
    parser.add_argument("--links", nargs="+", default=[], metavar="RATE", help="as in 1Gbit/s; needs Linux and root")
    parser.add_argument("--steps", type=parse_count, default=9)
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder for the CSV and the cluster file")
    parser.add_argument("--name", default="calibrated", help="of those files")
    flags = parser.parse_args(argv)
    with exit_on_bad_input(parser):
        if flags.links and "RANK" in os.environ:
            raise InputError("--links starts its own two ranks. Leave it out, or run the benchmark without torchrun.")
        for text, rate in [(text, parse_bandwidth(text)) for text in flags.links]:
            print(f"On a link of {text}", flush=True)
            name = f"{flags.name}-{8 * rate / 1e6:.0f}Mbit"
            run_on_two_hosts(__spec__.name, [f"--steps={flags.steps}", f"--out={flags.out}", f"--name={name}"], rate)
        if "RANK" in os.environ:
            on_rank(flags.out, flags.name, flags.steps)
        elif not flags.links:
            with LocalRanks(2) as ranks:
                ranks.run(on_rank, flags.out, flags.name, flags.steps)


if __name__ == "__main__":
    main()
