"""Follows the Python code that runs during a capture, as a profiler does."""

import contextlib
import datetime
import io
import logging
import os
import queue
import random
import socket
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from autosolve.capture.state.read_set import CodeOrigin, mentions_of, origin_of_file
from autosolve.capture.state.snapshot import Snapshot, VariableChange

# Input and output: built-in functions by what they belong to, and some functions in Python.
_IO_TYPES = frozenset([io.TextIOWrapper, io.StringIO, io.BufferedWriter, io.BufferedReader, io.FileIO, socket.socket])
_IO_OWNERS = frozenset(map(id, [time, datetime.datetime, datetime.date, os.stat.__self__, open.__self__]))  # type: ignore[attr-defined]
_HARMLESS = frozenset([os.fspath, os.getpid, os.cpu_count])
_IO_CODE = {
    id(function.__code__): function.__qualname__
    for function in (logging.Logger.handle, queue.Queue.put, queue.Queue.get)
}
_SEEDING = random.Random.seed.__code__
_TENSOR_TEXT = torch.Tensor.__repr__.__code__


def _does_io(function: Any) -> bool:
    owner = function.__self__
    return (function is print or type(owner) in _IO_TYPES or id(owner) in _IO_OWNERS) and function not in _HARMLESS


class Interrupted(BaseException):
    """Stops a hook that is being tried out before it does input or output. No `except Exception` catches it."""


