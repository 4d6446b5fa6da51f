"""Reads a row of published training steps: dense decoders by their sizes or their names, or mixtures of experts."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from autosolve.models.config import PRESETS, DecoderConfig
from autosolve.options import Options, resolve_options
from autosolve.space.frameworks import FRAMEWORKS, MEGATRON, Framework
from autosolve.space.recipes import Recipe, as_run_by, with_degrees
from benchmarks.measurements import cell
from benchmarks.sources import REAL_ROUTING_LOAD, SOURCES, Source
from costmodels import Cluster, catalogue
from costmodels.errors import InputError
from costmodels.hardware import parse_count, parse_positive, unknown_name

DEGREES = ("dp", "tp", "pp", "cp")
MAX_LAYERS = 1024
MAX_ACTIONS = 2**20  # micro-batches times chunks
MOST_VIRTUAL_STAGES = 8  # where a row does not give them

# The models that a row may give by name alone.
_NAMED = {
    **PRESETS,
    **{name.replace("llama3", "llama3.1"): config for name, config in PRESETS.items() if name.startswith("llama3")},
    "llama2-7b": DecoderConfig(layers=32, hidden=4096, heads=32, kv_heads=32, ffn=11008, vocab=32000),
}
# What the columns leave out, by the start of a model's name.
_UNSTATED: dict[str, dict[str, Any]] = {
    "qwen3": {"head_dim": 128, "qk_norm": True},
    "gpt-oss": {"head_dim": 64, "window": 128, "bias": True},
}
_LATENT = {"head_dim": 128, "kv_rank": 512, "q_rank": 1536}  # DeepSeek-V3's
# Meta's H100 has slower memory and 500 W in the place of 700. Power goes with about the cube of the clock.
_VARIANTS = {"h100-96gb-500w": ("H100", {"memory": "96GiB", "memory_bandwidth": "2400GB/s"}, (500 / 700) ** (1 / 3))}


class Job(NamedTuple):
    """The model, the hardware and the software of a published run."""

    model: DecoderConfig
    length: int
    gpu: str
    per_machine: int
    network: float | None  # bytes a second for each machine, if known
    dtype: str
    framework: Framework
    recompute: str
    is_compiled: bool

    @property
    def device(self) -> str:
        """The entry of the catalogue that the GPU is, or is a variant of."""
        return _VARIANTS[self.gpu][0] if self.gpu in _VARIANTS else self.gpu

    def cluster(self, devices: int) -> Cluster:
        _, changes, clock = _VARIANTS.get(self.gpu, ("", {}, 1.0))
        machine = catalogue.machine_spec(self.device, self.per_machine) | changes
        machine["flops"] = {dtype: clock * rate for dtype, rate in machine["flops"].items()}
        machine |= {"network_bandwidth": self.network} if self.network else {}
        return Cluster.from_dict({"nodes": [machine | {"count": math.ceil(devices / self.per_machine)}]})

    def options(self, devices: int) -> Options:
        given = {"cluster": self.cluster(devices), "memory": 2**60, "precision": self.dtype}
        return resolve_options(given | {"compile": self.is_compiled}).under(self.framework)


class Run(NamedTuple):
    """A job with its parallel configuration, which is all that a prediction is made from."""

    job: Job
    recipe: Recipe
    passes: int
    devices: int


@dataclass(frozen=True)
class Step:
    """One row of the table: a run, and what was measured of it."""

    source: str
    publisher: str
    is_listed: bool  # whether its framework is known
    group: str
    run: Run
    measured: float | None  # seconds
    peak: float | None  # bytes

    @property
    def kind(self) -> str:
        return "experts" if self.run.job.model.experts else "dense"


class _Row:
    """A row's cells. An empty one is unknown, and takes a default."""

    def __init__(self, cells: dict[str, str]) -> None:
        self.cells = cells

    def text(self, column: str) -> str:
        return self.cells.get(column, "").strip().lower()

    def count(self, column: str, default: int | None = None) -> int:
        if default is not None and self.text(column).removesuffix(".0") in ("", "0" * (default == 0)):
            return default
        return int(cell(self.cells, column, parse_count))

    def figure(self, column: str, unit: float) -> float | None:
        return cell(self.cells, column, parse_positive) * unit if self.text(column) else None

    def word(self, column: str, *known: str) -> str:
        """Returns the column's word, which must be one of `known`. The first of them is the default."""
        if (text := self.text(column).removesuffix(".0") or known[0]) not in known:
            raise unknown_name(column, text, known)
        return text

    def flag(self, column: str, default: bool = False) -> bool:
        return self.word(column, str(int(default)), "0", "1", "false", "true") in ("1", "true")


def read_step(cells: dict[str, str], unlisted: Framework = MEGATRON) -> Step:
    """Returns the row as a step. It ran under its `framework`, or else its source's, or else `unlisted`."""
    name, group = (cells.get(column, "").strip() for column in ("source", "group"))
    source = SOURCES.get(name.lower(), Source(name, unlisted))
    if _Row(cells).text("framework"):
        source = Source(source.publisher, FRAMEWORKS[_Row(cells).word("framework", *FRAMEWORKS)])
    row = _Row(cells | {column: text for column, text in source.defaults.items() if not _Row(cells).text(column)})
    model, length = _model(row), row.count("seq")
    recipe, passes, devices = _layout(row, model)
    framework, recipe = as_run_by(source.framework, recipe)
    recompute = row.word("recompute", "none", "selective", "full")
    job = Job(
        model,
        length,
        row.text("gpu") if row.text("gpu") in _VARIANTS else cell(cells, "gpu", catalogue.canonical_name),
        row.count("gpus_per_node", 8),
        row.figure("network_gbit_per_node", 1e9 / 8),
        row.word("dtype", *(("bf16", "fp16") if "model" in cells else ("fp16", "bf16"))),
        _with_settings(framework, row),
        source.selective if recompute == "selective" else recompute,
        row.flag("compile"),
    )
    run = Run(job, with_degrees(recipe, devices), passes, devices)
    measured = row.figure("step_time_s", 1), row.figure("peak_allocated_gib", 2**30)
    return Step(name, source.publisher, name.lower() in SOURCES or bool(row.text("framework")), group, run, *measured)


