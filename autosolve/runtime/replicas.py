"""Keeps the replicas of a parameter equal where each computes its gradient for itself.

Some GPU kernels add in an order that changes from run to run, as attention's backward does. Without a reduction between
them, replicas then round differently, and training makes the difference grow.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from autosolve.runtime.checksums import Checksums
from autosolve.runtime.tensors import ShardedWeight
from autosolve.torch_internals import local_of

# The host waits for the device in a check, and what differs is then sent once, which a plan's time does not count.
CALLS_BETWEEN_CHECKS = 200


def equalize_replicas(parameters: Iterable[Tensor], device: torch.device) -> None:
    """Gives each trained parameter's replicas the values of the first, if any differ. Call it on every rank."""
    weights = [weight for weight in parameters if isinstance(weight, ShardedWeight) and weight.requires_grad]
    if not weights or (mesh := weights[0].device_mesh).get_coordinate() is None:
        return
    for axis in (axis for axis in range(mesh.ndim) if mesh.size(axis) > 1):
        # Through `data`, since a backward that is still to come may have saved a shard.
        shards = [local_of(weight).data for weight in weights if weight.placements[axis].is_replicate()]
        group = mesh.get_group(axis)
        for shard in _differing([shard for shard in shards if shard.numel()], group, device):
            staged = shard.to(device).contiguous()  # an offloaded shard travels through the device
            dist.broadcast(staged.view(-1).view(torch.uint8), dist.get_global_rank(group, 0), group)
            shard.copy_(staged)


def _differing(shards: list[Tensor], group: dist.ProcessGroup, device: torch.device) -> list[Tensor]:
    if not shards:
        return []
    sums = list(Checksums({str(index): shard for index, shard in enumerate(shards)}).read().values())
    extremes = torch.tensor([sums, [-value for value in sums]], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    return [shard for shard, spread in zip(shards, extremes.sum(0).tolist()) if spread]
