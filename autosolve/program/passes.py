"""Passes from a draft to a program: bucket small transfers, overlap transfers with compute, drop needless copies."""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import replace

from autosolve.program.emission import Draft, Item
from autosolve.program.instructions import Exchange, Finish, Instruction, Program, Register, Start, Store, Transfer
from costmodels.model import CostModel

# A bucket is full when latency is no more than this share of its time.
LATENCY_SHARE = 0.1
# A transfer is given this many times its predicted time before anything waits for it.
SLACK = 1.5


def default_window(draft: Draft) -> int:
    """Bytes of transfers to have in flight if memory allows: a few of the largest, as of one block in many."""
    sizes = [_bytes(item) for item in (*draft.forward, *draft.backward) if isinstance(item, Transfer)]
    return max(2 * max(sizes, default=0), sum(sizes) // 32)


def finish(draft: Draft, costs: CostModel, window: int) -> Program:
    """`window` bounds the bytes of transfers that are in flight or wait in a bucket. The draft is not changed."""
    program = replace(draft.program, registers=list(draft.program.registers))
    scheduler = _Scheduler(program, costs, window)
    # Fetching a weight early is the mirror image of finishing a gradient late.
    program.forward = scheduler.expand(scheduler.overlap(draft.forward[::-1], "weights")[::-1])
    backward = scheduler.overlap(draft.backward[::-1], "weights")[::-1]
    program.backward = scheduler.expand(scheduler.overlap(backward, "gradients"))
    _settle_ownership(program, costs)
    return program


def _bytes(transfer: Transfer) -> int:
    return max(exchange.bytes for exchange in transfer.exchanges)


class _Half:
    """The launch of an exchange, or the wait for it."""

    def __init__(self, exchange: Exchange, launches: bool) -> None:
        self.exchange, self.launches = exchange, launches


class _Scheduler:
    def __init__(self, program: Program, costs: CostModel, window: int) -> None:
        self.program, self.costs, self.window = program, costs, window

    def _seconds(self, exchange: Exchange) -> float:
        return self.costs.collective(exchange.kind, exchange.axes, exchange.bytes)

    def _latency(self, exchange: Exchange) -> float:
        return self.costs.collective(exchange.kind, exchange.axes, exchange.dtype.itemsize)

    def _bucket(self, items: list[Item | _Half], purpose: str) -> Iterator[Item | _Half]:
        """A small transfer joins later ones of its kind if packing it costs less than the latency that it saves."""
        open_buckets: dict[Hashable, list[Transfer]] = {}
        for item in items:
            if not (isinstance(item, Transfer) and item.exchanges[0].purpose == purpose) or not all(
                exchange.kind != "all_to_all" and self.costs.copy(exchange.bytes) < self._latency(exchange)
                for exchange in item.exchanges
            ):
                yield item
                continue
            key = tuple((exchange.kind, exchange.axes, exchange.dtype) for exchange in item.exchanges)
            members = open_buckets.setdefault(key, [])
            members.append(item)
            first, size = item.exchanges[0], sum(map(_bytes, members))
            if 2 * size >= self.window or self._latency(first) <= LATENCY_SHARE * self.costs.collective(
                *key[0][:2], size
            ):
                yield _merged(open_buckets.pop(key))
        yield from map(_merged, open_buckets.values())

    def overlap(self, items: list[Item] | list[Item | _Half], purpose: str) -> list[Item | _Half]:
        """Puts compute between the halves of each transfer of `purpose`. Weights come, and leave, in reverse order."""
        result: list[Item | _Half] = []
        in_flight: deque[tuple[float, int, deque[Instruction | _Half]]] = deque()
        clock = 0.0
        free_at: dict[tuple[int, ...], float] = {}
        mirrored = purpose == "weights"

        def advance(size: int, rest: deque[Instruction | _Half]) -> None:
            while rest:
                result.append(item := rest.popleft())
                if isinstance(item, _Half) and item.launches != mirrored:
                    axes = item.exchange.axes
                    free_at[axes] = max(clock, free_at.get(axes, 0.0)) + SLACK * self._seconds(item.exchange)
                    in_flight.append((free_at[axes], size, rest))
                    return

        def drain(allowed: float) -> None:
            nonlocal clock
            while in_flight and (in_flight[0][0] <= clock or sum(size for _, size, _ in in_flight) > allowed):
                done, size, rest = in_flight.popleft()
                clock = max(clock, done)
                advance(size, rest)

        for item in self._bucket(list(items), purpose):
            if isinstance(item, Transfer) and item.exchanges[0].purpose == purpose:
                sequence = _sequence(item)
                advance(_bytes(item), deque(reversed(sequence) if mirrored else sequence))
            else:
                result.append(item)
                clock += item.seconds if isinstance(item, Instruction) else 0.0
            if in_flight:
                drain(self.window)
        drain(-math.inf)
        return result

    def expand(self, items: list[Item | _Half]) -> list[Instruction]:
        instructions: list[Instruction] = []
        waits: dict[Exchange, Finish] = {}
        for item in items:
            if isinstance(item, Instruction):
                instructions.append(replace(item) if isinstance(item, Store) else item)
            elif isinstance(item, Exchange):
                instructions += self._halves(item)
            elif isinstance(item, _Half) and item.launches:
                start, waits[item.exchange] = self._halves(item.exchange)
                instructions.append(start)
            else:
                assert isinstance(item, _Half)
                instructions.append(waits.pop(item.exchange))
        return instructions

    def _halves(self, exchange: Exchange) -> tuple[Start, Finish]:
        program, pieces = self.program, exchange.pieces
        exchange = replace(exchange, seconds=self._seconds(exchange))
        inputs, outputs = tuple(piece.input for piece in pieces), tuple(piece.output for piece in pieces)
        packed, unpacked = sum(p.step.copied_before for p in pieces), sum(p.step.copied_after for p in pieces)
        size_in, size_out = (sum(program.registers[r].bytes for r in side) for side in (inputs, outputs))
        if len(pieces) > 1:
            packed += size_in
            unpacked = size_out if exchange.kind == "all_gather" else 0
        sent = program.new_register(
            max(size_in, packed) if len(pieces) == 1 else size_in, None if packed else inputs[0]
        )
        received = program.new_register(exchange.bytes if exchange.kind == "all_gather" else size_out)
        if not unpacked:
            for output in outputs:
                program.registers[output] = Register(program.registers[output].bytes, received)
        return (
            Start(inputs, (sent, received), self.costs.copy(packed), exchange),
            Finish((sent, received), outputs, self.costs.copy(unpacked), exchange),
        )


def _merged(transfers: list[Transfer]) -> Transfer:
    local = [[one for part in parts for one in part] for parts in zip(*(transfer.local for transfer in transfers))]
    exchanges = [
        replace(alike[0], pieces=[piece for exchange in alike for piece in exchange.pieces])
        for alike in zip(*(transfer.exchanges for transfer in transfers))
    ]
    return Transfer(local, exchanges)


def _sequence(transfer: Transfer) -> list[Instruction | _Half]:
    sequence: list[Instruction | _Half] = list(transfer.local[0])
    for exchange, after in zip(transfer.exchanges, transfer.local[1:]):
        sequence += [_Half(exchange, True), _Half(exchange, False), *after]
    return sequence


def owner(program: Program, register: int) -> int:
    """The register that allocated this one's memory."""
    while (storage := program.registers[register].storage) != register:
        register = storage
    return register


def _settle_ownership(program: Program, costs: CostModel) -> None:
    """An all-reduce may overwrite, and a gradient may keep, only memory that nothing else will look at."""
    instructions = [*program.forward, *program.backward]
    registers = program.registers
    # The results of one bucket lie side by side in its buffer, and each is its own as far as others are concerned.
    separate = {r for i in instructions if isinstance(i, Finish) and len(i.outputs) > 1 for r in i.outputs}
    separate |= {i.outputs[1] for i in instructions if isinstance(i, Start)}

    def memory_of(register: int) -> int:
        while register not in separate and (storage := registers[register].storage) != register:
            register = storage
        return register

    last_read = {memory_of(r): i for i in instructions if not isinstance(i, Finish) for r in i.inputs}
    foreign = {end.register for operation, end in program.ends.items() if operation.kind == "source"}
    in_flight: dict[Exchange, set[int]] = {}
    for instruction in instructions:
        if isinstance(instruction, Finish):
            del in_flight[instruction.exchange]
        if not isinstance(instruction, Start | Store):
            continue
        memory = memory_of(instruction.inputs[0])
        is_free = last_read[memory] is instruction and not any(memory in s for s in (foreign, *in_flight.values()))
        if isinstance(instruction, Store):
            size = registers[instruction.inputs[0]].bytes
            is_own = is_free and registers[memory].bytes == size
            instruction.copies = memory in foreign if instruction.end.kind == "output" else not is_own
            if instruction.copies:
                instruction.seconds = costs.copy(size)
                registers[instruction.outputs[0]] = Register(size, instruction.outputs[0])
            else:
                foreign.add(memory)
            continue
        exchange, (sent, received) = instruction.exchange, instruction.outputs
        in_flight[exchange] = set(map(memory_of, instruction.inputs))
        if exchange.kind == "all_reduce":
            exchange.in_place = is_free or len(exchange.pieces) > 1
            if exchange.in_place or registers[sent].storage == sent:
                registers[received] = Register(registers[received].bytes, sent)
            else:
                instruction.seconds += costs.copy(exchange.bytes)
