"""Defines layouts, which say where the elements of a tensor lie on a mesh.

Each dimension is a product of factors, and a mesh axis splits one factor. So `[batch * seq, d]` can be split by
sequence, which DTensor's placements cannot say. Shards are cut as `torch.chunk` cuts them, and axes that split the
same factor nest, the outermost first, as in DTensor.
"""

import enum
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

ENTIRE = -1


class Split(NamedTuple):
    """The placement that splits one factor of a dimension.

    With `ENTIRE` it splits the dimension as DTensor does, for the cases where that is not a split of any one factor.
    """

    dim: int
    factor: int

    def __str__(self) -> str:
        return f"S{self.dim}" if self.factor == ENTIRE else f"S{self.dim}.{self.factor}"


class Unsplit(str, enum.Enum):
    REPLICATE = "R"
    SUM = "P"
    MAX = "Pmax"

    def __str__(self) -> str:
        return self.value


R, P, MAX = Unsplit.REPLICATE, Unsplit.SUM, Unsplit.MAX

Placement = Split | Unsplit
Layout = tuple[Placement, ...]
Mesh = tuple[int, ...]
Coordinate = tuple[int, ...]
Factors = tuple[tuple[int, ...], ...]  # for each dimension; none for one of size 1
Sharding = tuple[int | None, ...]  # as DTensor has it: for each axis, the dimension that it shards


class Overlap(NamedTuple):
    """The way in which a tensor's collectives are priced, given that they may overlap compute or be bucketed."""

    exposed: float = 1.0  # the fraction of the collectives' time that compute does not hide
    bucketed: bool = False  # whether it may travel in a bucket with others
    charge: float = 0.0  # seconds that the objective adds for each of a route's collectives after the first
    launch_price: float = 0.0  # and for each launch, of which a bucket saves most


NO_OVERLAP = Overlap()


@dataclass(frozen=True)
class TensorType:
    """The properties of a tensor that the cost of resharding it depends on."""

    factors: Factors
    itemsize: int
    inner: frozenset[Split] = frozenset()  # factors that are not worth splitting
    summable: bool = True
    contiguous: bool = True
    boundary: bool = False  # it is also held as a DTensor
    overlap: Overlap = NO_OVERLAP

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.factors))


