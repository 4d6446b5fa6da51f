"""Lets an elementwise operator write its result over an operand that nothing reads again.

That saves an allocation and a pass through the cache.
"""

from collections.abc import Callable
from typing import Any

import torch

from autosolve.primitives import norms
from autosolve.program.instructions import Compute, Instruction
from autosolve.torch_internals import OpOverload

aten = torch.ops.aten

# For each operator, its form that takes the place to write to, and that argument's name.
WRITING_FORMS: dict[Callable[..., Any], tuple[OpOverload, str]] = {
    **{op.Tensor: (op.out, "out") for op in (aten.add, aten.sub, aten.mul, aten.div)},
    **{op.Scalar: (op.out, "out") for op in (aten.mul, aten.div)},
    **{op.default: (op.out, "out") for op in (aten.neg, aten.tanh, aten.silu, aten.gelu)},
    **{
        op.default: (op.grad_input, "grad_input")
        for op in (aten.threshold_backward, aten.tanh_backward, aten.silu_backward, aten.gelu_backward)
    },
}


def keeps_apart(instruction: Instruction) -> bool:
    """Whether all memory that it shares between operands and results is declared, as a view's is."""
    if not isinstance(instruction, Compute):
        return True
    call = instruction.splitting.call
    if isinstance(call.target, OpOverload):
        return call.target.namespace == "aten" and "unsafe" not in call.name
    return call.target.__module__ == norms.__name__


def operands_like_result(compute: Compute) -> list[int]:
    call = compute.splitting.call
    if call.target not in WRITING_FORMS or not call.outputs[0] or not call.outputs[0].dtype.is_floating_point:
        return []
    return [index for index, spec in enumerate(call.inputs) if spec == call.outputs[0]]