def _model(row: _Row) -> DecoderConfig:
    name = row.text("model")
    if name and not row.text("layers"):
        base, layers = re.findall(r"^(.*?)(?:-(\d{1,4})layer)?$", name)[0]
        if base not in _NAMED:
            raise unknown_name("model", base, _NAMED)
        return replace(_NAMED[base], layers=int(layers or _NAMED[base].layers))
    layers, hidden, heads, experts = *map(row.count, ("layers", "hidden", "heads")), row.count("experts", 0)
    sizes: dict[str, Any] = {"layers": layers, "hidden": hidden, "heads": heads, "vocab": row.count("vocab")}
    sizes |= {"kv_heads": row.count("kv_heads", heads), "flash": row.word("attention", "flash", "plain") == "flash"}
    if not experts:
        gated, tied = row.flag("gated_mlp"), row.flag("tied_embeddings")
        shape: dict[str, Any] = {"gated": gated, "rms_norm": gated, "rotary": gated, "bias": not gated, "tied": tied}
        return DecoderConfig(ffn=row.count("ffn", 4 * hidden), positions=row.count("seq"), **sizes, **shape)
    known = next((fields for start, fields in _UNSTATED.items() if name.startswith(start)), {})
    return DecoderConfig(
        ffn=row.count("dense_ffn", 0) or 4 * hidden,
        experts=experts,
        top_k=row.count("top_k"),
        expert_ffn=row.count("expert_ffn"),
        shared_experts=row.count("shared_experts", 0),
        dense_layers=row.count("dense_layers", 0),
        **(sizes | (_LATENT | {"kv_heads": heads} if row.flag("mla") else known)),
    )


def _what_is_left(row: _Row, product: str, known: int) -> int:
    """Returns the factor that the column `product` has beside `known`, or 1 if either is not given."""
    return max(1, row.count(product, 0) // known) if known else 1


def _degrees(row: _Row) -> list[int]:
    """Returns `dp`, `tp`, `pp` and `cp`. The first that is empty takes the remaining GPUs, and any other is 1."""
    degrees = [row.count(column, 1) for column in DEGREES]
    if empty := [index for index, column in enumerate(DEGREES) if not row.text(column)]:
        degrees[empty[0]] = _what_is_left(row, "gpus", math.prod(degrees))
    return degrees


def _layout(row: _Row, model: DecoderConfig) -> tuple[Recipe, int, int]:
    """Returns the recipe, the number of micro-batches and the number of devices."""
    dp, tp, pp, cp = _degrees(row)
    devices = dp * tp * pp * cp
    if row.count("gpus", devices) != devices:
        raise InputError(
            f"dp={dp} x tp={tp} x pp={pp} x cp={cp} makes {devices} GPUs, but gpus is {row.count('gpus')}."
        )
    size = row.count("micro_batch", _what_is_left(row, "global_batch", dp * row.count("grad_accum", 0)))
    batch = row.count("global_batch", size * dp * row.count("grad_accum") if row.text("grad_accum") else None)
    passes = row.count("grad_accum", math.ceil(batch / (size * dp)))
    if row.text("grad_accum") and batch != size * passes * dp:
        raise InputError(f"global_batch is not micro_batch x grad_accum x dp, which is {size * passes * dp}.")
    # A published run is a tuned one, so it interleaves unless its table says otherwise.
    virtual_stages = row.count("virtual_stages", 1 if "grad_accum" in row.cells else MOST_VIRTUAL_STAGES)
    virtual_stages = min(virtual_stages, max(1, model.layers // pp)) if pp > 1 else 1
    if model.layers > MAX_LAYERS or passes * pp * virtual_stages > MAX_ACTIONS:
        raise InputError(f"The limits are {MAX_LAYERS:,} layers, and {MAX_ACTIONS:,} micro-batches times stages.")
    if pp > model.layers:
        raise InputError(f"pp={pp} is more than the {model.layers} layers.")
    is_recent = "model" in row.cells  # such tables have no column for what every recent run does
    recipe = Recipe(
        dp=dp,
        tp=tp,
        pp=pp,
        cp=cp,
        ep=row.count("ep", 1),
        zero=int(row.word("zero_stage", *("1023" if is_recent else "0123"))),
        sequence_parallel=row.flag("sequence_parallel", is_recent),
        micro_batch=size,
        interleave=virtual_stages,
    )
    return recipe, passes, devices


def _with_settings(framework: Framework, row: _Row) -> Framework:
    if framework.is_own:
        return framework
    return replace(
        framework,
        float8=row.flag("fp8") and row.flag("fp8_gains", True),
        overlaps_in_pieces=framework.overlaps_in_pieces | ({"activations"} if row.flag("async_tp") else set()),
        sends_tokens_once=row.word("dispatcher", "alltoall", "allgather", "deepep", "hybridep").endswith("ep"),
        expert_load=REAL_ROUTING_LOAD if row.word("routing", "forced-balanced", "real") == "real" else 1.0,
    )
