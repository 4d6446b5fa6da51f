"""Predicted peak memory against the measured peak of live tensors on real gloo ranks, as the limit falls."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

import autosolve
from autosolve.cli.local_ranks import LocalRanks
from autosolve.models import ResNetConfig
from autosolve.suites.live_memory import peak_of_a_step
from benchmarks import workloads
from benchmarks.tables import Table

MODELS = {
    "decoder": partial(
        workloads.llama, batch=8, seq=256, layers=6, hidden=256, heads=8, kv_heads=4, ffn=704, vocab=1001
    ),
    "encoder-decoder": partial(workloads.t5, 8, 128, width=256, layers=3, vocab=1001),
    "convolutional": partial(
        workloads.resnet, 32, ResNetConfig(depths=(4, 4, 3), width=32, stem=16, classes=10, image=96)
    ),
}
SHARES = (1.0, 0.7, 0.5)


def on_rank(name: str, limit: int | None) -> dict[str, Any]:
    torch.manual_seed(0)
    model, args, kwargs = MODELS[name]()
    try:
        plan = autosolve.plan_of(autosolve.parallelize(model, args, kwargs, memory=limit))
    except autosolve.InfeasibleError as error:
        return {"plan": str(error).splitlines()[0]}
    return {
        "predicted": plan.peak_memory,
        "measured": peak_of_a_step(model, args, kwargs),
        "plan": plan._details.amounts_to,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--model", action="append", choices=MODELS, help="may be repeated (default: all)")
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder for the CSV file")
    flags = parser.parse_args()
    table = Table(flags.out / "peak_memory.csv")
    with LocalRanks(flags.ranks) as ranks:
        for name in flags.model or MODELS:
            free = 0
            for share in SHARES:
                row = max(ranks.run(on_rank, name, int(share * free) or None), key=lambda one: one.get("measured", 0))
                free = free or row["predicted"]
                if "measured" in row:
                    row |= {
                        "error": row["predicted"] / row["measured"] - 1,
                        "of_limit": row["measured"] / (share * free),
                    }
                table.add(model=name, share=share, **row)


if __name__ == "__main__":
    main()
