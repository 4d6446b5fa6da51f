"""Runs a public torch function forward now and backward later, so that torch picks the kernel on each device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class _Entry(torch.autograd.Function):
    """Starts an autograd graph without leaves, which would keep the operands alive."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], root: Tensor, operands: Sequence[Tensor]) -> Any:
        ctx.gradients = gradients
        return tuple(operand.detach() for operand in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.gradients.extend(gradients)
        return None, None, None


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Tape:
    """What a kernel saved for backward, less its operands and results.

    The program owns those, and may free them and make them again. It hands them back to `backward`.
    """

    def __init__(self) -> None:
        self._saved: list[Tensor | None] = []
        self._owned_by_program: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._gradients: list[Tensor | None] = []

    def forward(
        self, function: Callable[..., Sequence[Tensor]], differentiated: Sequence[Tensor], others: Sequence[Tensor]
    ) -> list[Tensor]:
        saved = self._saved

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        self._root = torch.empty(0, requires_grad=True)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, saved.__getitem__):  # type: ignore[arg-type]
            results = function(*_Entry.apply(self._gradients, self._root, differentiated), *others)
        self._edges = [torch.autograd.graph.get_gradient_edge(result) for result in results]
        results = [result.detach() for result in results]
        places = {_place(tensor): index for index, tensor in enumerate([*differentiated, *others, *results])}
        for slot, tensor in enumerate(saved):
            if tensor is not None and (index := places.get(_place(tensor))) is not None:
                self._owned_by_program[slot] = index, tensor.stride()
                saved[slot] = None
        return results

    def backward(self, gradients: Sequence[Tensor], operands_and_results: Sequence[Tensor]) -> list[Any]:
        for slot, (index, strides) in self._owned_by_program.items():
            self._saved[slot] = with_strides(operands_and_results[index], strides)
        torch.autograd.grad(self._edges, self._root, gradients, allow_unused=True)
        self._saved.clear()
        results, self._gradients[:] = list(self._gradients), []
        return results


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """The same values with the given strides, copied only if need be."""
    if all(size == 1 or have == want for size, have, want in zip(tensor.shape, tensor.stride(), strides)):
        return tensor
    distinct = tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)
