"""Finds repeated blocks, so that the same operation in each can share one variable.

Sharing only restricts the choice: whatever is found here, the plan computes the same function.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable

from autosolve.capture import Scope
from autosolve.space.dataflow import Block, Operation

# Neighbours with one matrix each do best when split differently, by columns and then by rows.
MIN_MATRICES = 2


def family(path: str) -> str:
    """`layers.3.mlp` is of the family `layers.*.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])|(?<=[A-Za-z_])\d+$", "*", path)


def group_operations(operations: list[Operation]) -> list[Block]:
    """Sets each operation's `group` and `block`, and returns the blocks in the order in which they run."""
    ancestors = _candidate_ancestors(operations)
    members: dict[Scope, list[Operation]] = defaultdict(list)
    for operation in operations:
        if operation.kind != "output":
            for scope in ancestors[operation.scope]:
                members[scope].append(operation)

    kinds: dict[Hashable, int] = {}
    blocks: dict[Scope, Block] = {}
    groups: dict[Hashable, int] = {}
    # Outermost first. What is inside a block that is like no other may still hold smaller ones.
    for depth in range(max(map(len, ancestors.values()), default=0)):
        level = [s for s in members if len(ancestors[s]) == depth + 1 and not any(a in blocks for a in ancestors[s])]
        # A small block shares nothing, but can be recomputed if it has an inside.
        shapes = {
            scope: _shape(scope, members[scope]) if matrices >= MIN_MATRICES else scope
            for scope in level
            if (matrices := _matrices(members[scope])) >= MIN_MATRICES
            or (matrices and any(operation.scope is not scope for operation in members[scope]))
        }
        counts, families = Counter(shapes.values()), Counter(family(scope.path) for scope in shapes)
        parents = {
            ancestors[s][-2]
            for s in members
            if len(ancestors[s]) == depth + 2 and _matrices(members[s]) >= MIN_MATRICES
        }
        for scope, shape in shapes.items():
            if counts[shape] > 1 or (families[family(scope.path)] > 1 and scope not in parents):
                blocks[scope] = block = Block(scope.path, kinds.setdefault(shape, len(kinds)))
                for place, operation in enumerate(members[scope]):
                    operation.block, operation.group = block, groups.setdefault((block.kind, place), len(groups))
    for operation in operations:
        if operation.block is None:
            operation.group = groups.setdefault(operation, len(groups))
    return list(dict.fromkeys(operation.block for operation in operations if operation.block))


def _candidate_ancestors(operations: list[Operation]) -> dict[Scope, list[Scope]]:
    """For each scope, those around it, itself included, that are numbered or are called more than once."""
    scopes: dict[Scope, None] = {}
    for operation in operations:
        scope: Scope | None = operation.scope
        while scope is not None and scope not in scopes:
            scopes[scope] = None
            scope = scope.parent
    calls = Counter(scope.path for scope in scopes)
    ancestors: dict[Scope, list[Scope]] = {}

    def of(scope: Scope) -> list[Scope]:
        if scope not in ancestors:
            repeats = scope.parent is not None and (
                scope.path[-1:].isdigit() or calls[scope.path] > calls[scope.parent.path]
            )
            ancestors[scope] = (of(scope.parent) if scope.parent else []) + [scope] * repeats
        return ancestors[scope]

    for scope in scopes:
        of(scope)
    return ancestors


def _matrices(operations: list[Operation]) -> int:
    values = {operand.value for operation in operations for operand in operation.operands}
    return sum(value.producer.is_parameter and len(value.spec.shape) > 1 for value in values)


def _shape(scope: Scope, operations: list[Operation]) -> Hashable:
    """Equal for blocks with the same operators, shapes, pins and wiring."""
    place = {operation: index for index, operation in enumerate(operations)}
    return family(scope.path), *(
        (
            operation.call or (operation.kind, operation.source and operation.source.dtype),
            operation.call or (operation.results[0] if operation.results else operation.operands[0].value).spec,  # type: ignore[union-attr]
            operation.pin,
            *[
                (place.get(value.producer), value.index) if value.producer in place else None
                for value, _ in operation.operands
            ],
        )
        for operation in operations
    )
