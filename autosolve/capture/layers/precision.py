"""Autocast for operators that are caught before it sees the products inside them."""

import torch
from torch import Tensor


def as_autocast_would(*operands: Tensor) -> list[Tensor]:
    if not torch.is_autocast_enabled("cpu"):
        return list(operands)
    dtype = torch.get_autocast_dtype("cpu")
    return [operand if operand.dtype == torch.float64 else operand.to(dtype) for operand in operands]
