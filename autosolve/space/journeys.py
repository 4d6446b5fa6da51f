"""What it costs to bring one value from where it is made to where it is used.

Where that is no matter of two variables, *stops* come between, each a variable that chooses a layout:

    producer --> forward --> forward uses
                    '--> kept --> backward --> backward uses

`forward` and `backward` are there when several uses could share one redistribution. `kept` is the layout in which the
value waits, so holding a shard and gathering it again is one choice among others. A source is in memory anyway, and
may also wait as it is stored, at no charge.

With micro-batches, a weight and its gradient each have one more stop, where they stay for the whole step. Only the leg
on the side of the computation is then taken in every pass:

    parameter --> resident --> uses              producer --> accumulated --> gradient
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from autosolve.layout.layouts import (
    ENTIRE,
    MAX,
    NO_OVERLAP,
    Factors,
    Layout,
    Overlap,
    P,
    R,
    Split,
    TensorType,
    layout_text,
    layouts,
    local_shape,
    parse_layout,
)
from autosolve.layout.routes import Router
from autosolve.solver.problem import Floats
from autosolve.space.analysis import is_contiguous
from autosolve.space.choices import Chooser, tensor_type
from autosolve.space.dataflow import Operation, Value
from autosolve.space.strategies import stored_bytes
from costmodels.kernels import Stream

AS_STORED = "as stored "
ON_HOST = "on host "  # where an offloaded weight's gradients may be added up


class Stop(NamedTuple):
    """A variable, and the layout that the value has under each of its choices."""

    variable: int
    layouts: Sequence[Layout]
    texts: Sequence[str] = ()


class Use(NamedTuple):
    operation: Operation
    slot: int
    stop: Stop  # in the use's own terms: those of its view


@dataclass
class Journey:
    """Shared by all values that have the same producer and uses up to repeated blocks."""

    stops: dict[str, Stop] = field(default_factory=dict)
    edges: list[tuple[int, int, Floats]] = field(default_factory=list)
    seconds: list[tuple[int, Floats]] = field(default_factory=list)
    # For each stretch of the value's life, the variable that decides its size and the bytes under each choice.
    loads: dict[str, tuple[int, Floats]] = field(default_factory=dict)


def value_type(value: Value, overlaps: Mapping[str, Overlap]) -> TensorType:
    dtype = value.wire or value.spec.dtype
    return tensor_type(
        value.anatomy,
        dtype.itemsize,
        summable=dtype.is_floating_point,
        contiguous=is_contiguous(value.spec),
        boundary=value.producer.kind != "call",
        overlap=overlaps.get(value.producer.key, NO_OVERLAP),
    )


def end_type(end: Operation, overlaps: Mapping[str, Overlap]) -> TensorType:
    """An end redistributes after its view, since only there can it have a DTensor's layout."""
    value, view = end.operands[0]
    dtype = value.wire or value.spec.dtype
    return tensor_type(
        end.operands[0].anatomy,
        dtype.itemsize,
        summable=dtype.is_floating_point,
        contiguous=view.contiguous if view else is_contiguous(value.spec),
        boundary=True,
        overlap=overlaps.get(end.key, NO_OVERLAP),
    )


def stop_key(value: Value, role: str) -> str:
    """Layouts count factors, so one is reused only for a value with as many."""
    counts = "".join(str(len(own)) for own in value.anatomy.factors)
    return f"{value.producer.key} {'recomputed' if value.producer.recomputed else role} {value.index} {counts}"


def _by_factor(layout: Layout) -> bool:
    return not any(isinstance(placement, Split) and placement.factor == ENTIRE for placement in layout)


def _same(first: Sequence[Layout], second: Sequence[Layout]) -> Floats:
    numbers: dict[Layout, int] = {}
    rows, columns = ([numbers.setdefault(layout, len(numbers)) for layout in side] for side in (first, second))
    return np.where(np.equal.outer(rows, columns), 0.0, np.inf)


