"""Tensors inside any nesting of containers and objects, such as a model's arguments and outputs."""

import contextlib
import copy
import dataclasses
import enum
import functools
import logging
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from typing import Any

import torch

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, enum.Enum, range, slice)
_CLOSED = (
    *PLAIN,
    type,
    types.FunctionType,
    types.MethodType,
    types.ModuleType,
    torch.nn.Module,
    logging.Logger,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
)
_CONTAINERS = (tuple, list, deque, Mapping, set, frozenset)
# Entries of one container, and a tenth of the objects in one key: a key is made in every step.
MAX_NESTING = 12
MAX_DESCRIBED = 10_000


@dataclasses.dataclass(frozen=True)
class Hole:
    """Stands where a tensor was."""

    name: str


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, _CLOSED):
        return ()
    if isinstance(value, tuple | list | deque):
        return zip(getattr(value, "_fields", range(len(value))), value)
    if isinstance(value, Mapping):
        return value.items()
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name)) for name in _slots(value))]


def _slots(value: Any) -> list[str]:
    descriptors = (item for cls in type(value).__mro__ if "__slots__" in vars(cls) for item in vars(cls).items())
    return [name for name, one in descriptors if isinstance(one, types.MemberDescriptorType) and hasattr(value, name)]


def _with_children(value: Any, children: dict[Any, Any], changed: list[Any]) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(*children.values()) if hasattr(value, "_fields") else type(value)(list(children.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return children
    result = copy.copy(value)
    for key in changed:
        if isinstance(result, MutableMapping | deque):
            result[key] = children[key]
        else:
            object.__setattr__(result, key, children[key])
    return result


def map_leaves(value: Any, function: Callable[[str, Any], Any], name: str = "", leaf: type = torch.Tensor) -> Any:
    """A copy of `value` with `function(dotted name, tensor)` for each tensor. Objects without one are shared."""
    return _map(value, function, name, leaf, (), True)


def _map(
    item: Any, function: Callable[[str, Any], Any], path: str, leaf: type, parents: tuple[int, ...], fresh: bool
) -> Any:
    # Not nested in `map_leaves`: a closure that calls itself is a cycle, and would keep the tensors alive.
    if isinstance(item, leaf):
        return function(path, item)
    if isinstance(item, PLAIN) or id(item) in parents or len(parents) > MAX_NESTING:
        return item
    fresh = fresh and isinstance(item, _CONTAINERS)  # lists and dictionaries are copied unless an object holds them
    before, inside = dict(_children(item)), (*parents, id(item))
    after = {
        key: _map(child, function, f"{path}.{key}" if path else str(key), leaf, inside, fresh)
        for key, child in before.items()
    }
    changed = [key for key in before if after[key] is not before[key]]
    return _with_children(item, after, changed) if changed or (fresh and type(item) in (dict, list)) else item


def tensors_in(value: Any, name: str = "") -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}

    def note(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if path in found:
            raise ValueError(f"two tensors are both named {path!r}; rename one of their keys")
        found[path] = tensor
        return tensor

    map_leaves(value, note, name)
    return found


def hollow(value: Any, name: str = "") -> Any:
    """`value` with a `Hole` for each tensor."""
    return map_leaves(value, lambda path, _: Hole(path), name)


def fill(template: Any, tensors: Mapping[str, Any]) -> Any:
    return map_leaves(template, lambda _, hole: tensors[hole.name], leaf=Hole)


def containers_in(level: list[Any], depth: int, skipped: str) -> list[Any]:
    """The mutable containers and attribute dictionaries that can be reached in `depth` steps, but not by `skipped`."""
    found: dict[int, Any] = {}
    for _ in range(depth):
        opened = (item if isinstance(item, _CONTAINERS) else getattr(item, "__dict__", ()) for item in level)
        new = {id(item): item for item in opened if isinstance(item, _CONTAINERS) and id(item) not in found}
        found |= new
        children = (
            child
            for item in new.values()
            if item and len(item) <= MAX_DESCRIBED
            for key, child in _children(item)
            if key != skipped
        )
        level = [child for child in children if not isinstance(child, (*_CLOSED, torch.Tensor))]
    return [item for item in found.values() if isinstance(item, dict | list | set | deque)]


def describe(value: Any, tensor_key: Callable[[torch.Tensor], Hashable], seen: dict[int, Any] | None = None) -> Any:
    """A key that differs when anything in `value` does. Opaque and huge objects count by identity."""
    if isinstance(value, PLAIN):
        # The type tells 1 from True, and the text makes NaN equal to itself.
        return type(value), repr(value) if isinstance(value, float | slice) else value
    if isinstance(value, torch.Tensor):
        return tensor_key(value)
    seen = {} if seen is None else seen
    if id(value) in seen:
        return seen[id(value)][0]
    if isinstance(value, types.MethodType):
        return value.__func__, describe(value.__self__, tensor_key, seen)
    if isinstance(value, types.FunctionType) and value.__closure__:
        seen[id(value)] = len(seen), value
        return value, describe(_enclosed(value), tensor_key, seen)
    if isinstance(value, functools.partial):
        return describe((value.func, value.args, value.keywords), tensor_key, seen)
    if isinstance(value, torch.nn.Module):
        seen[id(value)] = len(seen), value
        own = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        return value, describe((own, *value.children()), tensor_key, seen)
    if isinstance(value, _CLOSED) or (isinstance(value, _CONTAINERS) and len(value) > MAX_DESCRIBED):
        return _Identity(value)
    if isinstance(value, set | frozenset):
        return frozenset(value)
    if hasattr(value, "__array_interface__"):
        return value.shape, value.tobytes()
    if len(seen) > 10 * MAX_DESCRIBED or not (
        isinstance(value, _CONTAINERS) or hasattr(value, "__dict__") or _slots(value)
    ):
        return _Identity(value)
    seen[id(value)] = len(seen), value
    return type(value), tuple((key, describe(child, tensor_key, seen)) for key, child in _children(value))


def _enclosed(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a name that is not bound yet
            values.append(cell.cell_contents)
    return values


class _Identity:
    """Holds its object, so that the id cannot be reused while the key lives."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
