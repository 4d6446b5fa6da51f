"""Simulates a program for its step time and its peak memory, the optimizer's step included."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autosolve.program.collectives import waiting_seconds
from autosolve.program.instructions import Compute, Exchange, Instruction, Launch, Program, StoreResult, Wait
from autosolve.program.launches import Host
from autosolve.program.peaks import peak_of
from autosolve.program.schedules import ScheduleAction
from autosolve.space.dataflow import Phase
from autosolve.space.extra_memory import NO_EXTRA_MEMORY, ExtraMemory
from autosolve.space.offload import FROM_DISK, Shard, adding_seconds
from autosolve.space.optimizers import Optimizer
from costmodels.model import CostModel
from costmodels.timeline import Task, simulate


class ActionKind(NamedTuple):
    """A phase, and whether it is for a mesh's first micro-batch or its last, which do more than the others."""

    phase: Phase
    is_first: bool
    is_last: bool


class SimulationInputs(NamedTuple):
    """The program and the figures that were simulated, from which a report draws the timeline."""

    program: Program
    costs: CostModel
    state: int  # the optimizer's bytes on the device
    scratch: int  # and those that it uses only while it steps
    extra: ExtraMemory


@dataclass(frozen=True)
class Simulation:
    """The predicted time and memory of one mesh's step."""

    seconds: dict[str, float]  # "compute", "copies", "communication" (the exposed part) and "optimizer"
    bytes: dict[str, int]  # at the peak: "weights", "gradients", "optimizer" and "activations"
    non_register_bytes: int  # of optimizer state, other micro-batches and messages
    action_seconds: dict[ActionKind, float]
    inputs: SimulationInputs | None = field(default=None, compare=False, repr=False)  # none for measured figures
    # Under offload `seconds` also has "host transfers" (the exposed part) and, on NVMe, "disk".
    host_memory: int = 0
    disk_space: int = 0
    swap_seconds: float = 0.0  # the part of "disk" that belongs to the optimizer's step
    # What accumulating gradients over calls adds to the peak and to `host_memory`, if the plan leaves room for it.
    accumulation: int = 0
    host_accumulation: int = 0
    launch_delay: float = 0.0  # the part of "compute" in which the device waits for the host to launch more

    @property
    def update_seconds(self) -> float:
        """Returns the seconds of the optimizer's step, which follows the last action."""
        return self.seconds["optimizer"] + self.swap_seconds

    @property
    def step_time(self) -> float:
        return sum(self.seconds.values())

    @property
    def peak_memory(self) -> int:
        return sum(self.bytes.values())

    @property
    def needed_memory(self) -> int:
        """Returns the bytes that must be under the device's limit."""
        return self.peak_memory + self.accumulation

    @property
    def needed_host_memory(self) -> int:
        return self.host_memory + self.host_accumulation


def kinds_of_actions(actions: Sequence[ScheduleAction]) -> Iterator[ActionKind]:
    first, last = min(action.micro_batch for action in actions), max(action.micro_batch for action in actions)
    return (ActionKind(phase, micro_batch == first, micro_batch == last) for micro_batch, phase in actions)


def instructions_of(program: Program, kinds: Sequence[ActionKind]) -> dict[ActionKind, list[Instruction]]:
    """Returns the instructions that an action of each kind runs."""
    first, last = program.once() if any(not (kind.is_first and kind.is_last) for kind in kinds) else ((), ())
    return {
        kind: [
            instruction
            for instruction in program.phases.get(kind.phase, ())
            if (kind.is_first or instruction not in first) and (kind.is_last or instruction not in last)
        ]
        for kind in kinds
    }


