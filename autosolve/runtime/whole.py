"""Operations on a sharded model as a whole."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autosolve.capture.modules import RUNNER
from autosolve.errors import InputError
from autosolve.runtime.shards import region_of, whole_of
from autosolve.runtime.slots import slots_of


@contextmanager
def whole_parameters(
    model: nn.Module, owners: Mapping[str, int] | None = None, device: torch.device | None = None
) -> Iterator[None]:
    """Swaps every DTensor parameter for a whole plain one, and the same objects back afterwards. Collective.

    Changes made in place reach the shards, so they must be the same on every rank. A conversion such as
    `model.half()` does not. In a pipeline, `owners` names the rank that sends each parameter to the others.
    """
    swapped = []
    try:
        for slot in slots_of(model):
            if isinstance(slot.tensor, DTensor) or (owners and slot.name in owners):
                is_held = isinstance(slot.tensor, DTensor)
                whole = (
                    whole_of(slot.tensor) if is_held else torch.empty_like(slot.tensor, device=device)
                ).contiguous()
                if owners:
                    dist.broadcast(whole.view(-1).view(torch.uint8), owners[slot.name])
                stand_in = slot.like_original(whole)
                swapped.append((slot, slot.tensor, stand_in, whole))
                slot.put(stand_in)
        yield
    finally:
        for slot, sharded, _, _ in swapped:
            slot.put(sharded)
        for _, sharded, stand_in, whole in swapped:
            sharded.requires_grad_(stand_in.requires_grad)
            converted = (stand_in.shape, stand_in.dtype) != (whole.shape, whole.dtype)
            if isinstance(sharded, DTensor):
                _write_back(whole if converted else stand_in, sharded)


@torch.no_grad()
def _write_back(whole: Tensor, sharded: DTensor) -> None:
    mesh, local = sharded.device_mesh, sharded.to_local()
    part = whole[region_of(whole.shape, sharded.placements, mesh.shape, mesh.get_coordinate() or ())].to(local.device)
    if not torch.equal(part, local):  # a needless write would spoil a backward pass that is still to come
        local.copy_(part)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients so that their 2-norm is at most `max_norm`, and returns the norm before. Collective."""
    if not max_norm >= 0:
        raise InputError(f"max_norm must be 0 or more, not {max_norm}.")
    parameters = list(model.parameters())
    # A parameter that is tied across pipeline stages counts in the first of them.
    repeated = {id(model.get_parameter(name)) for name in getattr(vars(model).get(RUNNER), "repeated", ())}
    device = parameters[0].device if parameters else torch.device("cpu")
    dtype = torch.float64 if any(parameter.dtype == torch.float64 for parameter in parameters) else torch.float32
    sharded = next((parameter.device_mesh for parameter in parameters if isinstance(parameter, DTensor)), None)
    gradients, norms = [], [torch.zeros((), dtype=dtype, device=device)]
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None:
            continue
        if isinstance(gradient, DTensor):
            if any(placement.is_partial() for placement in gradient.placements):
                assert isinstance(parameter, DTensor)
                parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
            places = zip(gradient.placements, gradient.device_mesh.get_coordinate() or ())
            first_copy = all(index == 0 for placement, index in places if placement.is_replicate())
            gradient = gradient.to_local()
        else:
            first_copy = sharded is None or dist.get_rank() == 0
        gradients.append(gradient)
        if first_copy and id(parameter) not in repeated:
            norms.append(torch.linalg.vector_norm(gradient, dtype=None if gradient.is_complex() else dtype))
    squares = torch.stack(norms).square().sum()
    if sharded is not None:
        squares = squares.to(sharded.device_type)  # offloaded gradients are on the host, where NCCL cannot reduce
        dist.all_reduce(squares)
    norm = squares.sqrt().to(device)
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)  # as torch.nn.utils.clip_grad_norm_
    for gradient in gradients:
        gradient.mul_(scale)
    return norm
