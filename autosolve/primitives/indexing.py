"""Indexing by tensors, and triangles, on shards that need not start at the first row."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A list stands for `arange` over the indexed dimension, viewed in that shape, as the rows in `x[arange(n), picks]`.
# Each shard counts its own rows, so that dimension can be split.
Index = Tensor | list[int] | None


def _tensors(values: Tensor, indices: Sequence[Index]) -> list[Tensor | None]:
    return [
        torch.arange(size, device=values.device).view(index) if isinstance(index, list) else index
        for size, index in zip(values.shape, indices)
    ]


def index(values: Tensor, indices: Sequence[Index]) -> Tensor:
    return torch.ops.aten.index.Tensor(values, _tensors(values, indices))


def index_put(values: Tensor, indices: Sequence[Index], source: Tensor, accumulate: bool) -> Tensor:
    result = values.clone(memory_format=torch.contiguous_format)
    return torch.ops.aten.index_put_.default(result, _tensors(values, indices), source, accumulate)


def triangle(values: Tensor, upper: bool, diagonal: int, first_row: int = 0, first_column: int = 0) -> Tensor:
    return (torch.triu if upper else torch.tril)(values, diagonal + first_row - first_column)
