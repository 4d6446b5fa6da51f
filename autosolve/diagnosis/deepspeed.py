"""Reads what a DeepSpeed configuration says about the batch, the precision, the parallelism and offload."""

import math
import os
import reprlib
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from autosolve.diagnosis.deepspeed_keys import is_set, notes_on_unread_keys
from autosolve.errors import InputError
from autosolve.space.frameworks import Framework
from costmodels.errors import error_context
from costmodels.files import read_text
from costmodels.parsing import lowercase_keys, parse_json
from costmodels.units import format_bytes

MAX_BYTES = 2**20
BATCH, MICRO_BATCH, ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_COMMON_KEYS = (BATCH, MICRO_BATCH, ACCUMULATION, "fp16", "bf16", "zero_optimization")
_KEYS = (
    *_COMMON_KEYS,
    *("bfloat16", "torch_autocast", "amp", "activation_checkpointing"),
    *("tensor_parallel", "expert_parallel", "sequence_parallel_size", "pipeline", "communication_data_type"),
)
_HALF_TYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}
_SINGLE_TYPES = ("fp32", "float32", "float")
_ADAMS = ("adam", "adamw", "fusedadam", "muadam", "muadamw")
_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
_OLD_FLAGS = {"offload_optimizer": ("cpu_offload",), "offload_param": ("cpu_offload_param", "cpu_offload_params")}
_ZERO_KEYS = ("stage", "overlap_comm", *_BUCKETS, *_OLD_FLAGS, *sum(_OLD_FLAGS.values(), ()))
# By where the optimizer lies, and where the parameters do.
_OFFLOADS = {
    ("none", "none"): "none",
    ("cpu", "none"): "optimizer",
    ("cpu", "cpu"): "all",
    ("cpu", "nvme"): "all-nvme-parameters",
    ("nvme", "none"): "optimizer-nvme",
    ("nvme", "cpu"): "all-optimizer-nvme",
    ("nvme", "nvme"): "all-nvme",
}


@dataclass(frozen=True)
class DeepSpeed:
    """This holds what a DeepSpeed configuration says. A field is `None` if the file omits it or has "auto"."""

    path: str
    batch: int | None
    micro_batch: int | None
    accumulation: int | None
    precision: str | None
    zero: int | None
    offload: str
    optimizer: str | None
    recomputes: bool
    degrees: dict[str, int]  # those of a recipe, such as `tp`, that are above 1
    overlaps: bool | None
    pins_memory: bool
    reduces_in_half: bool
    notes: tuple[str, ...]

    def applied_to(self, framework: Framework) -> Framework:
        """Returns the framework with the file's settings for overlap, pinned memory and the sum of gradients."""
        overlaps = framework.overlaps
        if self.overlaps is not None:  # ZeRO-3 prefetches weights in any case
            overlaps = overlaps | {"gradients"} if self.overlaps else overlaps - {"gradients"}
        return replace(framework, overlaps=overlaps, pins_memory=self.pins_memory, reduces_in_half=self.reduces_in_half)

    def batches(self, replicas: int, batch: int | None = None, micro_batch: int | None = None) -> tuple[int, int]:
        """Returns the global batch and the micro-batch. The arguments, if given, override the file's."""
        accumulation_steps = self.accumulation
        if batch:
            return batch, micro_batch or self.micro_batch or math.ceil(batch / replicas / (accumulation_steps or 1))
        if self.batch is None:
            size = micro_batch or self.micro_batch or 1
            return size * (accumulation_steps or 1) * replicas, size
        if micro_batch:
            return self.batch, micro_batch
        known = (self.micro_batch or 1) * (accumulation_steps or 1) * replicas
        has_all = self.micro_batch and accumulation_steps
        if self.batch % known or (has_all and self.batch != known):
            given = ((MICRO_BATCH, self.micro_batch), (ACCUMULATION, accumulation_steps), ("replicas", replicas))
            product = " x ".join(f"{name} {value}" for name, value in given if value)
            raise InputError(
                f"{self.path}: {BATCH} is {self.batch}, which is not {'' if has_all else 'a multiple of '}"
                f"{product} = {known}. Check --cluster, or leave one of them out."
            )
        return self.batch, self.micro_batch or self.batch // known


class _Zero(NamedTuple):
    """This holds what the section `zero_optimization` says."""

    stage: int | None
    offload: str
    overlaps: bool | None
    pins_memory: bool


