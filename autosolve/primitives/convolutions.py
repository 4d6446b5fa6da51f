"""The backward of convolutions and pooling. A convolution's two products are apart, to be split in their own ways."""

from typing import Any

import torch
from torch import Tensor


def _stand_in(model: Tensor, shape: list[int]) -> Tensor:
    """The kernel takes only a shape and a memory format from the operand whose gradient it computes."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape))
    if last is None or model.is_contiguous() or not model.is_contiguous(memory_format=last):
        last = torch.contiguous_format
    return torch.empty(shape, dtype=model.dtype, device=model.device, memory_format=last)


def convolution_input_gradient(
    gradient: Tensor, weight: Tensor, shape: list[int], window: list[list[int]], transposed: bool, groups: int
) -> Tensor:
    """`window` holds the stride, the padding, the dilation and the output padding."""
    return _backward(0, gradient, _stand_in(gradient, shape), weight, window, transposed, groups)


def convolution_weight_gradient(
    gradient: Tensor, input: Tensor, shape: list[int], window: list[list[int]], transposed: bool, groups: int
) -> Tensor:
    return _backward(1, gradient, input, _stand_in(input, shape), window, transposed, groups)


def _backward(
    which: int, gradient: Tensor, input: Tensor, weight: Tensor, window: Any, transposed: bool, groups: int
) -> Tensor:
    if gradient.is_meta:
        return (input, weight)[which]
    wanted = [index == which for index in range(3)]
    return torch.ops.aten.convolution_backward(
        gradient, input, weight, None, *window[:3], transposed, window[3], groups, wanted
    )[which]


def adaptive_max_pool3d_backward(gradient: Tensor, values: Tensor, indices: Tensor) -> Tensor:
    """torch's CPU kernel reads the indices as if they were contiguous."""
    return torch.ops.aten.adaptive_max_pool3d_backward(gradient, values, indices.contiguous())


def fractional_max_pool2d_backward(
    gradient: Tensor, values: Tensor, kernel: list[int], size: list[int], indices: Tensor
) -> Tensor:
    """Its kernel has the same fault."""
    return torch.ops.aten.fractional_max_pool2d_backward(gradient, values, kernel, size, indices.contiguous())
