"""Operators that work element by element, and those that fill a new tensor."""

import math

import torch

from autosolve.capture import Call
from autosolve.rules.rule import Rule, dims, make_rule
from autosolve.rules.table import rule_for

aten = torch.ops.aten


def _linear_operands(call: Call) -> tuple[tuple[int, ...], ...]:
    op = getattr(call.target, "overloadpacket", None)
    each = tuple((index,) for index in range(len(call.inputs)))
    factor = call.arguments.get("other")
    if isinstance(factor, int | float) and not (math.isfinite(factor) and factor):
        return ()  # infinite partial sums of both signs would add up to NaN
    if op in (aten.add, aten.sub):
        # Adding a number to every partial sum would add it once for each shard.
        return ((0, 1),) if len(call.inputs) == 2 else ()
    if op in (aten.mul, aten.neg, aten.clone, aten._to_copy):
        return each
    if op is aten.div and call.arguments.get("rounding_mode") is None and call.operand("self"):
        return each[:1]
    return ()


@rule_for(aten._to_copy.default, aten.clone.default, aten.native_dropout, aten.native_dropout_backward.default)
def pointwise(call: Call) -> Rule:
    sketches = [dims(len(spec.shape)) if spec else None for spec in (*call.inputs, *call.outputs)]
    count = len(call.inputs)
    return make_rule(call, sketches[:count], sketches[count:], linear=_linear_operands(call))  # type: ignore[arg-type]


@rule_for(aten.full.default, aten.rand.default, aten.randn.default)
def fill(call: Call) -> Rule:
    names = dims(len(call.arguments["size"]))
    return make_rule(call, [], [names], shapes={"size": names})
