"""Hashable descriptions of tensors and other objects, by which two captures' state is compared."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from autosolve import trees

PLAIN = (*trees.PLAIN, np.generic)  # types whose text describes a value
metadata_of = operator.attrgetter("shape", "dtype", "requires_grad")


def tensor_key(tensor: Tensor) -> Hashable:
    """Returns all that a graph can depend on in a tensor."""
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.layout is not torch.strided:
        return None
    return *metadata_of(tensor), getattr(tensor, "placements", None) or tensor.stride()


def unsized_tensor_key(tensor: Tensor) -> Hashable:
    """Returns a tensor's key without its sizes and strides."""
    if tensor_key(tensor) is None:
        return None
    return tensor.dim(), tensor.dtype, tensor.requires_grad, getattr(tensor, "placements", None), tensor.is_contiguous()


def tensor_state(tensor: Tensor, key_of: Callable[[Tensor], Hashable] = tensor_key) -> Hashable:
    """Returns a tensor's key together with the public attributes that a user has set on it."""
    attributes = [(name, value) for name, value in vars(tensor).items() if not name.startswith("_")]
    key = key_of(tensor)
    return key and (
        key,
        *((name, repr(value) if isinstance(value, PLAIN) else Identity(value)) for name, value in attributes),
    )


class Identity:
    """A key that compares by identity. It holds its object, so that the id cannot be reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class LongKey:
    """A long tuple that is hashed only once."""

    def __init__(self, tokens: tuple[Any, ...]) -> None:
        self.tokens, self._hash = tokens, hash(tokens)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LongKey) and other.tokens == self.tokens
