"""Views that depend on how a tensor lies in memory. A shard may lie in any way, so these put it in order first."""

import torch
from torch import Tensor


def _in_order(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format)


def strided(flat: Tensor, size: list[int], strides: list[int], offset: int) -> Tensor:
    return _in_order(flat).as_strided(size, strides, offset)


def strided_scatter(flat: Tensor, source: Tensor, size: list[int], strides: list[int], offset: int) -> Tensor:
    return torch.as_strided_scatter(_in_order(flat), source, size, strides, offset)


def reinterpret(values: Tensor, dtype: torch.dtype) -> Tensor:
    return _in_order(values).view(dtype)


def as_complex(pairs: Tensor) -> Tensor:
    return torch.view_as_complex(_in_order(pairs))
