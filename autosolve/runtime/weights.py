"""Turns a model's parameters into DTensors, with values from rank 0, a checkpoint or initialisers."""

import os
import warnings
from collections.abc import Container, Mapping, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from autosolve.errors import InputError
from autosolve.runtime.initialisers import Initialiser, batches_of, initialise
from autosolve.runtime.moves import host_tensor
from autosolve.runtime.shards import as_dtensor, as_host_dtensor, region_of, sizes_of
from autosolve.runtime.slots import Slot, listed, slots_of
from autosolve.runtime.world import World, broadcast, broadcast_seed, together
from autosolve.torch_internals import copy_hooks

Weights = str | os.PathLike[str] | Initialiser | None
Layouts = Mapping[str, Sequence[Placement]]


def distribute(
    model: nn.Module,
    world: World,
    placements: Layouts,
    weights: Weights = None,
    elsewhere: Container[str] = (),
    on_host: bool = False,
) -> None:
    """Shards every parameter in place, and makes every buffer whole and equal on all ranks. Collective.

    Each tensor takes the first of: its entry in the checkpoint `weights`; its real value on rank 0; what the function
    `weights`, or else the model's own initialisers, give it. Of what a checkpoint or a function leaves out, only
    non-persistent buffers are rebuilt. On a failure every rank raises and the model is unchanged. The parameters
    that only other ranks hold, `elsewhere`, are left on the meta device. With `on_host`, shards of parameters lie in
    host memory.
    """
    with together("reading the model"):
        slots = slots_of(model)
        _check_model(model, slots, weights)
        source = "function" if callable(weights) else "none" if weights is None else "checkpoint"
        summary = [f"weights={source}", *map(_describe, slots)]
    first_summary, first_is_real = broadcast((summary, [not slot.tensor.is_meta for slot in slots]))

    with together("loading the weights"):
        _check_same(summary, first_summary)
        real = {slot for slot, is_real in zip(slots, first_is_real) if is_real}
        parts = _Parts(world, slots, placements, elsewhere, on_host)
        loaded = set() if weights is None or callable(weights) else _load(model, slots, real, weights, parts)
        blank = [slot for slot in slots if slot not in real and slot not in loaded]
        if stranded := [slot.name for slot in blank if slot.persistent and not slot.tensor.is_meta]:
            raise InputError(
                f"Real weights come from rank 0, but {listed(stranded)} are meta there and real on rank {world.rank}. "
                "Load the model on rank 0."
            )
        sent = [slot for slot in slots if slot not in loaded]
        parts.reserve(sent)

    for slot in sent:
        if slot in real:
            parts.receive(slot, slot.tensor, source=0)
    if blank:
        _initialise(model, slots, blank, weights if callable(weights) else None, parts)

    with together("sharding the weights"):
        finished = [parts.finished(slot) for slot in slots]
    for slot, tensor in zip(slots, finished):
        slot.put(tensor)


class _Parts:
    """This rank's part of every tensor, while it is being filled."""

    def __init__(
        self, world: World, slots: list[Slot], placements: Layouts, elsewhere: Container[str], on_host: bool
    ) -> None:
        self.world, self.on_host = world, on_host
        slots = [slot for slot in slots if not (slot.is_parameter and slot.name in elsewhere)]
        self.layouts = {slot: _layout(slot, placements, len(world.shape)) for slot in slots}
        self.regions = {
            slot: region_of(slot.tensor.shape, layout, world.shape, world.coordinate)
            for slot, layout in self.layouts.items()
        }
        self.local = {
            slot: host_tensor(sizes_of(region), slot.tensor.dtype, world.device)
            if on_host and slot.is_parameter
            else torch.empty(sizes_of(region), dtype=slot.tensor.dtype, device=world.device)
            for slot, region in self.regions.items()
        }

    def reserve(self, slots: list[Slot]) -> None:
        """Makes room to receive these, now that running out of memory can still be told to the other ranks."""
        largest = max((slot.tensor.nbytes for slot in slots), default=0)
        self._staging = torch.empty(largest, dtype=torch.uint8, device=self.world.device)

    @torch.no_grad()
    def receive(self, slot: Slot, value: Tensor | None, source: int) -> None:
        """Keeps this rank's part of the whole `value` that rank `source` has."""
        if not slot.tensor.numel():
            return
        raw = self._staging[: slot.tensor.nbytes]  # as bytes, since not every backend has every dtype
        whole = raw.view(slot.tensor.dtype).view(slot.tensor.shape)
        if self.world.rank == source:
            assert value is not None
            whole.copy_(value)
        dist.broadcast(raw, src=source)
        if slot in self.local:
            self.local[slot].copy_(whole[self.regions[slot]])

    def finished(self, slot: Slot) -> Tensor:
        if not slot.is_parameter:
            return self.local[slot]
        if slot not in self.local:
            return slot.like_original(torch.empty_like(slot.tensor, device="meta"))
        wrap = as_host_dtensor if self.on_host else as_dtensor
        tensor = wrap(self.local[slot], self.world.mesh, self.layouts[slot], slot.tensor.shape)
        parameter = slot.like_original(tensor)
        vars(parameter).update(vars(slot.tensor))  # the user's own marks, such as "no weight decay"
        if parameter.requires_grad:
            copy_hooks(slot.tensor, parameter)
        return parameter