def read_deepspeed(path: str | os.PathLike[str], stage: int | None = None) -> DeepSpeed:
    """Reads the file. A `stage` takes the place of its ZeRO stage, which decides what DeepSpeed offloads."""
    text = read_text(path, MAX_BYTES)
    with error_context(path):
        top = _section(parse_json(text), _KEYS)
        if top.keys().isdisjoint(_KEYS):
            raise InputError(f"This is no DeepSpeed configuration: it has none of {', '.join(_COMMON_KEYS)}.")
        notes: list[str] = []
        batch, micro_batch, accumulation = (_count(top, key, 1) for key in (BATCH, MICRO_BATCH, ACCUMULATION))
        precision, optimizer = _precision(top, notes), _optimizer(top, notes)
        with error_context("zero_optimization"):
            zero = _zero(top.get("zero_optimization"), stage, 2 if precision else 4, notes)
        return DeepSpeed(
            path=str(path),
            batch=batch,
            micro_batch=micro_batch,
            accumulation=accumulation,
            precision=precision,
            zero=zero.stage,
            offload=zero.offload,
            optimizer=optimizer,
            recomputes=_recomputes(top),
            degrees=_degrees(top, notes),
            overlaps=zero.overlaps,
            pins_memory=zero.pins_memory,
            reduces_in_half=_reduces_in_half(top),
            notes=(*notes, *notes_on_unread_keys(top)),
        )