class Journeys:
    def __init__(
        self,
        chooser: Chooser,
        router: Router,
        overlaps: Mapping[str, Overlap],
        new_variable: Callable[[int], int],
        passes: int,
    ) -> None:
        self.passes = passes
        self.chooser, self.router, self.overlaps, self.new_variable = chooser, router, overlaps, new_variable
        self._sizes: dict[Hashable, dict[Layout, int]] = {}

    def plan(self, value: Value, made: Stop, uses: list[Use]) -> Journey:
        journey = Journey()
        journey.loads["made"] = made.variable, self.bytes(value, made.layouts)
        rule = value.producer.rule
        if rule and value.index in rule.tapes:
            journey.edges = [(made.variable, u.stop.variable, _same(made.layouts, u.stop.layouts)) for u in uses]
            return journey
        before = [use for use in uses if use.operation.backward == value.producer.backward]
        after = [use for use in uses if use.operation.backward != value.producer.backward]
        if resides := (self.passes > 1 and value.producer.is_parameter and bool(uses)):
            made = self._reside(journey, value, made, uses)
        last = self._spread(journey, "forward", value, made, before)
        if after:
            if value.producer.kind != "source":
                made = self._keep(journey, value, made, last, after)
            elif last is not made and not resides:
                made = self._keep_source(journey, value, made, last)
            self._spread(journey, "backward", value, made, after)
        return journey

    def bytes(self, value: Value, choices: Sequence[Layout]) -> Floats:
        sizes = self._sizes.setdefault((value.anatomy.factors, value.spec), {})
        for layout in set(choices).difference(sizes):
            sizes[layout] = stored_bytes(value.spec, local_shape(value.anatomy.factors, layout, self.router.mesh))
        return np.array([sizes[layout] for layout in choices], dtype=float)

    def _wanted(self, use: Use) -> Stop:
        view = use.operation.operands[use.slot].view
        if view is None:
            return use.stop
        return Stop(use.stop.variable, [view.layout_of_base(own) for own in use.stop.layouts if _by_factor(own)])

    def _spread(self, journey: Journey, role: str, value: Value, start: Stop, uses: list[Use]) -> Stop:
        """Connects `start` to the uses, and returns the stop from which the value goes on."""
        viewed_end = any(use.operation.kind != "call" and use.operation.operands[0].view for use in uses)
        if len(uses) > 1 or (viewed_end and not all(map(_by_factor, start.layouts))):
            shared = self._stop(value, role, [start, *map(self._wanted, uses)], sums=True)
            self._connect(journey, value, start, shared)
            journey.stops[role], start = shared, shared
            journey.loads[role] = shared.variable, self.bytes(value, shared.layouts)
        for use in uses:
            if use.operation.kind != "call":
                self._connect_end(journey, value, start, use)
                continue
            wanted = self._wanted(use)
            self._connect(journey, value, start, wanted, early=role not in journey.stops)
            if role not in journey.stops:
                journey.loads[role] = wanted.variable, self.bytes(value, wanted.layouts)
                return wanted
        return start

    def _stop(self, value: Value, role: str, neighbours: list[Stop], sums: bool) -> Stop:
        choices = self._hinted(value, role, value.anatomy.factors) or self._candidates(
            value_type(value, self.overlaps), neighbours, sums
        )
        if role == "kept" and self.chooser.restriction:
            choices = self.chooser.restriction.kept(choices)
        return Stop(self.new_variable(len(choices)), choices, list(map(layout_text, choices)))

    def _hinted(self, value: Value, role: str, factors: Factors) -> list[Layout]:
        hint = parse_layout(self.chooser.hints.get(stop_key(value, role), ""), factors, self.router.mesh)
        return [] if hint is None else [hint]

    def _candidates(self, tensor: TensorType, neighbours: list[Stop], sums: bool) -> list[Layout]:
        """The layouts made of placements that a neighbour has."""
        usual = layouts(tensor.factors, tensor.inner, tensor.summable, self.router.mesh)
        theirs = dict.fromkeys(layout for stop in neighbours for layout in stop.layouts)
        present = [{R, *placements} for placements in zip(*theirs)]
        candidates = {layout: None for layout in usual if all(map(set.__contains__, present, layout))} | theirs
        barred = {MAX} if sums and tensor.summable else {MAX, P}
        return [layout for layout in candidates if _by_factor(layout) and barred.isdisjoint(layout)]

    def _keep(self, journey: Journey, value: Value, made: Stop, last: Stop, uses: list[Use]) -> Stop:
        kept = journey.stops["kept"] = self._stop(value, "kept", [made, last, *map(self._wanted, uses)], sums=False)
        self._connect(journey, value, last, kept)
        journey.loads["kept"] = kept.variable, self.bytes(value, kept.layouts)
        return kept

    def _regathers(self, value: Value) -> bool | None:
        """Whether a source must wait as it is stored, or must not; `None` leaves that to the solver."""
        restriction = self.chooser.restriction
        asked = restriction.regathers(value.producer) if restriction else None
        return True if asked is None and self.chooser.offload.streams and value.producer.is_parameter else asked

    def _keep_source(self, journey: Journey, value: Value, made: Stop, last: Stop) -> Stop:
        source, regathers = value.producer.source, self._regathers(value)
        assert source is not None
        if (hint := self.chooser.hints.get(stop_key(value, "kept"))) is not None:
            regathers = hint.startswith(AS_STORED)
        stored = [] if regathers is False else list(dict.fromkeys(made.layouts))
        used = [] if regathers else list(dict.fromkeys(last.layouts))
        texts = [AS_STORED + layout_text(layout) for layout in stored] + list(map(layout_text, used))
        kept = journey.stops["kept"] = Stop(self.new_variable(len(texts)), stored + used, texts)
        from_made, from_last = _same(made.layouts, kept.layouts), _same(last.layouts, kept.layouts)
        from_made[:, len(stored) :] = from_last[:, : len(stored)] = 0
        journey.edges += [(made.variable, kept.variable, from_made), (last.variable, kept.variable, from_last)]
        sizes = self.bytes(value, kept.layouts)
        is_stored = np.arange(len(texts)) < len(stored)
        journey.loads["kept"] = kept.variable, sizes * ~is_stored
        if self._is_cast_again(value):
            journey.seconds.append((kept.variable, is_stored * self._casts(sizes, value, source.dtype.itemsize)))
        return kept

    def _is_cast_again(self, value: Value) -> bool:
        """A weight that is fetched once a step is cast as it arrives."""
        source, offload = value.producer.source, self.chooser.offload
        is_fetched_once = offload and not offload.streams and value.producer.is_parameter
        return source is not None and source.dtype != value.spec.dtype and not is_fetched_once

    def _reside(self, journey: Journey, value: Value, made: Stop, uses: list[Use]) -> Stop:
        source, restriction = value.producer.source, self.chooser.restriction
        assert source is not None
        regathers = self._regathers(value)
        used = self._candidates(value_type(value, self.overlaps), [made, *map(self._wanted, uses)], sums=False)
        used = restriction.resident(used, len(value.spec.shape)) if restriction else used
        stored = list(dict.fromkeys(made.layouts))
        if restriction and regathers is False:
            stored, used = ([own for own in side if restriction.is_gathered(own)] for side in (stored, used))
        if (hint := self.chooser.hints.get(stop_key(value, "resident"))) is not None:
            regathers = hint.startswith(AS_STORED)
            used = self._hinted(value, "resident", value.anatomy.factors) or used
        if regathers is False and (hint or source.dtype != value.spec.dtype):
            stored = []
        used = [] if regathers else used
        texts = [AS_STORED + layout_text(layout) for layout in stored] + list(map(layout_text, used))
        stop = journey.stops["resident"] = Stop(self.new_variable(len(texts)), stored + used, texts)
        seconds = self.router.table(value_type(value, self.overlaps), made.layouts, stop.layouts) / self.passes
        seconds[:, : len(stored)] = _same(made.layouts, stored)
        journey.edges.append((made.variable, stop.variable, seconds))
        sizes, is_stored = self.bytes(value, stop.layouts), np.arange(len(texts)) < len(stored)
        journey.loads["resident"] = stop.variable, sizes * ~is_stored
        if self._is_cast_again(value):
            casts = len({use.operation.backward for use in uses}) - 1 / self.passes
            journey.seconds.append(
                (stop.variable, casts * is_stored * self._casts(sizes, value, source.dtype.itemsize))
            )
        return stop

    def _accumulate(self, journey: Journey, value: Value, start: Stop, use: Use) -> Stop:
        """`start` is in the terms of the end's view. So is the stop that is returned."""
        end, restriction = use.operation, self.chooser.restriction
        tensor = end_type(end, self.overlaps)
        choices = list(dict.fromkeys([*self._candidates(tensor, [start, use.stop], sums=True), *use.stop.layouts]))
        choices = restriction.accumulators(choices) if restriction else choices
        choices = self._hinted(value, "accumulated", tensor.factors) or choices
        stored = [own for own in dict.fromkeys(use.stop.layouts) if own in choices] if self.chooser.offload else []
        if stored and (hint := self.chooser.hints.get(stop_key(value, "accumulated"))) is not None:
            stored, choices = (stored, []) if hint.startswith(ON_HOST) else ([], choices)
        texts = [ON_HOST + layout_text(layout) for layout in stored] + list(map(layout_text, choices))
        choices, on_device = stored + choices, np.arange(len(texts)) >= len(stored)
        stop = journey.stops["accumulated"] = Stop(self.new_variable(len(texts)), choices, texts)
        elements = np.array([math.prod(local_shape(tensor.factors, own, self.router.mesh)) for own in choices], float)
        journey.loads["accumulated"] = stop.variable, elements * tensor.itemsize * on_device
        streamed = elements * (2 * tensor.itemsize + value.spec.dtype.itemsize)
        journey.seconds.append((stop.variable, np.array([self.chooser.costs.kernel(Stream(s)) for s in streamed])))
        onward = self.router.table(replace(tensor, contiguous=True), choices, use.stop.layouts)
        onward = onward / self.passes
        onward[: len(stored)] = _same(stored, use.stop.layouts)
        journey.edges.append((stop.variable, use.stop.variable, onward))
        return stop

    def _casts(self, sizes: Floats, value: Value, itemsize: int) -> Floats:
        """Seconds to cast shards of `sizes` bytes to or from elements of `itemsize`."""
        scale = 1 + itemsize / value.spec.dtype.itemsize
        return np.array([self.chooser.costs.kernel(Stream(size * scale)) for size in sizes.tolist()])

    def _connect(self, journey: Journey, value: Value, start: Stop, end: Stop, early: bool = True) -> None:
        """Only the first leg of a weight's way in each pass can be taken `early`, beside other work."""
        seconds = self.router.table(value_type(value, self.overlaps if early else {}), start.layouts, end.layouts)
        if value.wire and value.wire != value.spec.dtype:
            there, back = (self._casts(self.bytes(value, s.layouts), value, value.wire.itemsize) for s in (start, end))
            seconds = seconds + (seconds > 0) * np.add.outer(there, back)
        journey.edges.append((start.variable, end.variable, seconds))

    def _connect_end(self, journey: Journey, value: Value, start: Stop, use: Use) -> None:
        view = use.operation.operands[0].view
        sources = [view.layout_of_view(layout) for layout in start.layouts] if view else start.layouts
        end = use.stop
        if accumulates := (self.passes > 1 and use.operation.is_weight_gradient and "accumulated" not in journey.stops):
            end = self._accumulate(journey, value, Stop(start.variable, sources), use)
        seconds = self.router.table(end_type(use.operation, self.overlaps), sources, end.layouts)
        if value.wire and value.wire != value.spec.dtype:
            casts = self._casts(self.bytes(value, start.layouts), value, value.wire.itemsize)[:, None]
            seconds = seconds + casts * (seconds > 0 if accumulates else 1)
        journey.edges.append((start.variable, end.variable, seconds))
