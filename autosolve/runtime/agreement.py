"""Checks, when a program is made, that all ranks are about to do the same. These are collective."""

import hashlib
from collections.abc import Mapping

from torch import Tensor
from torch.distributed.tensor import DTensor

from autosolve.capture.digest import content_of
from autosolve.errors import InputError
from autosolve.runtime.world import gather, together
from autosolve.space.dataflow import Operation


def check_same_inputs(inputs: Mapping[str, Tensor]) -> None:
    if difference := _difference(inputs):
        raise InputError(
            f"The input {difference}. A plain tensor is the whole batch, the same on every rank. If each rank loads "
            "its own samples, join them first with autosolve.shard_batch(model, batch)."
        )


def check_same_computation(operations: list[Operation], unregistered: Mapping[str, Tensor]) -> None:
    """`unregistered` holds the tensors that the model uses and that `apply` did not take from rank 0."""
    steps = [(op.key, op.call and (op.call.inputs, op.call.arguments)) for op in operations]
    if len(set(gather(hashlib.sha256(repr(steps).encode()).digest()))) > 1:
        raise InputError(
            "The ranks run different computations: a plain argument, a module attribute, train() or eval(), or "
            "the gradient mode differs between them. Call the model alike on every rank."
        )
    if difference := _difference(unregistered):
        raise InputError(
            f"The model's tensor {difference}. Register it as a buffer before parallelize, so that all take rank 0's, "
            "or make it alike on every rank."
        )


def _difference(tensors: Mapping[str, Tensor]) -> str | None:
    with together("reading its tensors"):
        own = {name: _summary(name, tensor) for name, tensor in tensors.items()}
    summaries = gather(own)
    for rank, other in enumerate(summaries):
        for name in summaries[0] | other:
            ours, theirs = (summary.get(name, ("missing", b"")) for summary in (summaries[0], other))
            if ours != theirs:
                how = "other values" if ours[0] == theirs[0] else f"{theirs[0]}, not {ours[0]}"
                return f'"{name}" differs between ranks 0 and {rank} ({how})'
    return None


def _summary(name: str, tensor: Tensor) -> tuple[str, bytes]:
    if tensor.is_meta:
        raise InputError(f'"{name}" is on the meta device. Examples for planning may be, but a call needs real data.')
    shape = f"{list(tensor.shape)} {tensor.dtype}"
    if isinstance(tensor, DTensor):
        return f"{shape} {tensor.placements}", b""
    return shape, content_of(tensor)