class Watcher:
    """Extends a snapshot with what each function may read, before it runs, so that it has the values from before.

    `unwatched` is code, such as the recorder's, beneath which nothing is of the model. So is all code in
    `unwatched_packages`. `does_io` tells which built-in functions count as input or output.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        unwatched: CodeType,
        unwatched_packages: tuple[str, ...] = (),
        does_io: Callable[[Any], bool] = _does_io,
    ) -> None:
        self._does_io = does_io
        self._unwatched_packages = tuple(f"{name}." for name in unwatched_packages)
        self.snapshot, self.read_set, self._unwatched = snapshot, snapshot.read_set, unwatched
        self.io: str | None = None  # the first input or output, and where
        self.formats_tensors = False
        self.mentioned: set[str] = set()  # the names in the user's and libraries' code, since this was last cleared
        self.advanced: set[str] = set()  # the names in code that calls `next`
        self.before_function: Callable[[FrameType], None] | None = None  # for the first call of each watched one
        self.on_call: Callable[[FrameType], None] | None = None  # for every call of a function in Python
        self._is_trying, self._allows_io = False, True
        self._done: dict[int, CodeType] = {}  # code whose further calls tell nothing new
        self._paused_in: object = None  # the frame whose return ends the pause
        self._before_import: list[VariableChange] | None = None

    @property
    def is_trying(self) -> bool:
        return self._is_trying

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        sys.setprofile(self._event)
        try:
            yield
        finally:
            # cProfile's object is no function, and installs itself.
            sys.setprofile(previous) if previous is None or callable(previous) else previous.enable()

    @contextlib.contextmanager
    def watching_too(self, frame: FrameType) -> Iterator[None]:
        """Watches beside another watcher, from the middle of a function. `io` says so if either was displaced."""
        self._other: Any = sys.getprofile()
        self._extend_read_set(frame, CodeOrigin.USER)
        sys.setprofile(self._event_for_both)
        try:
            yield
        finally:
            if sys.getprofile() == self._event_for_both:
                sys.setprofile(self._other)
            else:
                self.io = self.io or "another profiler"

    def _event_for_both(self, frame: FrameType, event: str, called: Any) -> None:
        if self._other:
            self._other(frame, event, called)
        self._event(frame, event, called)

    @contextlib.contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        before, self._paused_in = self._paused_in, self if is_paused else None
        try:
            yield
        finally:
            self._paused_in = before

    def trying(self, function: Callable[..., Any], args: tuple[Any, ...], allows_io: bool) -> Any:
        """Calls a function, and raises `Interrupted` before it formats a tensor or, unless allowed, does I/O."""
        before = self._is_trying, self._allows_io
        self._is_trying, self._allows_io = True, allows_io
        try:
            with self.paused(False):
                return function(*args)
        finally:
            self._is_trying, self._allows_io = before
            sys.setprofile(self._event)  # Python removes a profiler that raises

    def _event(self, frame: FrameType, event: str, called: Any) -> None:
        if self._paused_in is not None:
            if frame is self._paused_in and event == "return":
                self._resume()
        elif event == "call":
            if self.on_call:
                self.on_call(frame)
            if id(frame.f_code) not in self._done:
                self._enter(frame)
        elif event == "c_call" and self._does_io(called):
            self._note_io(frame, called.__qualname__)

    def _resume(self) -> None:
        self._paused_in = None
        if self._before_import is not None:
            # An import runs only once, so what it did must stay.
            self.snapshot.accept(self.snapshot.changes(since=self._before_import))
            self._before_import = None

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is self._unwatched or frame.f_globals is vars(warnings) or self._is_in_unwatched_package(frame):
            self._paused_in = frame
        elif code.co_name == "_find_and_load_unlocked":
            self._paused_in, self._before_import = frame, self.snapshot.changes()
        elif id(code) in _IO_CODE:
            self._note_io(frame, _IO_CODE[id(code)])
        elif code is _SEEDING:
            if frame.f_locals["a"] is None:  # the seed then comes from the operating system
                self._note_io(frame, "random.Random()")
        elif code is _TENSOR_TEXT:
            if self._is_trying:
                raise Interrupted
            self.formats_tensors = True
        elif (origin := origin_of_file(code.co_filename)) is CodeOrigin.AUTOSOLVE:
            self._done[id(code)] = code
        else:
            self._extend_read_set(frame, origin)

    def _is_in_unwatched_package(self, frame: FrameType) -> bool:
        return f"{frame.f_globals.get('__name__')}.".startswith(self._unwatched_packages)

    def _extend_read_set(self, frame: FrameType, origin: CodeOrigin) -> None:
        code, read_set, namespace = frame.f_code, self.read_set, frame.f_globals
        mentions = mentions_of(code, origin.is_watched)
        growth: list[Hashable] = []
        if id(code) not in read_set.codes:
            read_set.codes[id(code)] = code
            growth += id(code), *(mentions.names - read_set.names)
            read_set.names |= mentions.names
            if origin.is_watched:
                if self.before_function:
                    self.before_function(frame)
                self.mentioned.update(mentions.names, code.co_freevars)
                self._add_globals(
                    namespace, frozenset(namespace) if "globals" in mentions.globals else mentions.globals
                )
                relative = {f"{namespace.get('__package__')}.{name}" for name in mentions.imports}
                self._add_globals(sys.modules, (mentions.imports | relative) & sys.modules.keys())
                if not mentions.names.isdisjoint(["environ", "getenv"]):
                    self._add_globals(vars(os), frozenset(["environ"]))
                if not mentions.names.isdisjoint(["next", "__next__", "send"]):
                    self.advanced |= mentions.names
        if mentions.computes_names:
            at_hand = (*frame.f_locals.values(), *map(namespace.get, mentions.globals))
            growth += (opened := set(map(type, at_hand)) - read_set.opened)
            read_set.opened |= opened
        else:
            self._done[id(code)] = code
        self.snapshot.extend(growth)

    def _add_globals(self, namespace: dict[str, Any], names: frozenset[str]) -> None:
        if names:
            self.read_set.add_globals(namespace, names)
            self.snapshot.add_globals(namespace, names)

    def _note_io(self, frame: FrameType | None, what: str) -> None:
        """Notes input or output by the model's code.

        torch's own, such as reading a line for a warning, does not count.
        """
        while frame is not None and origin_of_file(frame.f_code.co_filename) is CodeOrigin.PYTHON:
            frame = frame.f_back
        if frame is not None and origin_of_file(frame.f_code.co_filename).is_watched:
            if not self._allows_io:
                raise Interrupted
            self.io = self.io or f"{what} at {frame.f_code.co_filename}:{frame.f_lineno}"
