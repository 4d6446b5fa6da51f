"""Walks a program for its step time and its peak memory, the optimizer's step included."""

from dataclasses import dataclass

from autosolve.program.instructions import Compute, Exchange, Finish, Program, Start
from autosolve.program.memory import Lifetimes
from autosolve.space.optimizers import Optimizer
from costmodels.model import CostModel
from costmodels.timeline import Task, simulate


@dataclass(frozen=True)
class Simulation:
    seconds: dict[str, float]  # "compute", "copies", "communication" (what nothing hides) and "optimizer"
    bytes: dict[str, int]  # at the peak: "weights", "gradients", "optimizer" and "activations"
    optimizer_state: int

    @property
    def step_time(self) -> float:
        return sum(self.seconds.values())

    @property
    def peak_memory(self) -> int:
        return sum(self.bytes.values())


def simulate_program(program: Program, costs: CostModel, optimizer: Optimizer | None) -> Simulation:
    trained = [
        program.registers[end.register].bytes for operation, end in program.ends.items() if operation.is_weight_gradient
    ]
    seconds = _time(program, costs)
    seconds["optimizer"] = sum(optimizer.seconds(costs, size) for size in trained) if optimizer else 0.0
    state = scratch = 0
    if optimizer:
        state = optimizer.states * sum(trained)
        # On a GPU torch steps all parameters at once; on a CPU one at a time, while the last one's result still lives.
        on_cpu = max((2 * size + before for before, size in zip([0, *trained], trained)), default=0)
        scratch = optimizer.temporaries * (on_cpu if costs.device_type == "cpu" else sum(trained))
    return Simulation(seconds, _peak(program, state, scratch), state)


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
    lifetimes = Lifetimes(program)
    profile = lifetimes.profile()
    profile[-1] += optimizer_scratch
    when = profile.index(max(profile))
    return lifetimes.parts_at(when) | {"optimizer": optimizer_state + optimizer_scratch * (when == lifetimes.end)}
