"""The recomputation frontier: what to recompute, in the order of least time for each byte saved."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from autosolve.layout.layouts import local_shape
from autosolve.space.dataflow import Block, Dataflow, Operation
from autosolve.space.formulation import Formulation
from autosolve.space.recomputation import block_names, recompute
from autosolve.space.strategies import stored_bytes


class FrontierStep(NamedTuple):
    """Switching one block to heavier recomputation: the seconds it adds and the bytes it saves."""

    block: str
    mode: str
    seconds: float
    bytes: float

    @property
    def price(self) -> float:
        return self.seconds / self.bytes


class _Point(NamedTuple):
    """What one mode of recomputation makes of one block."""

    seconds: float  # of recomputing, with the price of its launches
    bytes: float  # that are still saved for backward


def frontier(
    dataflow: Dataflow, modes: Sequence[str], formulation: Formulation, picks: Sequence[int]
) -> list[FrontierStep]:
    """Returns every block's steps, the cheapest first, as they would be with the strategies of one solution."""
    if not modes:
        return []
    names = block_names(dataflow.blocks)
    # Blocks of one kind have the same figures, so the first of each is measured.
    examples = {block.kind: block for block in reversed(dataflow.blocks)}
    operations = [operation for operation in dataflow.operations if operation.block in examples.values()]
    points: dict[Block, dict[str | None, _Point]] = defaultdict(dict)
    for mode in (None, *modes):
        recomputed = {names[block]: mode for block in examples.values() if mode}
        repeated = recompute(dataflow, recomputed, formulation.router.costs.is_compiled)
        for block, point in _measure(operations, repeated, formulation, picks).items():
            points[block][mode] = point
    hulls = {kind: _lower_hull(points[block]) for kind, block in examples.items()}
    steps = [FrontierStep(names[block], *step) for block in dataflow.blocks for step in hulls[block.kind]]
    # The sort is stable, so earlier blocks come first: what the last one saves is needed again at once.
    return sorted(steps, key=lambda step: step.price)


def segments(steps: Sequence[FrontierStep]) -> list[tuple[int, int]]:
    """Divides the frontier into ranges of steps, within each of which the price less than doubles.

    Solving at one price for each range, and not at one for all, gains 1% under a tight limit.
    """
    starts = [0] if steps else []
    for index, step in enumerate(steps):
        if step.price > 2 * steps[starts[-1]].price:
            starts.append(index)
    return list(itertools.pairwise([*starts, len(steps)]))


def _measure(
    originals: list[Operation], operations: list[Operation], formulation: Formulation, picks: Sequence[int]
) -> dict[Block, _Point]:
    """Measures the blocks that `originals` belong to, in a graph in which some operations are repeated."""
    by_key = {operation.key: operation for operation in originals}
    seconds = {operation.block: 0.0 for operation in originals if operation.block}
    saved_bytes = dict(seconds)
    for operation in operations:
        if operation.recomputed and operation.block in seconds:
            original = by_key[operation.key]
            once = formulation.choices[original].seconds[picks[formulation.variable[original]]]
            launch = formulation.pricing.launch_price * (once > 0)
            seconds[operation.block] += (once + launch) * formulation.micro_batching.num_micro_batches
    for value in dict.fromkeys(value for op in operations if op.backward for value, _ in op.operands):
        producer = value.producer
        if producer.block in saved_bytes and producer.kind == "call" and not producer.backward:
            choices, pick = formulation.choices[producer], picks[formulation.variable[producer]]
            layout = choices.layouts[len(producer.operands) + value.index][pick]
            shape = local_shape(value.factorization.factors, layout, formulation.router.mesh)
            size: float = stored_bytes(value.spec, shape)
            if producer.rule and producer.rule.experts and value.index in producer.rule.tapes:
                size += 0 if choices.scratch is None else choices.scratch[pick, 0]  # most of what such a block saves
            saved_bytes[producer.block] += size * formulation.micro_batching.in_flight
    return {block: _Point(seconds[block], saved_bytes[block]) for block in seconds}


def _lower_hull(points: dict[str | None, _Point]) -> list[tuple[str, float, float]]:
    """Starts without recomputation, and takes each next mode that saves bytes most cheaply."""
    steps: list[tuple[str, float, float]] = []
    current = points[None]
    while prices := {
        mode: (point.seconds - current.seconds) / (current.bytes - point.bytes)
        for mode, point in points.items()
        if mode and point.bytes < current.bytes
    }:
        mode = min(prices, key=prices.__getitem__)
        added = max(points[mode].seconds - current.seconds, math.ulp(current.seconds))
        steps.append((mode, added, current.bytes - points[mode].bytes))
        current = points[mode]
    return steps
