"""Tells whether two captures in one process recorded the same computation."""

import hashlib
from collections.abc import Hashable

import torch
from torch import fx

from autosolve import trees
from autosolve.capture.graph import JointGraph, Source


def content_of(tensor: torch.Tensor) -> bytes:
    data = tensor.new_empty(tensor.shape, device="cpu").copy_(tensor.detach()).view(-1).view(torch.uint8)
    return hashlib.sha256(data.numpy().data).digest()


def digest_of(graph: JointGraph) -> Hashable:
    sources = {source.node: source for source in graph.sources}
    numbers: dict[fx.Node, int] = {}
    calls: dict[object, int] = {}
    lines: list[object] = []
    for node in graph.graph.nodes:
        if node in sources and not node.users:
            continue
        numbers[node] = len(numbers)
        if node in sources:
            lines.append(_source_line(sources[node]))
        elif call := node.meta.get("call"):
            if call not in calls:
                calls[call] = len(calls)
                lines.append((id(call.target), call.arguments, call.inputs))
            lines.append(
                (calls[call], node.meta["scope"].path, [numbers[operand] for operand in node.meta["operands"]])
            )
        elif node.op == "call_function":
            lines.append(node.args[1])
    lines.append({name: numbers[node] for name, node in graph.outputs.items()})
    for ends in (graph.gradients, graph.updates):
        lines.append(
            [(source.kind, source.name, source in graph.rebound, numbers[node]) for source, node in ends.items()]
        )
    lines.append((graph.inputs, sorted(graph.differentiable)))
    return hashlib.sha256(repr(lines).encode()).digest(), trees.describe(graph.template, id)


def _source_line(source: Source) -> object:
    literal = source.node.meta.get("value")
    which = id(source.constant) if literal is None else content_of(literal)
    return source.kind, source.name, source.dtype, source.node.meta["spec"], which
