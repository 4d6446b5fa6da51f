"""Finds the Python state in a read set: from some roots, along the attributes that code names."""

import functools
import gc
import io
import itertools
import logging
import queue
import random
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from autosolve import torch_internals, trees
from autosolve.capture.state.keys import PLAIN, Identity, LongKey, tensor_key, tensor_state, unsized_tensor_key
from autosolve.capture.state.read_set import CodeOrigin, ReadSet, origin_of_file, origin_of_module
from autosolve.capture.state.variables import CELLS, COLLECTIONS, CONTENT, COPIED_OWNERS, variables_of

# A larger container is followed only if code names it.
MAX_UNNAMED_ITEMS = 10_000

_SELF_DESCRIBING = frozenset([bool, int, str, type(None)])
_CONTAINERS = (dict, *COLLECTIONS, *CELLS, *COPIED_OWNERS)
_CACHED_FUNCTION = type(functools.cache(print))
_WRAPPERS = (
    types.MethodType,
    types.BuiltinMethodType,
    types.MappingProxyType,
    functools.partial,
    property,
    staticmethod,
    classmethod,
    _CACHED_FUNCTION,
)
# Other threads change these, and to use one is input or output.
_OPAQUE = (logging.Logger, queue.Queue, io.IOBase, random.SystemRandom)
_TABLES = ("_parameters", "_buffers", "_modules")


class _Visit(NamedTuple):
    path: str
    value: Any
    holder: type | None = None  # the type of the object that holds it, directly or in containers
    in_library: bool = False


@dataclass(eq=False, slots=True)
class Record:
    """The variables of one object or container, as they were when it was found."""

    owner: Any
    visit: _Visit
    before: dict[Any, Any]
    is_namespace: bool  # if not, code can get at all of its variables without naming them
    kind: type | None = None  # of the object whose attributes these are
    globals: set[str] = field(default_factory=set)  # those that code uses as global variables
    skipped: frozenset[str] = frozenset()
    is_open: bool = False
    is_hooks: bool = False
    followed: dict[Any, None] = field(default_factory=dict)
    size: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = len(self.before)

    def path_of(self, key: Any) -> str:
        path = self.visit.path
        if not self.is_namespace and path.endswith(_TABLES):
            return f"{path.rpartition('.')[0]}.{key}"
        return path if key == CONTENT else f"{path}.{key}" if isinstance(key, str | int) else f"{path}.?"