def _lowercase(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _section(value: Any, read: tuple[str, ...]) -> dict[str, Any]:
    """Returns a table of the configuration with its keys in lower case.

    DeepSpeed has many keys that do not matter here, so only a near miss of one in `read` is refused.
    """
    table = {} if _lowercase(value) in (None, "auto") else lowercase_keys(value)
    for key in table.keys() - set(read):
        if nearest := get_close_matches(key[:80], read, n=1, cutoff=0.9):
            raise InputError(f"Unknown key {reprlib.repr(key)}. Write {nearest[0]}.")
    return table


def _count(table: dict[str, Any], key: str, least: int, most: int = 10**9 - 1) -> int | None:
    if (value := _lowercase(table.get(key))) in (None, "auto"):
        return None
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (least <= number <= most and number.is_integer()):
        raise InputError(f'{key} is {reprlib.repr(value)}; give a whole number from {least} to {most:,}, or "auto".')
    return int(number)


def _flag(table: dict[str, Any], key: str) -> bool | None:
    """Returns a key's truth value: false if it is missing, and `None` for "auto"."""
    value = _lowercase(table.get(key))
    if value not in (True, False, "true", "false", "1", "0", "auto", None):
        raise InputError(f'{key} is {reprlib.repr(value)}; give true, false or "auto".')
    return None if value == "auto" else value in (True, "true", "1")


def _recomputes(top: dict[str, Any]) -> bool:
    """`activation_checkpointing` only configures what the model's code turns on, so it must set a value to count."""
    with error_context("pipeline"):
        if _count(_section(top.get("pipeline"), ()), "activation_checkpoint_interval", 0):
            return True
    section = top.get("activation_checkpointing")
    return any(map(is_set, section.values())) if isinstance(section, dict) else is_set(section)


def _dtype(table: dict[str, Any], key: str, *known: str) -> str | None:
    if (name := _lowercase(table.get(key))) in (None, "auto"):
        return None
    if (name := str(name).removeprefix("torch.")) not in known:
        raise InputError(f"{key} is {reprlib.repr(table[key])}; give one of {', '.join(known)}.")
    return name


def _reduces_in_half(top: dict[str, Any]) -> bool:
    return _dtype(top, "communication_data_type", *_HALF_TYPES, *_SINGLE_TYPES) not in _SINGLE_TYPES


def _degrees(top: dict[str, Any], notes: list[str]) -> dict[str, int]:
    with error_context("tensor_parallel"):
        table = _section(top.get("tensor_parallel"), ("autotp_size",))
        tp = _count(table, "autotp_size", 0) or _count(_section(table.get("tp"), ("tp_size",)), "tp_size", 0)
    with error_context("pipeline"):
        pp = _count(_section(top.get("pipeline"), ("stages",)), "stages", 1)
    with error_context("expert_parallel"):
        table = _section(top.get("expert_parallel"), ("enabled", "autoep_size"))
        ep = None if _flag(table, "enabled") is False else _count(table, "autoep_size", 1)
    if (cp := _count(top, "sequence_parallel_size", 1) or 1) > 1:
        notes.append(f"sequence_parallel_size is priced as --cp {cp}, with gathered keys in the place of all-to-alls.")
    degrees = {"tp": tp, "pp": pp, "cp": cp, "ep": ep}
    return {name: degree for name, degree in degrees.items() if degree and degree > 1}


def _precision(top: dict[str, Any], notes: list[str]) -> str | None:
    with error_context("torch_autocast"):
        autocast = _section(top.get("torch_autocast"), ("enabled", "dtype"))
        casts = _flag(autocast, "enabled")
        dtype = None if casts is False else _dtype(autocast, "dtype", *_HALF_TYPES)
    cast_to = _HALF_TYPES[dtype or "float16"]  # torch's default
    if casts and dtype:
        return cast_to
    states: list[tuple[str, bool | None]] = []
    for key, name in (("amp", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
        with error_context(key):
            is_auto = _lowercase(top.get(key)) == "auto"
            states.append((name, None if is_auto else _flag(_section(top.get(key), ("enabled",)), "enabled")))
    if casts is not False:
        states.append((cast_to, None))
    enabled = {name for name, state in states if state}
    if len(enabled) > 1:
        raise InputError("fp16.enabled and bf16.enabled are both true. Keep one.")
    left_to_auto = [name for name, state in states if state is None]
    if left_to_auto and not enabled:
        notes.append(f"The file leaves the precision open. It is {left_to_auto[-1]} unless --precision says otherwise.")
        return left_to_auto[-1]
    return next(iter(enabled), None)


def _optimizer(top: dict[str, Any], notes: list[str]) -> str | None:
    with error_context("optimizer"):
        table = _section(top.get("optimizer"), ("type", "params"))
        kind, momentum = _lowercase(table.get("type")), _lowercase(_section(table.get("params"), ()).get("momentum"))
    if kind == "sgd":
        return "sgd" if momentum in (None, 0, "0", "0.0") else "momentum"
    if kind not in (None, "auto", *_ADAMS):
        notes.append(f"The optimizer {reprlib.repr(table['type'])} is priced as AdamW.")
    return None


def _zero(value: Any, stage: int | None, itemsize: int, notes: list[str]) -> _Zero:
    if not isinstance(value, dict) and value is not None:
        value = {"stage": value}
    table = _section(value, _ZERO_KEYS)
    given = _lowercase(table.setdefault("stage", 0))
    if isinstance(given, bool) or given in ("true", "false"):
        table["stage"] = int(given in (True, "true"))
    stage = _count(table, "stage", 0, 3) if stage is None else stage
    optimizer, parameters = (_offload_device(table, key, notes) for key in _OLD_FLAGS)
    optimizer, parameters = _devices_in_use(stage, optimizer, parameters, notes)
    in_use = [key for key, device in zip(_OLD_FLAGS, (optimizer, parameters)) if device != "none"]
    pins_memory = _pins_memory(table, in_use, notes)
    if optimizer == "none" and parameters != "none":
        notes.append("With offloaded parameters, the optimizer is priced as in host memory, though the file keeps it.")
        optimizer = "cpu"
    if sizes := [size for key in _BUCKETS if (size := _count(table, key, 0, 10**15)) is not None]:
        notes.append(
            f"DeepSpeed's buckets are not priced, in time or in the device's memory; the largest has {max(sizes):,} "
            f"elements, or {format_bytes(max(sizes) * itemsize)}."
        )
    overlaps = None if table.get("overlap_comm") is None else _flag(table, "overlap_comm")
    return _Zero(stage, _OFFLOADS[optimizer, parameters], overlaps, pins_memory)


def _devices_in_use(stage: int | None, optimizer: str, parameters: str, notes: list[str]) -> tuple[str, str]:
    """Returns where DeepSpeed puts the optimizer and the parameters when it is asked for these devices."""
    if stage in (3, None):
        return optimizer, parameters
    if parameters != "none":
        notes.append(f"offload_param is ignored, as by DeepSpeed: it needs stage 3, and stage is {stage}.")
    if optimizer != "none" and stage == 0:
        notes.append("offload_optimizer is ignored, as by DeepSpeed: it needs a stage from 1 to 3, and stage is 0.")
        optimizer = "none"
    if optimizer == "nvme":
        notes.append(f"The optimizer is in host memory, as in DeepSpeed: NVMe needs stage 3, and stage is {stage}.")
        optimizer = "cpu"
    return optimizer, "none"


def _pins_memory(zero: dict[str, Any], in_use: list[str], notes: list[str]) -> bool:
    pins = []
    for key in in_use:
        with error_context(key):
            table = _section(zero.get(key), ("pin_memory",))
            pin = table.get("pin_memory", zero.get("cpu_offload_use_pin_memory"))
            pins.append(None if pin is None else _flag({"pin_memory": pin}, "pin_memory"))
    if None in pins:
        notes.append("pin_memory is taken as false, the default before DeepSpeed 0.20.")
    return all(pins)


def _offload_device(zero: dict[str, Any], key: str, notes: list[str]) -> str:
    with error_context(key):
        table = _section(zero.get(key), ("device", "nvme_path"))
        device = _lowercase(table.get("device"))
        if device not in ("none", "cpu", "nvme", "auto", None):
            raise InputError(f'device is {reprlib.repr(device)}; give "none", "cpu" or "nvme".')
        if not isinstance(table.get("nvme_path"), str | None):
            raise InputError(f"nvme_path is {reprlib.repr(table['nvme_path'])}; give a folder in quotes.")
    for old in (old for old in _OLD_FLAGS[key] if _flag(zero, old)):
        if device in ("none", "nvme"):
            raise InputError(f'{old} is true, but {key}.device is "{device}". Keep one.')
        device = "cpu"
    if device == "auto":
        notes.append(f'{key}.device is "auto", and is taken as "none" unless --offload says otherwise.')
    return str(device) if device in ("cpu", "nvme") else "none"