def chunk(size: int, parts: int, index: int) -> tuple[int, int]:
    """Returns the start and length of one of `parts` chunks."""
    step = -(-size // parts)
    start = min(size, step * index)
    return start, min(size, start + step) - start


def shard_range(size: int, axes: Sequence[int], mesh: Mesh, at: Coordinate) -> tuple[int, int]:
    """Returns the start and length that the rank `at` holds of a factor split by `axes`."""
    start = 0
    for axis in axes:
        offset, size = chunk(size, mesh[axis], at[axis])
        start += offset
    return start, size


def worth_splitting(size: int, parts: int) -> bool:
    """Returns whether more than half of the shards would hold anything."""
    return 2 * size > parts


def axes_of(layout: Layout, placement: Placement) -> list[int]:
    return [axis for axis, on_axis in enumerate(layout) if on_axis == placement]


def local_factors(factors: Factors, layout: Layout, mesh: Mesh, at: Coordinate | None = None) -> list[list[int]]:
    """Returns the factors' sizes on the rank `at`, by default the first, whose shard is the largest."""
    sizes = [list(dimension) for dimension in factors]
    for axis, placement in enumerate(layout):
        if isinstance(placement, Split):
            if placement.factor == ENTIRE:
                sizes[placement.dim] = [math.prod(sizes[placement.dim])]
            dimension = sizes[placement.dim]
            dimension[placement.factor] = chunk(dimension[placement.factor], mesh[axis], at[axis] if at else 0)[1]
    return sizes


@functools.lru_cache(maxsize=2**15)
def local_shape(factors: Factors, layout: Layout, mesh: Mesh, at: Coordinate | None = None) -> tuple[int, ...]:
    return tuple(map(math.prod, local_factors(factors, layout, mesh, at)))


def sizes_around(
    factors: Factors, layout: Layout, split: Split, mesh: Mesh, at: Coordinate | None = None
) -> tuple[int, int, int]:
    """Returns a rank's shard as three sizes: what comes before `split`, `split` itself, and what comes after."""
    sizes = local_factors(factors, layout, mesh, at)
    shape = list(map(math.prod, sizes))
    in_dim, index = ([shape[split.dim]], 0) if split.factor == ENTIRE else (sizes[split.dim], split.factor)
    return (
        math.prod(shape[: split.dim] + in_dim[:index]),
        in_dim[index],
        math.prod(in_dim[index + 1 :] + shape[split.dim + 1 :]),
    )


def piece_sizes(size: int, axes: Sequence[int], mesh: Mesh) -> list[int]:
    """Returns the part of `size` that each member of the group over `axes` holds, in order."""
    sizes = [size]
    for axis in axes:
        sizes = [chunk(whole, mesh[axis], index)[1] for whole in sizes for index in range(mesh[axis])]
    return sizes


def canonical(factors: Factors, layout: Layout, mesh: Mesh) -> Layout:
    """Returns the layout with each split of an entire dimension as a split of its first factor, if that is equal."""
    for placement in set(layout):
        if isinstance(placement, Split) and placement.factor == ENTIRE and (sizes := factors[placement.dim]):
            parts = math.prod(mesh[axis] for axis in axes_of(layout, placement))
            if len(sizes) == 1 or sizes[0] % parts == 0:
                layout = tuple(Split(placement.dim, 0) if on_axis == placement else on_axis for on_axis in layout)
    return layout


def from_sharding(factors: Factors, sharding: Sharding, mesh: Mesh) -> Layout:
    cuts = tuple(R if dim is None or size == 1 else Split(dim, ENTIRE) for dim, size in zip(sharding, mesh))
    return canonical(factors, cuts, mesh)


def shardings(tensor: TensorType, mesh: Mesh) -> list[Sharding]:
    """Returns the DTensor shardings that are worth trying."""
    shape = tensor.shape
    useful = [
        dim for dim, sizes in enumerate(tensor.factors) if len(sizes) > 1 or (sizes and (dim, 0) not in tensor.inner)
    ]
    return [
        sharding
        for sharding in itertools.product(*([None, *useful] if size > 1 else [None] for size in mesh))
        if all(
            worth_splitting(shape[dim], math.prod(size for size, on_axis in zip(mesh, sharding) if on_axis == dim))
            for dim in set(sharding) - {None}
            if dim is not None
        )
    ]


@functools.lru_cache(maxsize=4096)
def layouts(factors: Factors, inner: frozenset[Split], summable: bool, mesh: Mesh) -> tuple[Layout, ...]:
    """Returns the layouts by factor that are worth trying, the replicated one first."""
    sizes = {Split(dim, index): size for dim, in_dim in enumerate(factors) for index, size in enumerate(in_dim)}
    offered: list[Placement] = [R, *(split for split in sizes if split not in inner), *([P] if summable else [])]
    return tuple(
        layout
        for layout in itertools.product(*(offered if size > 1 else [R] for size in mesh))
        if all(
            worth_splitting(sizes[split], math.prod(mesh[axis] for axis in axes_of(layout, split)))
            for split in set(layout)
            if isinstance(split, Split)
        )
    )


def layout_text(layout: Layout) -> str:
    return ",".join(map(str, layout))


def parse_layout(text: str, factors: Factors, mesh: Mesh) -> Layout | None:
    """Returns the layout that `layout_text` wrote, or `None` if this tensor cannot have it."""
    splits = [Split(dim, index) for dim, sizes in enumerate(factors) for index in range(len(sizes))]
    known = {str(placement): placement for placement in (R, P, *splits)}
    words = text.split(",")
    if len(words) != len(mesh) or not all(word in known for word in words):
        return None
    return tuple(known[word] if size > 1 else R for word, size in zip(words, mesh))  # type: ignore[misc]