class StateWalker:
    """Follows the attributes that the read set names, and all items of containers, from the values that are added.

    Two walks with equal `key` have the same shape, so a path in `objects` means the same in both. `skipped` gives
    the attributes of modules to leave out, and `observer` the name of a hook that is no part of forward. The
    key leaves out the sizes of the tensors whose ids are in `unsized`.
    """

    def __init__(
        self,
        read_set: ReadSet,
        observer: Callable[[Any], str | None] = lambda hook: None,
        skipped: Callable[[nn.Module], tuple[str, ...]] = lambda module: (),
        opens_all: bool = False,
        unsized: Container[int] = (),
    ) -> None:
        self._unsized = unsized
        self.read_set, self._observer, self._skipped, self._opens_all = read_set, observer, skipped, opens_all
        self.objects: dict[str, Any] = {}
        self.paths: dict[int, str] = {}  # by an object's id
        self.iterators: dict[str, str] = {}  # the path of each, by the name under which it was found
        self.opaque_types: set[type] = set()  # of the objects that were found but not looked into
        self._tokens: list[Any] = []
        self.records: dict[int, Record] = {}
        self.tensors: dict[str, tuple[Tensor, Hashable]] = {}  # by path, with their keys
        self.empty: dict[str, Any] = {}  # by path: most tables of most modules, which get no record until they fill
        self.caches: list[Any] = []
        self._queue: deque[_Visit] = deque()
        # What to do once the read set has grown by a name, a type or the id of some code.
        self._waiting: dict[Hashable, list[tuple[Any, ...]]] = defaultdict(list)

    def add(self, path: str, value: Any) -> None:
        self._queue.append(_Visit(path, value))
        self.extend(())

    def add_hooks(self, path: str, table: dict[int, Any]) -> None:
        self._hooks(_Visit(self._register(path, table), table))
        self.extend(())

    def add_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        if id(namespace) not in self.records:
            name = namespace.get("__name__")
            visit = _Visit(
                self._register(str(name), namespace), namespace, None, origin_of_module(name) is not CodeOrigin.USER
            )
            self.records[id(namespace)] = Record(namespace, visit, dict(namespace), True)
        record = self.records[id(namespace)]
        record.globals.update(names)
        for name in sorted(record.before.keys() & record.globals):
            self._follow(record, name)
        self.extend(())

    def extend(self, growth: Iterable[Hashable]) -> None:
        """Follows the names, types and code that have been added to the read set."""
        for trigger in growth:
            for action, *arguments in self._waiting.pop(trigger, ()):
                action(self, *arguments)
        while self._queue:
            self._visit(self._queue.popleft())

    @functools.cached_property
    def key(self) -> Hashable:
        return LongKey(tuple(self._tokens))

    def _register(self, path: str, value: Any) -> str:
        if path in self.objects:
            path += f"'{len(self.objects)}"
        self.objects[path] = value
        self.paths.setdefault(id(value), path)
        return path

    def _visit(self, visit: _Visit) -> None:
        value, kind = visit.value, type(visit.value)
        if kind in _SELF_DESCRIBING:
            self._tokens += kind, value
        elif id(value) in self.paths:
            self._tokens.append((self.paths[id(value)],))
            self.objects.setdefault(visit.path, value)
        elif issubclass(kind, PLAIN):
            self._tokens += kind, value if isinstance(value, bytes) else repr(value)  # NaN must equal itself
        elif issubclass(kind, tuple | frozenset):
            self._tokens += kind, len(value)
            self._queue.extend(_Visit(f"{visit.path}.{index}", item, *visit[2:]) for index, item in enumerate(value))
        else:
            self._tokens.append(kind)
            self._explore(_Visit(self._register(visit.path, value), *visit[1:]))

    def _explore(self, visit: _Visit) -> None:
        path, value, kind = visit.path, visit.value, type(visit.value)
        if issubclass(kind, nn.Module):
            self._attributes(vars(value), visit)
            self._queue.append(_Visit(kind.__name__, kind, kind))
        elif issubclass(kind, Tensor):
            self._tokens.append(
                key := tensor_state(value, unsized_tensor_key if id(value) in self._unsized else tensor_key)
            )
            if key is not None:
                self.tensors[path] = value, key
        elif issubclass(kind, type | types.ModuleType):
            self._namespace(visit)
        elif kind is types.FunctionType:
            self._tokens += Identity(value.__code__), Identity(value.__globals__)
            if origin_of_file(value.__code__.co_filename) is CodeOrigin.USER:  # it may hold state without being called
                self._attributes(vars(value), visit)
            self._when(id(value.__code__), id(value.__code__) in self.read_set.codes, StateWalker._function, visit)
        elif issubclass(kind, _WRAPPERS):
            self._tokens.append(getattr(value, "__qualname__", None))
            if kind is _CACHED_FUNCTION:
                self.caches.append(value)
            self._queue.extend(_Visit(path, part, *visit[2:]) for part in gc.get_referents(value))
        elif issubclass(kind, weakref.ref):
            self._queue.append(visit._replace(value=value()))
        elif kind in weakref.ProxyTypes:
            self._queue.append(visit._replace(value=_behind(value)))
        elif issubclass(kind, _OPAQUE) or origin_of_module(kind.__module__) is CodeOrigin.AUTOSOLVE:
            self._tokens.append(Identity(value))
            self.opaque_types.add(kind)
        elif issubclass(kind, _CONTAINERS):
            if issubclass(kind, np.ndarray) and value.dtype.hasobject:
                self.opaque_types.add(kind)
            record = self._record(value, visit, is_namespace=False)
            for key in record.before:
                self._follow(record, key)
            if origin_of_module(kind.__module__).is_watched:
                self._object(visit)
        else:
            self._object(visit)

    def _namespace(self, visit: _Visit) -> None:
        """Visits a class or a Python module."""
        value, is_class = visit.value, isinstance(visit.value, type)
        origin = origin_of_module(value.__module__ if is_class else vars(value).get("__name__"))
        self._tokens.append(Identity(value))
        if origin.is_watched or (is_class and issubclass(value, nn.Module)):
            visit = visit._replace(in_library=origin is not CodeOrigin.USER)
            self._attributes(value if is_class else vars(value), visit, may_open=origin is CodeOrigin.USER)
            self._queue.extend(
                _Visit(base.__name__, base, visit.holder) for base in (value.__bases__ if is_class else ())
            )

    def _function(self, visit: _Visit) -> None:
        function = visit.value
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        parts = {"defaults": (function.__defaults__, function.__kwdefaults__), **cells}
        self._queue.extend(_Visit(f"{function.__name__}.{name}", part, *visit[2:]) for name, part in parts.items())
        self._attributes(vars(function), visit)

    def _object(self, visit: _Visit) -> None:
        value, kind = visit.value, type(visit.value)
        try:
            base: Any = threading.local if issubclass(kind, threading.local) else object
            attributes = base.__getattribute__(value, "__dict__")
        except (AttributeError, TypeError):
            attributes = None
        has_slots = id(value) not in self.records and bool(trees.slots_of(value))
        if type(attributes) is dict:
            self._attributes(attributes, visit)
        if has_slots:
            self._attributes(value, visit)
        if attributes is None and not has_slots:
            self._tokens.append(Identity(value))
            self.opaque_types.add(kind)
        if issubclass(kind, Iterator) and not origin_of_module(kind.__module__).is_watched:
            self.iterators[visit.path.rpartition(".")[2]] = visit.path
        self._queue.append(_Visit(kind.__name__, kind, kind))

    def _record(self, owner: Any, visit: _Visit, is_namespace: bool) -> Record:
        record = self.records[id(owner)] = Record(owner, visit, dict(variables_of(owner).items()), is_namespace)
        self._tokens.append(None if is_namespace else len(record.before))
        return record

    def _attributes(self, owner: Any, visit: _Visit, may_open: bool = True) -> None:
        if (record := self.records.get(id(owner))) is None:
            record = self._record(owner, visit, is_namespace=True)
            if owner is not visit.value:
                self._register(f"{visit.path}.__dict__", owner)
        record.kind = kind = type(visit.value)
        if issubclass(kind, nn.Module):
            self._module(record)
        for key, value in record.before.items():
            # Special attributes, such as a dataclass's fields, are large and describe code.
            if (
                key not in record.followed
                and key not in record.skipped
                and not (_is_special(key) and not callable(value))
            ):
                self._when(key, key in self.read_set.names, StateWalker._follow, record, key)
        for trigger in (kind, visit.holder) if may_open else ():
            self._when(trigger, self._opens_all or trigger in self.read_set.opened, StateWalker._open, record)

    def _module(self, record: Record) -> None:
        record.skipped = torch_internals.MODULE_BOOKKEEPING.union(self._skipped(record.visit.value))
        for key, value in record.before.items():
            if key in record.skipped:
                continue
            if key in torch_internals.MODULE_TABLES and type(value) in (dict, set, OrderedDict) and not value:
                record.followed[key] = None
                self.empty[self._register(f"{record.visit.path}.{key}", value)] = value
            elif key in torch_internals.HOOK_TABLES:
                record.followed[key] = None
                self._hooks(_Visit(self._register(record.path_of(key), value), value, None, record.visit.in_library))
            elif key in _TABLES or issubclass(type(value), Tensor):
                self._follow(record, key)

    def record_filled_tables(self) -> None:
        for path in list(itertools.compress(self.empty, self.empty.values())):
            table = self.empty.pop(path)
            record = Record(table, _Visit(path, table), dict(variables_of(type(table)())), is_namespace=False)
            self.records[id(table)], record.is_hooks = record, path.endswith(torch_internals.HOOK_TABLES)

    def _hooks(self, visit: _Visit) -> None:
        """Records a table of hooks by position, so that a hook that is registered anew for each call is the same."""
        record = self._record(visit.value, visit, is_namespace=False)
        record.is_hooks = True
        self._tokens.append(visit.path)
        for position, hook in enumerate(record.before.values()):
            if observer := self._observer(hook):
                self._tokens.append(observer)
                self._register(f"{visit.path}.{position}", hook)
            else:
                self._queue.append(visit._replace(path=f"{visit.path}.{position}", value=hook))

    def _when(self, trigger: Hashable, is_due: bool, action: Callable[..., None], *arguments: Any) -> None:
        action(self, *arguments) if is_due else self._waiting[trigger].append((action, *arguments))

    def _open(self, record: Record) -> None:
        record.is_open = True
        for key, value in record.before.items():
            if (
                key not in record.followed
                and self.is_in_read_set(record, key)
                and not _is_special(key)
                and not _is_large(value)
            ):
                self._follow(record, key)

    def is_in_read_set(self, record: Record, key: Any) -> bool:
        if not record.is_namespace or key in record.globals or (record.kind and key in self.read_set.names):
            return True
        return record.is_open and key not in self.read_set.observed

    def _follow(self, record: Record, key: Any) -> None:
        """Visits a variable's value from before forward: what forward has made since then is not state that it read."""
        if key in record.followed or key in record.skipped:
            return
        record.followed[key] = None
        value, visit = record.before[key], record.visit
        if type(key) in _SELF_DESCRIBING:
            self._tokens.append(key)
        else:
            self._tokens.append(Identity(key) if type(key).__hash__ is object.__hash__ else repr(key))
            self.opaque_types.update(() if isinstance(key, (*PLAIN, tuple)) else [type(key)])
        if type(value) in _SELF_DESCRIBING or isinstance(record.owner, COPIED_OWNERS):
            self._tokens += type(value), value
        else:
            self._queue.append(_Visit(record.path_of(key), value, record.kind or visit.holder, visit.in_library))


def _behind(proxy: Any) -> Any:
    """Returns the object that a weak proxy stands for, which only its bound methods give away."""
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, AttributeError):  # it is gone, or a class
        return None


def _is_special(key: Any) -> bool:
    return type(key) is str and key.endswith("__")


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.size > MAX_UNNAMED_ITEMS)
    return issubclass(type(value), (dict, tuple, frozenset, *COLLECTIONS)) and len(value) > MAX_UNNAMED_ITEMS
