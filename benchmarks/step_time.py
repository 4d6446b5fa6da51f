"""Measures the seconds of a training step on gloo ranks, against torch's DDP, FSDP2 and tensor parallelism.

The model is Hugging Face's Llama. Compiled, the peers have torch.compile on every block, and autosolve has `compile`.
"""

import argparse
import copy
import gc
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import autosolve
from autosolve.cli.local_ranks import LocalRanks
from autosolve.suites.live_memory import peak_of_a_step
from benchmarks.rounds import Batch, compare, median_and_interval, stepper
from benchmarks.tables import Table

Row = dict[str, Any]
NEW_LENGTHS, FIRST_LENGTHS = range(33, 57), (64, 60, 58, 62)


def llama(width: int, layers: int, words: int = 1024, ffn: int | None = None, heads: int = 8) -> nn.Module:
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=ffn or width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=8192,
        use_cache=False,
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config)  # type: ignore[no-untyped-call]


def batch_of(model: Any, samples: int, length: int, documents: int | None = None) -> Batch:
    tokens = torch.randint(model.config.vocab_size, (samples, length))
    positions = {"position_ids": (torch.arange(length) % (length // documents)).repeat(samples, 1)} if documents else {}
    return {"input_ids": tokens, "labels": tokens} | positions


def parallel(model: nn.Module, batch: Batch, **options: Any) -> nn.Module:
    return autosolve.parallelize(copy.deepcopy(model), (), batch, **options)


def peers(model: nn.Module, batch: Batch, compiles: bool) -> dict[str, tuple[nn.Module, Batch]]:
    size, (plain, sharded, split) = dist.get_world_size(), (copy.deepcopy(model) for _ in range(3))
    for twin in (plain, sharded, split) if compiles else ():
        for block in twin.get_submodule("model.layers").children():
            block.compile()
    if size == 1:
        return {"plain": (plain, batch)}
    mesh = init_device_mesh("cpu", (size,))
    local = {name: tensor.chunk(size)[dist.get_rank()] for name, tensor in batch.items()}
    for module in (*sharded.get_submodule("model.layers").children(), sharded):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    by_columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    styles: dict[str, Any] = {f"model.layers.*.{name}": ColwiseParallel() for name in by_columns}
    styles |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    return {
        "ddp": (nn.parallel.DistributedDataParallel(plain, gradient_as_bucket_view=True), local),
        "fsdp2": (sharded, local),
        "tensor_parallel": (parallelize_module(split, mesh, styles), batch),
    }


def facts(model: nn.Module, batch: Batch) -> Row:
    plan, peak = autosolve.plan_of(model), torch.tensor(peak_of_a_step(model, (), batch))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"predicted_over_measured_peak": plan.peak_memory / peak.item(), "plan": plan._details.amounts_to}


def against_peers(samples: int, length: int, shape: dict[str, int], compiles: bool, rounds: int) -> Row:
    torch.compiler.reset()  # the peers' blocks would otherwise be compiled for the sizes of earlier cases too
    batch = batch_of(model := llama(**shape), samples, length)
    ours = parallel(model, batch, compile=compiles)
    others = {label: stepper(*entry) for label, entry in peers(model, batch, compiles).items()}
    return compare(stepper(ours, batch), others, rounds) | facts(ours, batch)


def packed_documents(compiles: bool, rounds: int) -> Row:
    model = llama(128, 2, heads=4)
    packed, single = (batch_of(model, 2, 4096, documents) for documents in (8, 1))
    del single["position_ids"]
    ours, other = (parallel(model, batch, compile=compiles) for batch in (packed, single))
    return compare(stepper(ours, packed), {"one_document": stepper(other, single)}, rounds) | facts(ours, packed)


def context_parallel(compiles: bool, rounds: int) -> Row:
    batch = batch_of(model := llama(64, 2, heads=1), 1, 8192)
    ours = parallel(model, batch, compile=compiles, recipe=autosolve.Recipe(cp=2))
    alone = stepper(model if dist.get_rank() == 0 else None, batch)
    return compare(stepper(ours, batch), {"one_process": alone}, rounds) | facts(ours, batch)


def new_lengths(compiles: bool, rounds: int) -> Row:
    """Compares each length's first step with its second, which follows all of the first ones."""
    model = llama(64, 20, heads=4)
    ours = parallel(model, largest := batch_of(model, 4, max(FIRST_LENGTHS)), compile=compiles)
    step = stepper(ours, largest)
    for length in FIRST_LENGTHS * 2:
        step(batch_of(model, 4, length))
    batches = [batch_of(model, 4, length) for length in NEW_LENGTHS]
    gc.collect()  # what earlier cases left is not this one's to pay for
    first, again = ([step(batch) for batch in batches] for _ in range(2))
    _, low, high = median_and_interval([new / old for new, old in zip(first, again)])
    seconds = {"autosolve": sum(first) / len(first), "lengths_again": sum(again) / len(again)}
    return seconds | {"ratio": sum(first) / sum(again), "at_least": low, "at_most": high} | facts(ours, largest)


CASES: dict[str, Callable[[bool, int], Row]] = {
    "small weights, large batch": partial(against_peers, 32, 128, {"width": 128, "layers": 4, "ffn": 384}),
    "in between": partial(against_peers, 8, 64, {"width": 512, "layers": 4}),
    "large weights, small batch": partial(against_peers, 2, 16, {"width": 768, "layers": 4, "ffn": 3072}),
    "large vocabulary": partial(against_peers, 8, 512, {"width": 256, "layers": 4, "words": 8192}),
    "packed documents": packed_documents,
    "context parallel": context_parallel,
    "new lengths": new_lengths,
    "host": partial(against_peers, 2, 16, {"width": 64, "layers": 20, "heads": 4}),
}
ON_ONE_RANK = ("small weights, large batch", "in between", "large weights, small batch", "host")


def runs(size: int, pattern: str, modes: list[str]) -> Iterator[tuple[str, str]]:
    names = (name for name in CASES if re.search(pattern, name) and (size > 1 or name in ON_ONE_RANK))
    return ((name, mode) for name in names for mode in modes if size > 1 or mode == "eager")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 1])
    parser.add_argument("--cases", default="", help="a regular expression for the cases' names")
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--steps", type=int, default=25, help="rounds between autosolve and its closest peers")
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder for the CSV file")
    flags = parser.parse_args()
    table = Table(flags.out / "step_time.csv")
    for size in flags.ranks:
        with LocalRanks(size) as ranks:
            for name, mode in runs(size, flags.cases, flags.modes):
                table.add(
                    case=name, mode=mode, ranks=size, **ranks.run(CASES[name], mode == "compiled", flags.steps)[0]
                )


if __name__ == "__main__":
    main()
