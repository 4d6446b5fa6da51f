"""Sorts the keys of a DeepSpeed configuration that are not priced: some are refused, and the others are named.

The keys are those of DeepSpeed 0.20, and `mics_shard_size` of earlier versions.
"""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from autosolve.errors import InputError

MAX_NAMED = 12
MAX_DEPTH = 4

# These lay the run out in another way, so that a prediction without them would be about another run.
# Each has the value at which it does nothing, beside false and 0.
_REFUSED = {
    "zero_optimization.zero_hpz_partition_size": ("a second copy of the weights in each group", 1),
    "zero_optimization.mics_shard_size": ("sharding within groups", -1),
    "zero_optimization.zero_quantized_weights": ("quantised weights", 0),
    "zero_optimization.zero_quantized_nontrainable_weights": ("quantised weights", 0),
    "zero_optimization.zero_quantized_gradients": ("quantised gradients", 0),
}
_READ = r"""
    train_batch_size | train_micro_batch_size_per_gpu | gradient_accumulation_steps | sequence_parallel_size
    | (fp16|bf16|bfloat16|amp|torch_autocast)(\.enabled)? | torch_autocast\.dtype | communication_data_type
    | optimizer(\.(type|params\.momentum))? | activation_checkpointing
    | tensor_parallel\.(autotp_size|tp\.(enabled|tp_size)) | expert_parallel\.(enabled|autoep_size)
    | pipeline\.(stages|activation_checkpoint_interval)
    | zero_optimization(\.(
        stage | overlap_comm | (reduce|allgather|stage3_prefetch)_bucket_size | cpu_offload(_params?|_use_pin_memory)?
        | offload_(optimizer|param)\.(device|nvme_path|pin_memory)
    ))?
"""
# These change the numbers, the logs or the checkpoints, and neither a step's time nor its memory.
_WITHOUT_COST = r"""
    steps_per_print | dump_state | log_level | gradient_clipping | prescale_gradients | gradient_predivide_factor
    | zero_allow_untested_optimizer | dataloader_drop_last
    | optimizer\.params\.(lr|betas|eps|weight_decay|adam_w_mode|bias_correction)
    | (scheduler|checkpoint|tensorboard|wandb|comet|csv_monitor)\..*
    | fp16\.(auto_cast|\w*loss_scale\w*|initial_scale_power|\w*hysteresis)
    | zero_optimization\.(stage3_gather_\w+_on_model_save|elastic_checkpoint|ignore_unused_parameters)
"""
_KNOWN = re.compile(f"{_READ} | {_WITHOUT_COST}", re.VERBOSE)
# These are true unless the file says otherwise, so that false is what changes the run.
_ON_BY_DEFAULT = (
    *("contiguous_gradients", "reduce_scatter", "allgather_partitions", "use_multi_rank_bucket_allreduce"),
    *("compute_grad_norm", "memory_efficient_linear", "zero_force_ds_cpu_optimizer", "managed_gradient_accumulation"),
    *("overlap_events", "check_grad_overflow", "pipe_partitioned", "grad_partitioned", "use_grouped_mm"),
    *("double_buffer", "offload_activation_pin_memory", "keep_int_input_tensors"),
)
_ON_IF_PRESENT = ("zero_optimization.zenflow", "zero_optimization.reflow")  # whatever the section holds


def _text(value: Any) -> str:
    return str(value).strip().lower()


def is_set(value: Any) -> bool:
    """Returns whether a value asks for anything."""
    return _text(value) not in ("none", "false", "0", "0.0", "auto", "", "{}", "[]")


def _may_change_the_run(key: str, value: Any) -> bool:
    """A 0 counts, since it is the default of few sizes and thresholds."""
    return _text(value) not in ("none", "true" if key.rpartition(".")[2] in _ON_BY_DEFAULT else "false")


def notes_on_unread_keys(configuration: dict[str, Any]) -> list[str]:
    """Names the keys that may change time or memory and are not priced. Raises for one that changes the layout."""
    unread = []
    for key, value in _settings(configuration, ""):
        if key in _REFUSED and _text(value) != "auto":
            what, neutral = _REFUSED[key]
            if is_set(value) and _text(value) not in (str(neutral), str(float(neutral))):
                raise InputError(
                    f"{key} is {reprlib.repr(value)}, and a run with {what} cannot be priced. Remove the key to get "
                    "the prediction for plain ZeRO-3."
                )
        elif not _KNOWN.fullmatch(key) and _may_change_the_run(key, value):
            unread.append(key.removeprefix("zero_optimization.")[:80])
    if not unread:
        return []
    more = f" and {len(unread) - MAX_NAMED:,} more" if len(unread) > MAX_NAMED else ""
    return [f"These keys may change time or memory, and are not priced: {', '.join(unread[:MAX_NAMED])}{more}."]


def _settings(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields each value with its dotted key, but none of a section that is turned off."""
    for name, value in table.items():
        key = prefix + _text(name)
        if not isinstance(value, dict) or key.count(".") >= MAX_DEPTH or key in _ON_IF_PRESENT:
            yield key, value
        elif not _is_turned_off(value):
            yield from _settings(value, f"{key}.")


def _is_turned_off(section: dict[str, Any]) -> bool:
    switches = (value for name, value in section.items() if _text(name) in ("enabled", "device"))
    return any(not is_set(value) and _text(value) != "auto" for value in switches)
