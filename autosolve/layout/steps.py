"""Lists the single resharding steps between layouts, each priced as its collective plus the copies around it."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autosolve.layout.layouts import (
    ENTIRE,
    MAX,
    NO_OVERLAP,
    Layout,
    Mesh,
    Overlap,
    P,
    Placement,
    R,
    Split,
    TensorType,
    axes_of,
    canonical,
    local_shape,
    sizes_around,
)
from costmodels.model import CostModel

# A bucket is full when latency is no more than this fraction of its time.
LATENCY_FRACTION = 0.1
LAUNCHES_A_COLLECTIVE = 3  # the host also records events for it, and makes its stream wait

SLICE = "slice"
ZERO = "zero"  # replicated to partial: every rank but the first holds zeros


class ReshardStep(NamedTuple):
    """One collective, or one local operation, that changes a tensor's layout.

    Bytes are those of the rank with the largest shard. `copied_before` is 0 if the collective reads the tensor in
    place.
    """

    kind: str
    axes: tuple[int, ...]
    before: Layout
    after: Layout
    bytes: int = 0  # the collective's whole buffer
    copied_before: int = 0
    copied_after: int = 0

    @property
    def communicates(self) -> bool:
        return self.kind not in (SLICE, ZERO)

    @property
    def launches(self) -> int:
        return LAUNCHES_A_COLLECTIVE if self.communicates else 1

    def seconds(self, costs: CostModel, overlap: Overlap = NO_OVERLAP) -> float:
        copies = costs.copy(self.copied_before + self.copied_after)
        if not self.communicates:
            return copies
        return (
            overlap.exposed * costs.collective(self.kind, self.axes, self.bytes)
            + overlap.charge
            + copies
            - self.saved_in_bucket(costs, overlap)
        )

    def saved_in_bucket(self, costs: CostModel, overlap: Overlap) -> float:
        """Returns the latency and launches that a bucket saves less the copy into it, or 0 if that is no gain."""
        if not overlap.bucketed or self.kind == "all_to_all":
            return 0.0
        fixed = overlap.exposed * costs.collective(self.kind, self.axes, 1) + overlap.launch_price * self.launches
        return max(0.0, (1 - LATENCY_FRACTION) * fixed - costs.copy(self.bytes))


def replaced(layout: Layout, axes: Iterable[int], placement: Placement) -> Layout:
    return tuple(placement if axis in axes else on_axis for axis, on_axis in enumerate(layout))


def coarser(tensor: TensorType, layout: Layout, mesh: Mesh) -> Iterator[tuple[tuple[int, ...], Layout]]:
    """Yields each group of axes that one collective can make replicated, with the layout that results."""
    for placement in dict.fromkeys(layout):
        axes = axes_of(layout, placement)
        if isinstance(placement, Split):
            # Only the innermost of nested cuts lie side by side.
            groups = [tuple(axes[first:]) for first in range(len(axes))]
        else:
            counts = range(1, len(axes) + 1) if placement != R else ()
            groups = [group for count in counts for group in itertools.combinations(axes, count)]
        for group in groups:
            yield group, canonical(tensor.factors, replaced(layout, group, R), mesh)


def steps_between(tensor: TensorType, states: dict[Layout, int], mesh: Mesh) -> Iterator[ReshardStep]:
    """Yields all steps that begin and end in `states`, which must hold whatever is coarser than one of them."""
    size = {layout: math.prod(local_shape(tensor.factors, layout, mesh)) * tensor.itemsize for layout in states}
    siblings: dict[tuple[Layout, tuple[int, ...]], list[tuple[Layout, Split]]] = defaultdict(list)

    @functools.cache
    def is_strided(layout: Layout, split: Split) -> bool:
        """Returns whether a shard's pieces along `split` are interleaved in its memory."""
        return sizes_around(tensor.factors, layout, split, mesh)[0] > 1

    for layout in states:
        for axes, whole in coarser(tensor, layout, mesh):
            split = layout[axes[0]]
            if not isinstance(split, Split):
                yield ReshardStep("all_reduce", axes, layout, whole, size[layout])
                if split != MAX:
                    yield ReshardStep(ZERO, axes, whole, layout, copied_after=size[layout])
                continue
            siblings[whole, axes].append((layout, split))
            # A collective's buffer holds equal shards end to end. Anything else takes a copy.
            padded = size[layout] * math.prod(mesh[axis] for axis in axes)
            uneven = padded != size[whole]
            scattered = uneven or is_strided(layout, split)
            yield ReshardStep(SLICE, axes, whole, layout, copied_after=size[layout])
            yield ReshardStep("all_gather", axes, layout, whole, padded, size[layout] * uneven, size[whole] * scattered)
            if (partial := replaced(whole, axes, P)) in states:
                yield ReshardStep("reduce_scatter", axes, partial, layout, padded, padded * scattered)
    for (_, axes), group in siblings.items():
        for (before, joined), (after, cut) in itertools.permutations(group, 2):
            if joined.dim != cut.dim or ENTIRE not in (joined.factor, cut.factor):
                packs, unpacks = is_strided(before, cut), is_strided(after, joined)
                moved = max(size[before], size[after])
                yield ReshardStep("all_to_all", axes, before, after, moved, size[before] * packs, size[after] * unpacks)
