"""Counts the kernels and collectives that the host launches, and the time by which that holds up the device."""

import functools
from collections.abc import Sequence

from autosolve.layout.steps import LAUNCHES_A_COLLECTIVE
from autosolve.program.instructions import Compute, ExpertPart, Instruction, Item, Launch, Program, Wait
from autosolve.space.expert_parallel import ExpertCall
from autosolve.space.strategies import Splitting, Strategy
from costmodels.kernels import Kernel, Loop, Matmul
from costmodels.model import CostModel

# In each step the hosts compare their programs, and then their batches or their outputs' gradients, and share the loss.
EXCHANGES_A_STEP = 3


def kernel_of(item: Item, program: Program) -> Kernel | None:
    """Returns the item's kernel, or `None` if it is a view or no operator."""
    if not isinstance(item, Compute):
        return None
    return item.splitting.kernel(item.splitting.sizes(item.strategy, program.mesh))


class Host:
    """The process that launches one program's instructions."""

    def __init__(self, program: Program, costs: CostModel) -> None:
        self._program, self._seconds_a_launch = program, program.framework.host_slowdown * costs.eager_seconds
        self._is_the_device = costs.device_type == "cpu"
        # These exchanges touch no GPU, whose host is ahead of it anyway.
        meets_others = self._is_the_device and costs.cluster.size > 1 and program.framework.is_own
        self.seconds_a_step = meets_others * EXCHANGES_A_STEP * costs.collective_latency
        self._fused = {member for fusion in program.fusions for member in fusion.members[:-1]}
        self._kernels_in = functools.cache(self._count_in)

    def launches(self, instructions: Sequence[Instruction]) -> int:
        count = 0
        for instruction in instructions:
            if instruction in self._fused or isinstance(instruction, Wait):
                continue
            if isinstance(instruction, Compute) and instruction.splitting.rule.flops:
                part = instruction.part if isinstance(instruction, ExpertPart) else ""
                count += self._kernels_in(instruction.splitting, instruction.strategy, part)
            elif isinstance(instruction, Launch):
                sent = instruction.exchange
                gathered = len(sent.entries) * (sent.purpose == "weights" and not sent.is_move)
                count += LAUNCHES_A_COLLECTIVE + gathered * self._program.framework.launches_a_gather
            else:
                count += instruction.seconds > 0
        return count

    def delay(self, instructions: Sequence[Instruction], device_seconds: float) -> float:
        """Returns the seconds for which the device waits for launches. A GPU's host runs ahead, so totals compete."""
        if not self._seconds_a_launch:
            return 0.0
        seconds = self._seconds_a_launch * self.launches(instructions)
        return seconds if self._is_the_device else max(0.0, seconds - device_seconds)

    def _count_in(self, splitting: Splitting, strategy: Strategy, part: str) -> int:
        program, framework = self._program, self._program.framework
        if part:
            work = ExpertCall(splitting, strategy, program.mesh, program.is_compiled or framework.fuses).work
            kernel: Kernel | None = Loop(1, tuple(kernel for kernel, _ in work.kernels(part)))
        else:
            kernel = splitting.kernel(splitting.sizes(strategy, program.mesh))
        return count_kernels(kernel, by_expert=bool(splitting.rule.experts) and not framework.groups_products)


def count_kernels(kernel: Kernel | None, by_expert: bool = False) -> int:
    if isinstance(kernel, Loop):
        return kernel.times * sum(count_kernels(part, by_expert) for part in kernel.kernels)
    return kernel.batch if by_expert and isinstance(kernel, Matmul) else int(kernel is not None)
