"""The ILP of one dataflow on one mesh.

A group of operations is a variable whose choices are its strategies, priced by their kernels. Each value adds the edges
and variables of its resharding chain, and its bytes for as long as it lives. Time counts operations; one more tick at
the end stands for the optimizer's step. With micro-batches the operations are those of one, and costs are for all.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autosolve.errors import InputError
from autosolve.layout.layouts import local_shape
from autosolve.layout.routes import Router
from autosolve.solver import Edge, Load, Problem
from autosolve.solver.problem import Floats, Ints
from autosolve.space.choices import Choices, ChoiceTables, factorizations_of
from autosolve.space.dataflow import WHOLE_BATCH, MicroBatching, Operation, Value
from autosolve.space.extra_memory import NO_EXTRA_MEMORY, ExtraMemory
from autosolve.space.fusion import unfused_fractions
from autosolve.space.offload_transfers import OffloadTransfers
from autosolve.space.overlap import OverlapPricing
from autosolve.space.resharding_chains import (
    ChainBuilder,
    LayoutVariable,
    ReshardingChain,
    ValueUse,
    intermediate_suffix,
)

MAX_PAIRS = 200_000_000
MAX_GROUPS = 30_000
_ADVICE = "put the model's repeated layers in an nn.ModuleList so that they share their choices"

Use = tuple[int, Operation, int]  # the time, the operation, and which of its operands the value is


class _LikeValues(NamedTuple):
    """Values that have the same producer and uses up to repeated blocks, and so one resharding chain."""

    producer: Operation  # of the first; with recomputation it may be a copy of the one that the value names
    values: list[Value]
    times: list[list[int]]  # for each, when it is made and when it is used


class Formulation:
    """The variables, costs and loads for a list of operations, and the way back from a variable to its operations."""

    def __init__(
        self,
        operations: list[Operation],
        choice_tables: ChoiceTables,
        router: Router,
        pricing: OverlapPricing,
        micro_batching: MicroBatching = WHOLE_BATCH,
        extra: ExtraMemory = NO_EXTRA_MEMORY,
    ) -> None:
        self.micro_batching, self.extra = micro_batching, extra
        self.operations, self.choice_tables, self.pricing = operations, choice_tables, pricing
        self.router = router = router.with_launch_price(pricing.launch_price)
        self.choices: dict[Operation, Choices] = {}
        self.variable: dict[Operation, int] = {}
        self.chains: dict[Value, ReshardingChain] = {}
        self.uses: dict[Value, list[Use]] = defaultdict(list)
        self._terminals = [(time, operation) for time, operation in enumerate(operations) if not operation.call]
        self._trained = {operation.leader for _, operation in self._terminals if operation.is_weight_gradient}
        self._seconds: list[Floats] = []  # of each variable, without those of the chains
        self._priced: list[tuple[_LikeValues, ReshardingChain]] = []
        self._loads: dict[Hashable, tuple[int, Floats, list[Any], list[Any]]] = {}
        self._add_operations()
        self._add_values()
        self._add_terminals()
        self._add_batch_and_messages()

    @cached_property
    def loads(self) -> list[Load]:
        return [
            Load(variable, sizes, np.array([starts, ends]).T)
            for variable, sizes, starts, ends in self._loads.values()
            if sizes.any()
        ]

    def problem(self, limit: float | None) -> Problem:
        seconds = list(self._seconds)
        for _, chain in self._priced:
            for variable, more in chain.seconds:
                seconds[variable] = seconds[variable] + more
        return Problem(seconds, [edge for _, chain in self._priced for edge in chain.edges], self.loads, limit)

    def repriced(self, pricing: OverlapPricing) -> "Formulation":
        """Returns the same variables and loads, with other prices on launches or on the weights' traffic."""

        def is_affected(value: Value) -> bool:
            users = (user for _, user, _ in self.uses.get(value, ()))
            return any(operation.key in pricing.overlaps for operation in (value.producer, *users))

        other = copy.copy(self)
        other.pricing, other.router = pricing, self.router.with_launch_price(pricing.launch_price)
        is_all = other.router is not self.router
        affected = dict.fromkeys(chain for group, chain in self._priced if is_all or is_affected(group.values[0]))
        variables = (point.variable for chain in affected for point in chain.intermediates.values())
        builder = other._chain_builder(lambda _: next(variables))
        other._priced = [
            (group, other._chain_of(group, builder) if chain in affected else chain) for group, chain in self._priced
        ]
        return other

    def hints(self, picks: Sequence[int], keys: Mapping[str, str]) -> dict[str, str]:
        """Returns a solution by name, in which form it carries over to another capture. `keys` renames operations."""
        hints = {keys[op.key]: self.choices[op].texts[picks[variable]] for op, variable in self.variable.items()}
        named: dict[ReshardingChain, list[tuple[str, str]]] = {}
        for value, chain in self.chains.items():
            if chain not in named:
                points = chain.intermediates.items()
                named[chain] = [(intermediate_suffix(value, role), at.texts[picks[at.variable]]) for role, at in points]
            for suffix, text in named[chain]:
                hints[keys[value.producer.key] + suffix] = text
        return hints

    def _new_variable(self, choices: int) -> int:
        self._seconds.append(np.zeros(choices))
        return len(self._seconds) - 1

    def _add_operations(self) -> None:
        if (groups := len({operation.group for operation in self.operations})) > MAX_GROUPS:
            raise InputError(
                f"The model has {groups:,} operators that are not repeats of others, and the limit is {MAX_GROUPS:,}. "
                f"Make the body of a long loop a module, or {_ADVICE}."
            )
        tables, count = self.choice_tables, self.micro_batching.num_micro_batches
        known: dict[Hashable, tuple[int, Choices]] = {}
        for time, operation in enumerate(self.operations):
            if operation.leader:
                leader = self.choices[operation.leader]
                variable, choices = self.variable[operation.leader], tables.of_terminal(operation, leader=leader)
            else:
                key = operation.group, operation.pin, factorizations_of(operation)
                if (entry := known.get(key)) is None:
                    is_trained = operation in self._trained
                    choices = tables.of_call(operation) if operation.call else tables.of_terminal(operation, is_trained)
                    entry = known[key] = self._new_variable(len(choices.texts)), choices
                variable, choices = entry
            self.variable[operation], self.choices[operation] = variable, choices
            for slot, (value, _) in enumerate(operation.operands):
                self.uses[value].append((time, operation, slot))
        parameters = {self.variable[operation] for _, operation in self._terminals if operation.is_parameter}
        weights: dict[tuple[int, Choices], float] = dict(Counter(zip(self.variable.values(), self.choices.values())))
        for operation, fraction in unfused_fractions(self.operations).items() if tables.costs.is_compiled else ():
            weights[self.variable[operation], self.choices[operation]] -= 1 - fraction
        for (variable, choices), repeats in weights.items():
            self._seconds[variable] += repeats * (1 if variable in parameters else count) * choices.seconds
        for _, operation in self._terminals:
            if operation.kind in ("send", "receive"):  # each side of the link answers for half
                sizes = self._elements(operation) * operation.tensor.spec.dtype.itemsize
                self._seconds[self.variable[operation]] += count * self.micro_batching.seconds_per_byte * sizes / 2

    def _like_values(self) -> list[_LikeValues]:
        groups: dict[Hashable, _LikeValues] = {}
        variables = self.variable
        for time, (operation, choices) in enumerate(self.choices.items()):
            if choices.scratch is not None:
                self._add_scratch(operation, choices.scratch, time)
            for value in filter(None, operation.results):
                key, times = (
                    [variables[operation], choices, value.index, value.reduce_dtype, operation.backward],
                    [time],
                )
                for when, user, slot in self.uses.get(value, ()):
                    key += variables[user], slot, user.operands[slot].view, user.backward
                    times.append(when)
                if (group := groups.get(frozen := tuple(key))) is None:
                    group = groups[frozen] = _LikeValues(operation, [], [])
                group.values.append(value)
                group.times.append(times)
        return list(groups.values())

    def _add_values(self) -> None:
        groups, builder = self._like_values(), self._chain_builder(self._new_variable)
        # The pairs between operations are known before any table is made. As many again are allowed for the chains.
        linked = {
            (self.variable[group.producer], self.variable[user])
            for group in groups
            for _, user, _ in self.uses.get(group.values[0], ())
        }
        _refuse_too_many(2 * sum(len(self._seconds[first]) * len(self._seconds[second]) for first, second in linked))
        pairs = 0
        for group in groups:
            chain = self._chain_of(group, builder)
            _refuse_too_many(pairs := pairs + sum(edge.costs.size for edge in chain.edges))
            self.chains.update(dict.fromkeys(group.values, chain))
            self._priced.append((group, chain))
            self._add_lifetimes(chain, group.values[0], np.array(group.times).T)

    def _chain_builder(self, new_variable: Callable[[int], int]) -> ChainBuilder:
        count = self.micro_batching.num_micro_batches
        return ChainBuilder(self.choice_tables, self.router, self.pricing.overlaps, new_variable, count)

    def _chain_of(self, group: _LikeValues, builder: ChainBuilder) -> ReshardingChain:
        """Returns the group's chain, with the seconds of all of its values in all micro-batches."""
        producer, value = group.producer, group.values[0]
        made, uses = self._layouts_of(producer, len(producer.operands) + value.index), self._distinct_uses(value)
        chain = builder.build(value, made, uses)
        if self.choice_tables.offload:
            OffloadTransfers(builder, self.pricing.moving).add(chain, value, made, uses)
        repeats = len(group.values) * self.micro_batching.num_micro_batches
        chain.edges = [Edge(edge.first, edge.second, repeats * edge.costs) for edge in chain.edges]
        chain.seconds = [(variable, repeats * seconds) for variable, seconds in chain.seconds]
        return chain

    def _distinct_uses(self, value: Value) -> list[ValueUse]:
        """A mask or a table of positions has the same use in every block."""
        uses: dict[Hashable, ValueUse] = {}
        for _, user, slot in self.uses.get(value, ()):
            known = uses.get(key := (self.variable[user], slot, user.operands[slot].view, user.backward))
            repeats = known.repeats + 1 if known else 1
            uses[key] = ValueUse(user, slot, self._layouts_of(user, slot), repeats)
        return list(uses.values())

    def _layouts_of(self, operation: Operation, tensor: int) -> LayoutVariable:
        return LayoutVariable(self.variable[operation], self.choices[operation].layouts[tensor])

    def _add_scratch(self, operation: Operation, scratch: Floats, time: int) -> None:
        assert operation.rule
        variable, tapes = self.variable[operation], [operation.results[index] for index in operation.rule.tapes]
        last = max((when for tape in tapes if tape for when, _, _ in self.uses.get(tape, ())), default=time)
        for column, end in enumerate((last, time)):
            self._add_load((variable, "scratch", column), variable, scratch[:, column], [time], [end + 1])
        if self.operations[last].backward and not operation.backward:
            self._add_in_flight((variable, "scratch"), variable, scratch[:, 0], 1)

    def _add_lifetimes(self, chain: ReshardingChain, value: Value, times: Ints) -> None:
        """Adds the loads of like values. `times` has a row for when they are made, and one for each use."""
        producer, loads, made = value.producer, chain.loads, times[0]
        uses = self.uses.get(value, [])
        early = sum(user.backward == producer.backward for _, user, _ in uses)  # the others are in backward
        spans = {"made": (made, made + 1)}
        if early:
            spans = {"made": (made, times[1]), "forward": (times[1], times[early] + 1)}
        if early < len(uses):
            spans |= {"kept": (times[early] + 1, times[early + 1]), "backward": (times[early + 1], times[-1] + 1)}
        if len(loads) == 1 and uses:
            spans = {"made": (made, times[-1] + 1)}
        if producer.kind == "source" and not producer.backward:
            del spans["made"]
        elif early < len(uses):
            variable, sizes = loads.get("kept", loads["made"])
            self._add_in_flight(id(sizes), variable, sizes, len(made))
        spans |= dict.fromkeys(("resident", "accumulated"), (0 * made, 0 * made + len(self.operations)))
        for part in (part for part in spans if part in loads):
            (starts, ends), (variable, sizes) = spans[part], loads[part]
            if (is_live := starts < ends).any():
                self._add_load(id(sizes), variable, sizes, starts[is_live].tolist(), ends[is_live].tolist())

    def _add_in_flight(self, key: Hashable, variable: int, sizes: Floats, count: int) -> None:
        """Adds what the other micro-batches keep of `count` values while this one runs."""
        if (others := self.micro_batching.in_flight - 1) > 0:
            self._add_load((key, "others"), variable, sizes * others, [0] * count, [len(self.operations)] * count)

    def _add_load(
        self, key: Hashable, variable: int, sizes: Floats, starts: Sequence[int], ends: Sequence[int]
    ) -> None:
        load = self._loads.setdefault(key, (variable, sizes, [], []))
        load[2].extend(starts)
        load[3].extend(ends)

    def _add_terminals(self) -> None:
        """Adds what outlives the graph: weights, optimizer state, gradients from when they are made, and outputs."""
        for time, operation in self._terminals:
            if operation.kind not in ("gradient", "output") and (operation.kind != "source" or operation.backward):
                continue
            if self.choice_tables.offload and (operation.is_parameter or operation.is_weight_gradient):
                continue
            if self.extra.batch_bytes and operation.plain and operation.source and operation.source.kind == "input":
                continue
            dtype = operation.source.dtype if operation.source else operation.operands[0].value.spec.dtype
            variable, choices = self.variable[operation], self.choices[operation]
            if (key := (variable, choices, dtype)) not in self._loads:
                whole = np.full(len(choices.texts), float(math.prod(operation.tensor.spec.shape)))
                self._add_load(
                    key, variable, (whole if operation.plain else self._elements(operation)) * dtype.itemsize, (), ()
                )
            self._add_load(key, variable, self._loads[key][1], *zip(*self._terminal_spans(operation, time)))

    def _terminal_spans(self, operation: Operation, time: int) -> list[tuple[int, int]]:
        """Returns one span of time for each copy of a tensor that enters or leaves the graph."""
        step, optimizer = len(self.operations), self.choice_tables.optimizer
        has_micro_batches = self.micro_batching.num_micro_batches > 1
        if operation.kind == "output":
            of_last_call = [(0, time)] if self.extra.accumulation and self._trained else []
            return [(time, step), *of_last_call]
        if operation.is_weight_gradient and self.extra.accumulation:
            # Autograd adds a new gradient soon, and a pipeline only after its last action.
            waiting = [(time, step)] if self.micro_batching.stages > 1 and not has_micro_batches else []
            return [(0, step + 1), *waiting]
        if operation.kind == "gradient":  # with micro-batches, it lies in its accumulator until the step
            return [(step if operation.is_weight_gradient and has_micro_batches else time, step + 1)]
        if not (optimizer and operation in self._trained):
            return [(0, step + 1)]
        temporaries = 0 if self.choice_tables.costs.device_type == "cpu" else optimizer.temporaries
        return [(0, step + 1)] * (1 + optimizer.states) + [(step, step + 1)] * temporaries

    def _add_batch_and_messages(self) -> None:
        """Messages in transit count with their mean number over the actions, which is that of a full pipeline."""
        step, extra = len(self.operations), self.extra
        if extra.batch_bytes:
            self._add_load("batch", 0, np.full(len(self._seconds[0]), float(extra.batch_bytes)), [0], [step + 1])
        for end in (operation for _, operation in self._terminals if operation.key in extra.messages):
            is_saved = not end.backward and any(user.backward for _, user, _ in self.uses.get(end.tensor, ()))
            if not (is_saved and end.kind == "send" and end.key in extra.uncopied):
                sizes = self._elements(end) * end.tensor.spec.dtype.itemsize * extra.messages[end.key].mean()
                self._add_load(end.key, self.variable[end], np.ceil(sizes), [0], [step])

    def _elements(self, terminal: Operation) -> Floats:
        """Counts the elements of a rank's shard under each of a terminal's choices."""
        factors, layouts = next(filter(None, factorizations_of(terminal))).factors, self.choices[terminal].layouts[0]
        return np.array([math.prod(local_shape(factors, layout, self.router.mesh)) for layout in layouts], float)


def _refuse_too_many(pairs: int) -> None:
    if pairs > MAX_PAIRS:
        raise InputError(
            f"The problem has more than {MAX_PAIRS:,} pairs of choices, which is the limit. Use a mesh with fewer "
            f"axes, pin the largest parameters, or {_ADVICE}."
        )
