"""Walks a program for its step time and its peak memory, the optimizer's step included."""

from dataclasses import dataclass

from autosolve.program.instructions import Compute, Exchange, Finish, Program, Start
from autosolve.program.passes import owner
from autosolve.space.optimizers import Optimizer
from costmodels.model import CostModel
from costmodels.timeline import Task, simulate

MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations")


@dataclass(frozen=True)
class Simulation:
    seconds: dict[str, float]  # "compute", "copies", "communication" (what nothing hides) and "optimizer"
    bytes: dict[str, int]  # at the peak, by `MEMORY_PARTS`

    @property
    def step_time(self) -> float:
        return sum(self.seconds.values())

    @property
    def peak_memory(self) -> int:
        return sum(self.bytes.values())


def simulate_program(program: Program, costs: CostModel, optimizer: Optimizer | None) -> Simulation:
    trained = [
        program.registers[end.register].bytes
        for operation, end in program.ends.items()
        if operation.kind == "gradient" and operation.source and operation.source.kind == "parameter"
    ]
    seconds = _time(program, costs)
    seconds["optimizer"] = sum(optimizer.seconds(costs, size) for size in trained) if optimizer else 0.0
    state = scratch = 0
    if optimizer:
        state = optimizer.states * sum(trained)
        # On a GPU torch steps all parameters at once; on a CPU one at a time, while the last one's result still lives.
        on_cpu = max((2 * size + before for before, size in zip([0, *trained], trained)), default=0)
        scratch = optimizer.temporaries * (on_cpu if costs.device_type == "cpu" else sum(trained))
    return Simulation(seconds, _peak(program, state, scratch))


def _time(program: Program, costs: CostModel) -> dict[str, float]:
    # A CPU rank's collectives take turns with its kernels on the same core.
    core = ("core",) if costs.device_type == "cpu" else ()
    tasks: list[Task] = []
    launched: dict[Exchange, int] = {}
    busy = {"compute": 0.0, "copies": 0.0}
    pending, after = 0.0, tuple[int, ...]()
    for instruction in (*program.forward, *program.backward):
        if isinstance(instruction, Finish):
            tasks.append(Task("compute", pending, after, core))
            pending, after = 0.0, (launched[instruction.exchange],)
        pending += instruction.seconds
        busy["compute" if isinstance(instruction, Compute) else "copies"] += instruction.seconds
        if isinstance(instruction, Start):
            exchange = instruction.exchange
            tasks.append(Task("compute", pending, after, core))
            pending, after, launched[exchange] = 0.0, (), len(tasks)
            tasks.append(
                Task(str(exchange.axes), exchange.seconds, (len(tasks) - 1,), core or (costs.medium(exchange.axes),))
            )
    tasks.append(Task("compute", pending, after, core))
    waiting = max(0.0, simulate(tasks).seconds - busy["compute"] - busy["copies"]) if launched else 0.0
    return {"compute": float(busy["compute"]), "copies": float(busy["copies"]), "communication": float(waiting)}


def _peak(program: Program, optimizer_state: int, optimizer_scratch: int) -> dict[str, int]:
    """Gradients exist from when they are made, as after `zero_grad()`. Outputs are held until backward has ended."""
    instructions = [*program.forward, *program.backward]
    owners = [owner(program, register) for register in range(len(program.registers))]
    end = len(instructions)
    born = {r: time for time, instruction in enumerate(instructions) for r in instruction.outputs if owners[r] == r}
    dies = {
        owners[r]: t for t, instruction in enumerate(instructions) for r in (*instruction.inputs, *instruction.outputs)
    }
    parts: dict[int, str] = {}
    for operation, (register, _) in program.ends.items():
        kind = operation.source.kind if operation.source else "output"
        if operation.kind == "source":
            born[register] = len(program.forward) if kind == "tangent" else 0
        if kind in ("parameter", "buffer") and operation.kind != "update":
            parts[owners[register]] = "weights" if operation.kind == "source" else "gradients"
        last = len(program.forward) if operation.kind == "update" else end - (kind in ("output", "tangent"))
        dies[owners[register]] = max(last, dies.get(owners[register], 0))
    change = [0] * (end + 2)
    for register, time in born.items():
        change[time] += program.registers[register].bytes
        change[max(time, dies[register]) + 1] -= program.registers[register].bytes
    change[end] += optimizer_scratch
    live = highest = when = 0
    for time in range(end + 1):
        live += change[time]
        if live > highest:
            highest, when = live, time
    found = dict.fromkeys(MEMORY_PARTS, 0) | {"optimizer": optimizer_state + optimizer_scratch * (when == end)}
    for register, time in born.items():
        if time <= when <= max(time, dies[register]):
            found[parts.get(register, "activations")] += program.registers[register].bytes
    return found
