"""Normalisations over the last `dimensions` dimensions, with the same results' dtypes on every device."""

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_norm(
    values: Tensor, weight: Tensor | None, bias: Tensor | None, dimensions: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    result, mean, rstd = torch.native_layer_norm(values, values.shape[-dimensions:], weight, bias, eps)
    precise = torch.promote_types(values.dtype, torch.float32)
    return result, mean.to(precise), rstd.to(precise)


def layer_norm_backward(
    gradient: Tensor,
    values: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dimensions: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    if values.is_cpu:
        # The CPU kernel keeps its statistics in the dtype of the weight.
        dtype = (values if weight is None else weight).dtype
        mean, rstd = mean.to(dtype), rstd.to(dtype)
    results = torch.ops.aten.native_layer_norm_backward(
        gradient.contiguous(),
        values,
        values.shape[-dimensions:],
        mean.contiguous(),
        rstd.contiguous(),
        weight,
        bias,
        wanted,
    )
    return tuple(
        result.to(operand.dtype) if want and operand is not None else None
        for result, operand, want in zip(results, (values, weight, bias), wanted)
    )


def rms_norm(values: Tensor, weight: Tensor | None, dimensions: int, eps: float | None) -> Tensor:
    if values.is_meta:
        return values.new_empty(values.shape)
    return F.rms_norm(values, values.shape[-dimensions:], weight, eps)


def rms_norm_backward(
    gradient: Tensor, values: Tensor, weight: Tensor | None, dimensions: int, eps: float | None
) -> tuple[Tensor, ...]:
    """Runs forward again: one pass over the values, and nothing is saved but them."""
    operands = [operand.detach() for operand in (values, weight) if operand is not None]
    if values.is_meta:
        return tuple(operand.new_empty(operand.shape) for operand in operands)
    with torch.enable_grad():
        values, *rest = (operand.requires_grad_() for operand in operands)
        result = rms_norm(values, rest[0] if rest else None, dimensions, eps)
    return torch.autograd.grad(result, operands, gradient)
