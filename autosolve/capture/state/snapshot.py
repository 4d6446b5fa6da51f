"""The values of all Python state in a read set at one moment, to compare with a later moment or to go back to."""

import gc
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, repeat
from types import CellType
from typing import Any, NamedTuple

from torch import Tensor, nn

from autosolve import trees
from autosolve.capture.state.keys import metadata_of, tensor_state
from autosolve.capture.state.variables import COLLECTIONS, MISSING, assign, builtin_dict_type, is_same, variables_of
from autosolve.capture.state.walk import StateWalker

_contents = operator.attrgetter("cell_contents")


class VariableChange(NamedTuple):
    """A variable whose value is no longer the snapshot's."""

    owner: Any
    key: Any
    value: Any
    path: str
    in_library: bool  # it was reached through a library's global variables or classes
    is_hook: bool
    is_read: bool  # captured code may read it


class Snapshot(StateWalker):
    """The values of the variables that a `StateWalker` has found. It lists later changes, and can undo them."""

    def may_read(self, owner: Any, key: Any) -> bool:
        record = self.records.get(id(owner))
        if record is None:
            return self.paths.get(id(owner)) in self.empty
        return key in record.followed or self.is_in_read_set(record, key)

    def changes(self, since: Iterable[VariableChange] = ()) -> list[VariableChange]:
        """Returns the variables that differ from the snapshot, or from an earlier list of its changes."""
        earlier: dict[int, dict[Any, Any]] = defaultdict(dict)
        for change in since:
            earlier[id(change.owner)][change.key] = change.value
        changes = []
        self.record_filled_tables()
        for number, record in self.records.items():
            now, before = variables_of(record.owner), record.before
            if number in earlier:
                before = before | earlier[number]
            elif len(now) == record.size and all(
                map(operator.is_, map(now.get, before, repeat(MISSING)), before.values())
            ):
                continue
            # What forward cannot get at may be another thread's to write, though hardly in a module.
            is_module = record.kind is not None and issubclass(record.kind, nn.Module)
            for key in before | (now := dict(now.items())):
                value, is_read = now.get(key, MISSING), self.may_read(record.owner, key)
                if (
                    (is_read or is_module)
                    and key not in record.skipped
                    and not is_same(before.get(key, MISSING), value)
                ):
                    where = record.path_of(key), record.visit.in_library, record.is_hooks, is_read
                    changes.append(VariableChange(record.owner, key, value, *where))
        return changes

    def accept(self, changes: Iterable[VariableChange]) -> None:
        """Makes these changes part of the snapshot, so that they are not undone."""
        for change in changes:
            self.accept_variable(change.owner, change.key, change.value)

    def accept_variable(self, owner: Any, key: Any, value: Any) -> None:
        if record := self.records.get(id(owner)):
            record.size += (value is not MISSING) - (record.before.get(key, MISSING) is not MISSING)
            record.before[key] = value

    def undo(self) -> None:
        for change in self.changes():
            old = self.records[id(change.owner)].before.get(change.key, MISSING)
            # A full `lru_cache` reuses the entry that it drops for the new result, so that entry cannot be put back.
            assign(change.owner, change.key, MISSING if type(old).__name__ == "_lru_list_elem" else old)

    def accept_new_tensors(self) -> bool:
        """Accepts variables that hold new tensors like their old ones. Returns whether the key is still valid."""
        changes = [change for change in self.changes() if change.is_read]
        olds = [self.records[id(change.owner)].before.get(change.key) for change in changes]
        pairs = [(old, change.value) for old, change in zip(olds, changes)]
        # By identity: each tensor must be in one place only, before and after.
        holders = Counter(map(id, self.objects.values()))
        holders.update(id(new) for _, new in pairs)
        if not all(holders[id(old)] == holders[id(new)] == 1 and _are_alike(old, new) for old, new in pairs):
            return False
        self.accept(changes)
        for old, new in pairs:
            self.paths[id(new)] = path = self.paths.pop(id(old))
            self.objects[path] = new
            self.tensors[path] = new, self.tensors[path][1]
        kinds = (record.kind in (None, type(record.visit.value)) for record in self.records.values())
        return all(kinds) and all(tensor_state(tensor) == key for tensor, key in self.tensors.values())

    def forget_unread(self) -> None:
        """Drops the variables that no code reads, so that a kept snapshot does not keep their values alive."""
        for record in self.records.values():
            if record.is_namespace:
                record.before = {
                    key: value
                    for key, value in record.before.items()
                    if self.is_in_read_set(record, key) or key in record.followed
                }
        self._waiting.clear()

    def is_cache(self, owner: Any) -> bool:
        """Returns whether `owner` is the table of a function with an `lru_cache`."""
        return any(part is owner for part in gc.get_referents(*self.caches) if type(part) is dict)

    def cached_tensors(self) -> list[Tensor]:
        """Returns the tensors that functions with an `lru_cache` hold now."""
        parts = gc.get_referents(*self.caches)
        return list(trees.tensors_in([list(part.values()) if type(part) is dict else part for part in parts]).values())


def _are_alike(old: Any, new: Any) -> bool:
    return isinstance(old, Tensor) and type(new) is type(old) and tensor_state(old) == tensor_state(new) is not None


class QuickCheck:
    """Tells in every step whether anything in a snapshot has changed since this was made.

    It compares objects by identity, in a few loops that run in C. Where it fails, a new snapshot may still be equal.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._sized: list[Any] = []
        self._views: list[Iterable[Any]] = []
        self._tables: list[Any] = []
        self._keys: list[Any] = []
        self._cells: list[CellType] = []
        self._others: list[Any] = []
        for record in snapshot.records.values():
            if not isinstance(owner := record.owner, (dict, type, *COLLECTIONS)):
                is_full_cell = type(owner) is CellType and owner != CellType()
                (self._cells if is_full_cell else self._others).append(owner)
                continue
            table: Any = vars(owner) if isinstance(owner, type) else owner
            views = [table]
            if isinstance(owner, dict):
                views = [builtin_dict_type(owner).keys(owner), builtin_dict_type(owner).values(owner)]
            self._sized.append(table if type(table) is dict else views[0])
            if record.is_namespace:
                self._keys += (keys := [key for key in record.followed if key in record.before])
                self._tables += [table] * len(keys)
            elif len(views[0]):
                self._views += views
        self._empty = list(snapshot.empty.values())
        self._tensors = [tensor for tensor, _ in snapshot.tensors.values()]
        self._views += [vars(tensor).values() for tensor in self._tensors]
        self._modules = [value for value in snapshot.objects.values() if issubclass(type(value), nn.Module)]
        self._before = self._read()

    def _read(self) -> tuple[list[Any], list[Any], tuple[Any, ...]]:
        named = map(operator.getitem, self._tables, self._keys)
        objects = [*chain.from_iterable(self._views), *named, *map(_contents, self._cells), *map(type, self._modules)]
        sizes = [any(self._empty), len(objects), *map(len, self._sized), *map(metadata_of, self._tensors)]
        return objects, sizes, tuple(tuple(variables_of(owner).items()) for owner in self._others)

    def holds(self) -> bool:
        try:
            objects, sizes, others = self._read()
        except (KeyError, ValueError):  # a variable has been deleted
            return False
        before = self._before
        return sizes == before[1] and all(map(operator.is_, objects, before[0])) and is_same(others, before[2])