def _load(
    model: nn.Module, slots: list[Slot], real: set[Slot], path: str | os.PathLike[str], parts: _Parts
) -> set[Slot]:
    """Reads this rank's parts from a checkpoint, and returns which tensors it had."""
    from autosolve.runtime.checkpoints import keys_for, lacking, open_checkpoint  # a slow import, seldom needed

    checkpoint = open_checkpoint(path, model)
    saved = [slot for slot in slots if slot.persistent]
    keys = keys_for(model, saved, checkpoint)
    absent = [slot for slot in saved if slot not in keys]
    if unset := [slot.name for slot in absent if slot not in real]:
        raise InputError(lacking(checkpoint, unset, keys))
    if absent and parts.world.rank == 0:
        warnings.warn(f"Not in {path}, so kept as on rank 0: {listed([slot.name for slot in absent])}.", stacklevel=2)
    for slot, key in keys.items():
        if slot in parts.local and parts.local[slot].numel():
            checkpoint.read(key, parts.regions[slot], parts.local[slot])
    return set(keys)


def _initialise(
    model: nn.Module, slots: list[Slot], blank: list[Slot], function: Initialiser | None, parts: _Parts
) -> None:
    """Each batch of tensors is made whole on one rank and sent, so the values do not depend on the mesh."""
    world = parts.world
    seed = broadcast_seed(int(torch.randint(2**62, (), device="cpu")))
    batches = list(enumerate(batches_of(blank)))
    # Ranks take turns for speed, but a user's function may draw from a generator of its own and so stays on rank 0.
    makers = 1 if function else world.size
    for start in range(0, len(batches), makers):
        turn = batches[start : start + makers]
        values: dict[Slot, Tensor] = {}
        with together("initialising the model"):
            if world.rank < len(turn):
                index, batch = turn[world.rank]
                values = initialise(model, slots, batch, seed + index, function)
        for source, (_, batch) in enumerate(turn):
            for slot in batch:
                parts.receive(slot, values.pop(slot, None), source)


def _layout(slot: Slot, placements: Layouts, axes: int) -> tuple[Placement, ...]:
    if not slot.is_parameter:
        return (Replicate(),) * axes
    if slot.name not in placements:
        raise InputError(f"The plan has no placement for the parameter {slot.name}. Plan again for this model.")
    layout, dimensions = tuple(placements[slot.name]), slot.tensor.ndim
    fits = [isinstance(p, Replicate) or (type(p) is Shard and 0 <= p.dim < dimensions) for p in layout]
    if len(layout) != axes or not all(fits):
        raise InputError(
            f"{slot.name} has shape {tuple(slot.tensor.shape)} and cannot be placed as {layout} on a mesh of {axes} "
            "axes. Give one Replicate or Shard an axis."
        )
    return layout


def _describe(slot: Slot) -> str:
    frozen = " frozen" if slot.is_parameter and not slot.tensor.requires_grad else ""
    return f"{' = '.join(slot.names)} {tuple(slot.tensor.shape)} {slot.tensor.dtype}{frozen}"


def _check_same(summary: list[str], first_summary: list[str]) -> None:
    for ours, first in zip_longest(summary, first_summary, fillvalue="nothing more"):
        if ours != first:
            raise InputError(
                f"The ranks differ: rank {dist.get_rank()} has {ours} where rank 0 has {first}. "
                "Build the same model and pass the same weights= on every rank."
            )


def _check_model(model: nn.Module, slots: list[Slot], weights: Weights) -> None:
    if not (weights is None or callable(weights) or isinstance(weights, str | os.PathLike)):
        raise InputError(
            f"weights= takes a checkpoint's path or a function that initialises a module, not a "
            f"{type(weights).__name__}. Load a state_dict into the model on rank 0 instead."
        )
    for slot in slots:
        if isinstance(slot.tensor, DTensor):
            raise InputError(f"{slot.name} is already a DTensor. Apply one plan, once, to a plain model.")
        if nn.parameter.is_lazy(slot.tensor) or slot.tensor.layout != torch.strided:
            raise InputError(f"{slot.name} is lazy or sparse. Run a lazy model once first; make sparse tensors dense.")
    loose = [
        f"{path}.{attribute}".lstrip(".")
        for path, module in model.named_modules()
        if not module._forward_pre_hooks  # such a hook may compute the tensor, as weight_norm's does
        for attribute, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta
    ]
    if loose:
        raise InputError(
            f"{listed(loose)} would stay on the meta device, being neither parameter nor buffer. "
            "Register each with register_buffer, or create it on a real device."
        )
