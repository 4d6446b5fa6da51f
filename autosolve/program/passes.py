"""Runs the passes that finish a program: they bucket small transfers, and overlap transfers with compute."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

from autosolve.layout.steps import LATENCY_FRACTION, LAUNCHES_A_COLLECTIVE
from autosolve.program.dispatch import overlap_dispatch
from autosolve.program.instructions import (
    CacheWeight,
    Compute,
    Exchange,
    ExpertPart,
    Fusion,
    Instruction,
    Item,
    Launch,
    LaunchOrWait,
    LocalReshard,
    Program,
    Register,
    StoreResult,
    Transfer,
    UnscheduledProgram,
    Wait,
    reads_of,
    writes_of,
)
from autosolve.program.memory import Lifetimes
from autosolve.program.ownership import settle_ownership
from autosolve.space.dataflow import Phase
from autosolve.space.offload import TO_HOST, move_seconds
from costmodels.model import CostModel

# A transfer is given this many times its predicted time before anything waits for it, since it may share its link.
# With 1, steps under a memory limit are up to 4% slower.
SLACK = 1.5
CPU_BUCKET = 25 * 2**20  # bytes, as in DDP


def run_passes(
    unscheduled: UnscheduledProgram,
    costs: CostModel,
    overlap_budget: int | None = None,
    *,
    without_overlap: Program | None = None,
    bucketing_factor: float = 1.0,
    accumulation: bool = False,
) -> Program:
    """Returns the finished program, and does not change `unscheduled`.

    Transfers are in flight only where all registers together stay under about `overlap_budget` bytes. With
    `accumulation`, the gradients of earlier calls take part of that budget. `without_overlap` is the program for a
    budget of 0, if the caller has it. With a lower `bucketing_factor`, only smaller transfers go in buckets.
    Activations' collectives are hidden only without a budget.
    """
    hides_activations = unscheduled.program.framework.is_own
    window = 0 if overlap_budget == 0 else _window(unscheduled, costs)
    allowances: dict[Item | LaunchOrWait, int] = {}
    has_experts = any(isinstance(item, ExpertPart) for items in unscheduled.phases.values() for item in items)
    free: dict[Item, int] = {}
    if overlap_budget and (window or has_experts):
        without_overlap = without_overlap or run_passes(unscheduled, costs, 0)
        backward_start, lifetimes = len(without_overlap.forward), Lifetimes(without_overlap)
        profile = lifetimes.profile_accumulating() if accumulation else lifetimes.profile()
        for time, (instruction, live) in enumerate(zip(without_overlap.instructions, profile)):
            free[instruction] = overlap_budget - live
            # In backward, weights and gradients are both in flight.
            allowances[instruction] = max(
                0, min(window, (overlap_budget - live) // (1 if time < backward_start else 2))
            )
        allowances |= {fusion: allowances[fusion.members[0]] for fusion in without_overlap.fusions}
    registers = list(unscheduled.program.registers)
    program = replace(unscheduled.program, registers=registers, phases={}, overwrites={}, fusions=[])
    scheduler = _Scheduler(program, costs, window, allowances, bucketing_factor)

    def room(part: Item) -> float:
        """Half of what is free beside a part of an expert layer is for other work, and half for transfers."""
        return 0 if not hides_activations else math.inf if overlap_budget is None else free.get(part, 0) // 2

    for phase, emitted in unscheduled.phases.items():
        unordered = overlap_dispatch(emitted, program, scheduler.allowed_seconds, room) if has_experts else emitted
        has_room = overlap_budget is None and phase.backward and hides_activations
        items = scheduler.launch_activations_early(unordered) if has_room else list(unordered)
        # Fetching a weight early is the mirror image of finishing a gradient late.
        fetched = scheduler.overlap(items[::-1], "weights")[::-1]
        program.phases[phase] = scheduler.expand(scheduler.overlap(fetched, "gradients") if phase.backward else fetched)
    if program.stages > 1:
        _hoist_once_a_step(program)
    settle_ownership(program, costs)
    return program


def _window(unscheduled: UnscheduledProgram, costs: CostModel) -> int:
    """Returns the most bytes worth having in flight: two of the largest transfers, or about one block's."""
    transfers = [item for items in unscheduled.phases.values() for item in items if isinstance(item, Transfer)]
    sizes = list(map(_bytes, transfers))
    window = max(2 * max(sizes, default=0), sum(sizes) // 32)
    if not costs.can_overlap() and all(item.exchanges[0].kind == "all_reduce" for item in transfers):
        return max(window, 3 * CPU_BUCKET)  # a CPU hides no latency, so small buckets cost 4% on a small model
    return window


def _hoist_once_a_step(program: Program) -> None:
    """Moves what runs once a step out of the actions that other stages wait on, where its delays would add up."""
    first, last = program.once()
    outer_chunk = next(iter(program.phases)).chunk % program.stages - program.stages
    hoisted: dict[bool, list[Instruction]] = {False: [], True: []}
    for phase, instructions in program.phases.items():
        if phase.chunk > 0:
            hoisted[False] += [instruction for instruction in instructions if instruction in first]
            hoisted[True] += [instruction for instruction in instructions if instruction in last]
            instructions[:] = [
                instruction for instruction in instructions if instruction not in first and instruction not in last
            ]
    after = {Phase(outer_chunk, True): hoisted[True]} if any(phase.backward for phase in program.phases) else {}
    program.phases = {Phase(outer_chunk, False): hoisted[False], **program.phases, **after}


def _bytes(transfer: Transfer) -> int:
    return max(
        exchange.bytes + sum(entry.step.copied_before for entry in exchange.entries) for exchange in transfer.exchanges
    )


def _fetches_a_weight(item: Item) -> bool:
    return isinstance(item, Transfer) and item.exchanges[0].purpose == "weights"


def _collectives(transfer: Transfer) -> list[Exchange]:
    return [exchange for exchange in transfer.exchanges if not exchange.is_move]


class _Scheduler:
    """The bucketing and overlap passes. Transfers in flight hold at most `window` bytes, or an item's allowance."""

    def __init__(
        self,
        program: Program,
        costs: CostModel,
        window: int,
        allowances: dict[Item | LaunchOrWait, int],
        bucketing_factor: float,
    ) -> None:
        self.bucketing_factor = bucketing_factor
        self.program, self.costs, self.window, self.allowances = program, costs, window, allowances

    def _seconds(self, exchange: Exchange, size: int | None = None) -> float:
        if exchange.is_move:
            return sum(move_seconds(self.costs, exchange.kind, entry.step.bytes) for entry in exchange.entries)
        return self.costs.collective(exchange.kind, exchange.axes, size or exchange.bytes)

    def allowed_seconds(self, exchange: Exchange) -> float:
        return SLACK * self._seconds(exchange)

    def _is_small(self, transfer: Transfer) -> bool:
        """Returns whether every collective of the transfer is faster in a bucket."""
        savings = [
            exchange.entries[0].step.saved_in_bucket(self.costs, exchange.overlap._replace(exposed=exposed))
            for exchange in _collectives(transfer)
            for exposed in [exchange.overlap.exposed * self.bucketing_factor]
        ]
        return bool(savings) and all(savings)

    def launch_activations_early(self, items: Sequence[Item | LaunchOrWait]) -> list[Item | LaunchOrWait]:
        """Moves the work just before an activation's collective between its launch and wait, unless it leads to it.

        That work is mostly the gradients of weights, whose inputs' gradients are being reduced.
        """
        result: list[Item | LaunchOrWait] = []
        for item in items:
            if not isinstance(item, Exchange):
                result.append(item)
                continue
            needed, missing = set(reads_of(item)), SLACK * self._seconds(item)
            before, during = deque[Item](), deque[Item]()
            while missing > 0 and result and isinstance(earlier := result[-1], Instruction | Transfer):
                if isinstance(earlier, Compute) and earlier.splitting.rule.is_attention:
                    break  # the work before it would keep its operands alive through attention's peak
                result.pop()
                if needed.isdisjoint(writes_of(earlier)) and not _fetches_a_weight(earlier):
                    during.appendleft(earlier)
                    missing -= earlier.seconds if isinstance(earlier, Instruction) else 0.0
                else:
                    before.appendleft(earlier)
                    needed.update(reads_of(earlier))
            result += [*before, LaunchOrWait(item, True), *during, LaunchOrWait(item, False)]
        return result

    def overlap(self, items: Sequence[Item | LaunchOrWait], purpose: str) -> list[Item | LaunchOrWait]:
        """Returns the items with the transfers of `purpose` bucketed, and compute between their launches and waits.

        For weights, both the items and the result are in reverse order.
        """
        result: list[Item | LaunchOrWait] = []
        buckets: dict[Hashable, list[Transfer]] = {}
        waiting, filled = Counter[Hashable](), Counter[Hashable]()  # for each bucket, the bytes held and those to send
        in_flight: deque[tuple[float, int, deque[Instruction | LaunchOrWait]]] = deque()
        free_at: dict[tuple[int, ...], float] = {}
        clock, held, allowed, mirrored = 0.0, 0, self.window, purpose == "weights"

        def advance(size: int, rest: deque[Instruction | LaunchOrWait]) -> None:
            nonlocal held
            while rest:
                result.append(item := rest.popleft())
                if isinstance(item, LaunchOrWait) and item.is_launch != mirrored:
                    axes = item.exchange.axes
                    free_at[axes] = max(clock, free_at.get(axes, 0.0)) + SLACK * self._seconds(item.exchange)
                    in_flight.append((free_at[axes], size, rest))
                    return
            held -= size

        def launch(members: list[Transfer]) -> None:
            sequence = _sequence(_merged(members))
            advance(sum(map(_bytes, members)), deque(reversed(sequence) if mirrored else sequence))

        def launch_bucket(key: Hashable) -> None:
            del waiting[key], filled[key]
            launch(buckets.pop(key))

        def wait_until_under(allowed: float) -> None:
            nonlocal clock
            # Buckets fill while others are in flight, so they get only part of the allowance.
            while held and waiting and 3 * waiting.total() > allowed:
                launch_bucket(waiting.most_common(1)[0][0])
            while in_flight and (held > allowed or in_flight[0][0] <= clock):
                done, size, rest = in_flight.popleft()
                clock = max(clock, done)
                advance(size, rest)

        def drain() -> None:
            for unfilled in list(buckets):
                launch_bucket(unfilled)
            wait_until_under(-1)

        read: set[int] = set()  # by the transfers so far
        remaining = sum(item.seconds for item in items if isinstance(item, Instruction))  # compute yet to come
        for item in items:
            if isinstance(item, CacheWeight) and item.outputs[0] in read:
                drain()  # a cached weight must exist before a transfer reads it
            if mirrored and isinstance(item, Exchange) and free_at.get(item.axes, 0.0) > clock + SLACK * remaining:
                wait_until_under(-1)  # gathers that would still be in flight would delay this collective
            if not (isinstance(item, Transfer) and item.exchanges[0].purpose == purpose):
                allowed = self.allowances.get(item, allowed)
                wait_until_under(allowed)
                result.append(item)
                seconds = item.seconds if isinstance(item, Instruction) else 0.0
                clock, remaining = clock + seconds, remaining - seconds
                continue
            held += _bytes(item)
            read.update(item.local[0][0].inputs if item.local[0] else [item.exchanges[0].entries[0].input])
            if self._is_small(item):
                # A gradient that stays in its bucket keeps all of it alive, also the entries that were only sliced.
                is_sliced = bool(self.allowances) and any(isinstance(step, LocalReshard) for step in item.local[-1])
                alike = ((exchange.kind, exchange.axes, exchange.dtype, exchange.once) for exchange in item.exchanges)
                key = is_sliced and not mirrored, *alike
                buckets.setdefault(key, []).append(item)
                first = _collectives(item)[0]
                filled[key] += first.bytes
                waiting[key] += _bytes(item)
                fixed = self._seconds(first, 1) + LAUNCHES_A_COLLECTIVE * first.overlap.launch_price
                if fixed <= LATENCY_FRACTION * self._seconds(first, filled[key]):
                    launch_bucket(key)
            else:
                launch([item])
            wait_until_under(allowed)
        drain()
        return result

    def expand(self, items: list[Item | LaunchOrWait]) -> list[Instruction]:
        """Returns the items as instructions, with a `Launch` and a `Wait` for each exchange."""
        instructions: list[Instruction] = []
        waits: dict[Exchange, Wait] = {}
        for item in items:
            if isinstance(item, Fusion):
                self.program.fusions.append(item)
                instructions += item.members
            elif isinstance(item, Instruction):
                instructions.append(replace(item) if isinstance(item, StoreResult) else item)
            elif isinstance(item, Exchange):
                instructions += self._launch_and_wait(item)
            elif isinstance(item, LaunchOrWait) and item.is_launch:
                start, waits[item.exchange] = self._launch_and_wait(item.exchange)
                instructions.append(start)
            else:
                assert isinstance(item, LaunchOrWait)
                instructions.append(waits.pop(item.exchange))
        return instructions

    def _launch_and_wait(self, exchange: Exchange) -> tuple[Launch, Wait]:
        program, entries = self.program, exchange.entries
        exchange = replace(exchange, seconds=self._seconds(exchange))
        inputs, outputs = tuple(entry.input for entry in entries), tuple(entry.output for entry in entries)
        if exchange.is_move:
            return self._launch_and_wait_of_move(exchange, inputs, outputs)
        packed, unpacked = (
            sum(entry.step.copied_before for entry in entries),
            sum(entry.step.copied_after for entry in entries),
        )
        size_in, size_out = (sum(program.registers[register].bytes for register in side) for side in (inputs, outputs))
        if len(entries) > 1:
            packed += size_in
            unpacked = size_out if exchange.kind == "all_gather" else 0
        sent = program.new_register(
            max(size_in, packed) if len(entries) == 1 else size_in, None if packed else inputs[0]
        )
        received = program.new_register(exchange.bytes if exchange.kind == "all_gather" else size_out)
        if not unpacked:
            for output in outputs:
                program.registers[output] = Register(program.registers[output].bytes, received)
        return (
            Launch(inputs, (sent, received), self.costs.copy(packed), exchange),
            Wait((sent, received), outputs, self.costs.copy(unpacked), exchange),
        )

    def _launch_and_wait_of_move(
        self, move: Exchange, inputs: tuple[int, ...], outputs: tuple[int, ...]
    ) -> tuple[Launch, Wait]:
        """Returns a move's launch and wait. Nothing is packed, so the inputs live until the wait."""
        program, arrives = self.program, move.kind != TO_HOST
        done, received = program.new_register(0), program.new_register(move.bytes * arrives)
        for output in outputs if arrives else ():
            program.registers[output] = Register(program.registers[output].bytes, received)
        return Launch(inputs, (done, received), 0.0, move), Wait((done, received, *inputs), outputs, 0.0, move)


def _merged(transfers: list[Transfer]) -> Transfer:
    if len(transfers) == 1:
        return transfers[0]
    local = [
        [instruction for part in parts for instruction in part]
        for parts in zip(*(transfer.local for transfer in transfers))
    ]
    exchanges = [
        replace(alike[0], entries=[entry for exchange in alike for entry in exchange.entries])
        for alike in zip(*(transfer.exchanges for transfer in transfers))
    ]
    return Transfer(local, exchanges)


def _sequence(transfer: Transfer) -> list[Instruction | LaunchOrWait]:
    sequence: list[Instruction | LaunchOrWait] = list(transfer.local[0])
    for exchange, after in zip(transfer.exchanges, transfer.local[1:]):
        sequence += [LaunchOrWait(exchange, True), LaunchOrWait(exchange, False), *after]
    return sequence