def simulate_program(
    program: Program,
    costs: CostModel,
    optimizer: Optimizer | None,
    actions: Sequence[ScheduleAction] = (),
    extra: ExtraMemory = NO_EXTRA_MEMORY,
) -> Simulation:
    """Simulates a mesh that runs `actions` without ever waiting for another, or by default one pass under autograd."""
    counts = Counter(
        kinds_of_actions(actions) if actions else (ActionKind(phase, True, True) for phase in program.phases)
    )
    if program.offload:
        return _simulate_offloaded(program, costs, optimizer, actions, extra, counts)
    runs = {kind: tuple(instructions) for kind, instructions in instructions_of(program, list(counts)).items()}
    distinct = {run: _seconds_by_part(list(run), costs) for run in set(runs.values())}
    host = Host(program, costs)
    by_run = {run: host.delay(run, sum(by_part.values())) for run, by_part in distinct.items()}
    delays = {kind: by_run[run] + (index == 0) * host.seconds_a_step for index, (kind, run) in enumerate(runs.items())}
    parts = {kind: distinct[run] | {"compute": distinct[run]["compute"] + delays[kind]} for kind, run in runs.items()}
    seconds = {
        name: float(sum(count * parts[kind][name] for kind, count in counts.items()))
        for name in ("compute", "copies", "communication")
    }
    trained = [
        program.registers[terminal.register].bytes
        for operation, terminal in program.terminals.items()
        if operation.is_weight_gradient
    ]
    seconds["optimizer"] = sum(optimizer.seconds(costs, size) for size in trained) if optimizer else 0.0
    state = scratch = 0
    if optimizer:
        state = optimizer.states * sum(trained)
        # On a GPU torch steps all parameters at once; on a CPU one at a time, while the last one's result still lives.
        on_cpu = max((2 * size + before for before, size in zip([0, *trained], trained)), default=0)
        scratch = optimizer.temporaries * (on_cpu if costs.device_type == "cpu" else sum(trained))
    peak = peak_of(program, actions, extra, state, scratch)
    inputs = SimulationInputs(program, costs, state, scratch, extra)
    action_seconds = {kind: sum(by_part.values()) for kind, by_part in parts.items()}
    return Simulation(
        seconds,
        peak.parts,
        state + peak.extra_bytes,
        action_seconds,
        inputs,
        accumulation=peak.accumulation,
        launch_delay=sum(count * delays[kind] for kind, count in counts.items()),
    )


def tasks_of(instructions: list[Instruction], costs: CostModel) -> tuple[list[Task], list[int]]:
    """Returns the instructions as tasks on streams, and for each instruction the index of its compute task."""
    # A CPU rank's moves, and its collectives inside a machine, share one core with its kernels.
    core = ("core",) if costs.device_type == "cpu" else ()
    tasks: list[Task] = []
    launched: dict[Exchange, int] = {}
    task_indices = []
    pending, after = 0.0, tuple[int, ...]()
    for instruction in instructions:
        if isinstance(instruction, Wait):
            tasks.append(Task("compute", pending, after, core))
            pending, after = 0.0, (launched[instruction.exchange],)
        pending += instruction.seconds
        task_indices.append(len(tasks))
        if isinstance(instruction, Launch):
            exchange = instruction.exchange
            tasks.append(Task("compute", pending, after, core))
            pending, after, launched[exchange] = 0.0, (), len(tasks)
            # Each direction of the host link is a stream to itself.
            stream = exchange.kind if exchange.is_move else str(exchange.axes)
            media = core
            if not exchange.is_move and costs.can_overlap(exchange.axes):
                media, pending = (
                    (costs.medium(exchange.axes),),
                    min(costs.core_seconds(exchange.bytes), exchange.seconds),
                )
            tasks.append(Task(stream, exchange.seconds, (len(tasks) - 1,), media))
    tasks.append(Task("compute", pending, after, core))
    return tasks, task_indices


