"""The Python variables that a loop's iterations assign: tensors that they carry, lists that they fill, and scratch."""

import operator
from collections.abc import Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from autosolve.capture.loops.body import BodyRecorder, Input
from autosolve.capture.loops.frames import set_local
from autosolve.capture.loops.stand_ins import Appender, Row, Stack, Unset
from autosolve.capture.state import Snapshot
from autosolve.capture.state.variables import MISSING, assign, is_same, variables_of

_FLAGS = (bool, str, type(None))  # values that code tests by identity, and that must not change again


class Variable(NamedTuple):
    """A local variable of a frame, or a variable of a mutable object."""

    owner: Any
    key: Any

    @property
    def name(self) -> Hashable:
        return id(self.owner), self.key

    def get(self) -> Any:
        return (self.owner.f_locals if type(self.owner) is FrameType else variables_of(self.owner)).get(
            self.key, MISSING
        )

    def set(self, value: Any) -> None:
        (set_local if type(self.owner) is FrameType else assign)(self.owner, self.key, value)


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor)


def _tensors(value: Any) -> list[Tensor] | None:
    """Returns the tensors of a value that is nothing but tensors, tuples and lists, and None for any other."""
    if _is_tensor(value):
        return [value]
    parts = [_tensors(part) for part in value] if type(value) in (tuple, list) else [None]
    return None if not parts or None in parts else [tensor for part in parts for tensor in part or ()]


def _lists(value: Any) -> list[list[Any]]:
    """Returns the lists in a value that is nothing but tensors, tuples and lists."""
    inner = [] if _is_tensor(value) else [found for part in value for found in _lists(part)]
    return [value, *inner] if type(value) is list else inner


def _like(value: Any, items: Iterator[Any]) -> Any:
    """Returns the tuples and lists of `value` around other items."""
    return next(items) if _is_tensor(value) else type(value)([_like(part, items) for part in value])


def _nesting(value: Any) -> Any:
    return _like(value, iter(range(len(tensors)))) if (tensors := _tensors(value)) else None


def _changed(frame: FrameType, before: dict[str, Any], snapshot: Snapshot) -> list[Variable]:
    now = dict(frame.f_locals)
    names = [name for name in before | now if not is_same(before.get(name, MISSING), now.get(name, MISSING))]
    return [*(Variable(frame, name) for name in names), *(Variable(*change[:2]) for change in snapshot.changes())]


class LoopVariables:
    """The variables that one iteration has changed, given the frame's variables and a snapshot from before it.

    In the rolled iteration, those that hold tensors get placeholders, and a list that has grown by a tensor becomes an
    `Appender`. Flags must keep their values. All others are *scratch*: they are `Unset`, so that reading one fails.
    """

    def __init__(self, site: Hashable, frame: FrameType, before: dict[str, Any], snapshot: Snapshot) -> None:
        self.site, self.frame = site, frame
        self._lists: list[list[Any]] = []
        self._of_tensors: list[tuple[Variable, Any]] = []
        self._scratch: list[Variable] = []
        self._found = set(snapshot.paths)  # the ids of the objects that were there before the iteration
        self.unsets: list[Unset] = []
        for variable in _changed(frame, before, snapshot):
            if snapshot.is_cache(variable.owner):  # it has filled, and `close` checks that it changes no further
                continue
            value = variable.get()
            if type(variable.owner) is list and _grew(snapshot.records[id(variable.owner)].before[variable.key], value):
                self._lists.append(variable.owner)
            elif _tensors(value):
                self._of_tensors.append((variable, value))
            elif value is not MISSING and type(value) not in _FLAGS:
                self._scratch.append(variable)

    def enter(self, body: BodyRecorder) -> None:
        """Gives the variables the values that the rolled iteration starts from."""
        self._inputs: list[list[Input]] = []
        for variable in self._scratch:
            body.require(type(variable.owner) in (FrameType, dict))
            variable.set(self._unset())
        for variable, value in self._of_tensors:
            # The iteration gets new lists and tensors, which would lack the old ones' aliases and attributes.
            body.require(self._found.isdisjoint(map(id, _lists(value))), is_unsettled=True)
            body.require(not any(map(vars, _tensors(value) or ())), is_unsettled=True)
            tensors = enumerate(_tensors(value) or ())
            self._inputs.append([body.input_for(tensor, (variable.name, at)) for at, tensor in tensors])
            variable.set(_like(value, (given.copy for given in self._inputs[-1])))
        self._last_items = [body.input_for(items[-1], (id(items), "last")) for items in self._lists]
        self._appenders = [Appender(self.site, given.copy) for given in self._last_items]
        self._rebind(self._lists, self._appenders)

    def _unset(self) -> Unset:
        self.unsets.append(Unset(self.site))
        return self.unsets[-1]

    def _rebind(self, olds: Sequence[Any], news: Sequence[Any]) -> None:
        for name, value in list(self.frame.f_locals.items()):
            for old, new in zip(olds, news):
                if value is old:
                    set_local(self.frame, name, new)

    def close(self, body: BodyRecorder, before: dict[str, Any], snapshot: Snapshot) -> None:
        """Checks that the rolled iteration has changed no other variables, and tells `body` its results."""
        known = {variable.name for variable in (*self._scratch, *(variable for variable, _ in self._of_tensors))}
        for variable in _changed(self.frame, before, snapshot):
            if variable.name not in known:
                is_local = variable.owner is self.frame
                old = (before if is_local else snapshot.records[id(variable.owner)].before).get(variable.key, MISSING)
                body.require(body.outer_of(variable.get()) is old, is_unsettled=True)
                variable.set(old)
        # The next iteration could test these without touching them.
        scratch = [variable.get() for variable in self._scratch]
        body.require(not any(value is MISSING or type(value) in _FLAGS for value in scratch), is_unsettled=True)
        body.require(not any(id(items) in snapshot.paths for items in self._lists))
        appended = [appender.items[-1] for appender in self._appenders]
        body.require(all(len(appender.items) == 2 for appender in self._appenders) and all(map(_is_tensor, appended)))
        pairs = list(zip(self._last_items, appended))
        for (variable, value), inputs in zip(self._of_tensors, self._inputs):
            body.require(_nesting(variable.get()) == _nesting(value), is_unsettled=True)
            pairs += zip(inputs, _tensors(variable.get()) or ())
        body.require(not any(vars(tensor) for _, tensor in pairs))
        body.close(pairs, appended)

    def leave(self, lasts: dict[Input, Tensor], stacked: Sequence[Tensor]) -> list[Stack]:
        """Sets the variables for the last iteration, and returns what the lists have gained."""
        for variable in self._scratch:
            variable.set(self._unset())
        # A closure's cell may be here twice, as a local variable too. The one that was read comes last.
        for (variable, value), inputs in sorted(
            zip(self._of_tensors, self._inputs), key=lambda pair: any(given in lasts for given in pair[1])
        ):
            variable.set(_like(value, (lasts[given] if given in lasts else self._unset() for given in inputs)))
        self._rebind(self._appenders, self._lists)
        stacks = []
        for items, tensor, given in zip(self._lists, stacked, self._last_items):
            last = [lasts[given]] if given in lasts else []  # which the next iteration reads
            stacks.append(stack := Stack(self.site, tensor[:-1] if last else tensor, items[-1]))
            items += [*(Row(stack, number) for number in range(len(stack.tensor))), *last]
        return stacks


def _grew(old: tuple[Any, ...], new: tuple[Any, ...]) -> bool:
    return len(new) == len(old) + 1 and all(map(operator.is_, old, new)) and _is_tensor(new[-1])
