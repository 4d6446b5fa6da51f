"""Which memory is live at each instruction of a program."""

import itertools

from autosolve.program.instructions import Compute, Program


class Lifetimes:
    """Time counts instructions, and one more tick at the end stands for the optimizer's step.

    Gradients exist from when they are made, as after `zero_grad()`. Outputs are held until backward has ended.
    """

    def __init__(self, program: Program) -> None:
        instructions = [*program.forward, *program.backward]
        self.registers, self.end = program.registers, len(instructions)
        owners = [self._owner(register) for register in range(len(program.registers))]
        self.born = {r: time for time, one in enumerate(instructions) for r in one.outputs if owners[r] == r}
        self.dies = {owners[r]: time for time, one in enumerate(instructions) for r in (*one.inputs, *one.outputs)}
        self.scratch = [one.scratch if isinstance(one, Compute) else 0 for one in instructions] + [0]
        self.parts: dict[int, str] = {}
        for operation, (register, _) in program.ends.items():
            kind = operation.source.kind if operation.source else "output"
            if operation.kind == "source":
                self.born[owners[register]] = len(program.forward) if kind == "tangent" else 0
            if kind in ("parameter", "buffer") and operation.kind != "update":
                self.parts[owners[register]] = "weights" if operation.kind == "source" else "gradients"
            last = len(program.forward) if operation.kind == "update" else self.end - (kind in ("output", "tangent"))
            self.dies[owners[register]] = max(last, self.dies.get(owners[register], 0), self.born[owners[register]])

    def _owner(self, register: int) -> int:
        while (storage := self.registers[register].storage) != register:
            register = storage
        return register

    def profile(self) -> list[int]:
        """Live bytes at each time."""
        change = [0] * (self.end + 2)
        for register, time in self.born.items():
            change[time] += self.registers[register].bytes
            change[self.dies[register] + 1] -= self.registers[register].bytes
        return [live + scratch for live, scratch in zip(itertools.accumulate(change), self.scratch)]

    def parts_at(self, when: int) -> dict[str, int]:
        found = {"weights": 0, "gradients": 0, "optimizer": 0, "activations": self.scratch[when]}
        for register, time in self.born.items():
            if time <= when <= self.dies[register]:
                found[self.parts.get(register, "activations")] += self.registers[register].bytes
        return found