def _simulate_offloaded(
    program: Program,
    costs: CostModel,
    optimizer: Optimizer | None,
    actions: Sequence[ScheduleAction],
    extra: ExtraMemory,
    counts: Counter[ActionKind],
) -> Simulation:
    offload, last = program.offload, program.once()[1]
    seconds = dict.fromkeys(("compute", "copies", "communication", "host transfers", "disk", "optimizer"), 0.0)
    action_seconds, launcher, launch_delay = {}, Host(program, costs), 0.0
    for index, (kind, instructions) in enumerate(instructions_of(program, list(counts)).items()):
        # The host link and the disk are each charged what their moves add to the action's time.
        without_moves = [
            instruction
            for instruction in instructions
            if not (isinstance(instruction, Launch | Wait) and instruction.exchange.is_move)
        ]
        without_disk = [
            instruction
            for instruction in instructions
            if not (isinstance(instruction, Launch | Wait) and instruction.exchange.kind == FROM_DISK)
        ]
        parts = _seconds_by_part(without_moves, costs)
        with_moves = {"host transfers": without_disk}
        if len(instructions) > len(without_disk):
            with_moves["disk"] = instructions
        for name, included in with_moves.items():
            parts[name] = max(0.0, sum(_seconds_by_part(included, costs).values()) - sum(parts.values()))
        delay = launcher.delay(instructions, sum(parts.values())) + (index == 0) * launcher.seconds_a_step
        parts["compute"] += delay
        launch_delay += counts[kind] * delay
        added = (
            instruction
            for instruction in instructions
            if isinstance(instruction, StoreResult)
            and instruction.terminal.is_weight_gradient
            and instruction not in last
        )
        for instruction in () if kind.is_first else added:
            parts["host transfers"] += adding_seconds(costs, program.registers[instruction.outputs[0]].bytes)
        action_seconds[kind] = sum(parts.values())
        for name, part in parts.items():
            seconds[name] += counts[kind] * part
    shards = list(_shards(program))
    steps = [offload.step_seconds(costs, optimizer, shard) for shard in shards]
    seconds["optimizer"], swap_seconds = float(sum(host for host, _ in steps)), float(sum(disk for _, disk in steps))
    seconds["disk"] += swap_seconds
    if not (offload.on_disk or offload.reads_disk):
        del seconds["disk"]
    peak, inputs = peak_of(program, actions, extra, 0, 0), SimulationInputs(program, costs, 0, 0, extra)
    of_pass = of_call = 0  # the bytes of gradients that wait on the host to be added
    if not offload.on_disk:  # DeepSpeed, which runs those plans, adds each gradient as it arrives
        of_pass = sum(program.registers[register].bytes for register in program.summed) if extra.batch_bytes else 0
        of_call = _unadded_bytes(program, bool(actions)) if extra.accumulation else 0
    host, disk = offload.total_held(optimizer, shards, of_pass)
    growth = offload.total_held(optimizer, shards, of_pass + of_call)[0] - host
    return Simulation(
        seconds,
        peak.parts,
        peak.extra_bytes,
        action_seconds,
        inputs,
        host,
        disk,
        swap_seconds,
        peak.accumulation,
        growth,
        launch_delay,
    )


def _unadded_bytes(program: Program, is_scheduled: bool) -> int:
    """Returns the most bytes of new gradients that wait to be added to those of earlier calls."""
    sizes = [
        program.registers[instruction.outputs[0]].bytes
        if isinstance(instruction, StoreResult) and instruction.terminal.is_weight_gradient
        else 0
        for instruction in program.backward
    ]
    by_segment = (sum(sizes[span.start : span.stop]) for span in program.backward_segments())
    return sum(sizes) if is_scheduled else max(by_segment, default=0)


def _shards(program: Program) -> Iterator[Shard]:
    trained = {operation.label for operation in program.terminals if operation.is_weight_gradient}
    for operation, terminal in program.terminals.items():
        if operation.is_parameter and operation.source:
            size = program.registers[terminal.register].bytes
            computed = size // operation.source.dtype.itemsize * operation.tensor.spec.dtype.itemsize
            yield Shard(size, size * (operation.label in trained), computed)


def _seconds_by_part(instructions: list[Instruction], costs: CostModel) -> dict[str, float]:
    tasks, busy = tasks_of(instructions, costs)[0], {"compute": 0.0, "copies": 0.0}
    for instruction in instructions:
        busy["compute" if isinstance(instruction, Compute) else "copies"] += instruction.seconds
    waiting = max(0.0, simulate(tasks).seconds - busy["compute"] - busy["copies"]) if len(tasks) > 1 else 0.0
    in_attention = sum(waiting_seconds(instruction, costs) for instruction in instructions)
    busy["compute"], waiting = busy["compute"] - in_attention, waiting + in_attention
    return {"compute": float(busy["compute"]), "copies": float(busy["copies"]), "communication": float(waiting)}
