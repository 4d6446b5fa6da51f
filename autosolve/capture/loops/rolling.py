"""Takes over a model's long `for` statements, and rolls those whose iterations are all alike."""

import contextlib
import gc
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from autosolve.capture.effects import EffectLog
from autosolve.capture.loops.body import BodyRecorder, TensorValue
from autosolve.capture.loops.hidden_state import global_state, may_identify_stand_ins, may_use_hidden_state
from autosolve.capture.loops.iterables import CUTS, Items, Iterables
from autosolve.capture.loops.purity import is_pure_function
from autosolve.capture.loops.shadowing import ShadowedBuiltins
from autosolve.capture.loops.stand_ins import CannotRoll, Index, Row, Stack, join_rows
from autosolve.capture.loops.variables import LoopVariables
from autosolve.capture.reads import DataRead
from autosolve.capture.recorder import NO_DATA_MESSAGE, Recorder
from autosolve.capture.state import ReadSet, Snapshot, Watcher

MIN_ITERATIONS = 8
# A rolled loop cannot split its weights' features, nor be recomputed or cut into stages by parts. So one with weight
# matrices, which may be a stack of layers, stays unrolled for as long as that plans quickly.
MIN_ITERATIONS_WITH_WEIGHTS = 48
# The iterations that run as written before the rolled ones: at first, and if the loop has not settled by then.
LEADING_ITERATIONS = (1, 3)
NOTED_ITERATIONS = 200  # from which the plan tells of a loop that could not be rolled

_JOINS = (torch.stack, torch.cat, torch.concat)
# A rolled loop has no second derivative, and autograd cannot stop inside it.
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
_GRADIENT_READERS = (Tensor.register_hook, Tensor.retain_grad)


class Refusals(Counter[Hashable]):
    """How many of `LEADING_ITERATIONS` have failed for each `for` statement, in earlier attempts at one capture."""

    def add(self, refusal: CannotRoll) -> None:
        self[refusal.site] += 1 if refusal.is_unsettled else len(LEADING_ITERATIONS)


class LoopRoller:
    """Rolls the loops of one forward. A *site* is the code and the line of a `for` statement.

    It gets at a loop through its iterable: `range`, `reversed`, `enumerate` and `zip` are shadowed by global variables
    in the modules whose functions run, and a tensor's `unbind`, `split` or `chunk` is seen as a torch function.
    """

    def __init__(self, recorder: Recorder, watcher: Watcher, log: EffectLog, refusals: Refusals) -> None:
        self.recorder, self.log, self.refusals = recorder, log, refusals
        self.rolled: list[Hashable] = []  # the site of each loop that has been rolled
        self.notes: dict[Hashable, str] = {}
        self._watchers, self._iterables = [watcher], Iterables(self._take_over)
        self._not_worth_rolling: set[Hashable] = set()
        self._body: BodyRecorder | None = None  # while a rolled iteration runs, and after one that has not ended
        self._is_abandoned = False
        self._with_readable_state: Hashable = None  # a site whose state the model could read if it were unrolled
        self._stacks: weakref.WeakSet[Stack] = weakref.WeakSet()  # those whose rows are still in some list
        self._inexact: list[Hashable] = []  # sites that have turned out to need unrolling
        # What the rest of forward must do for the rolled loops to be right, with their sites.
        self._to_drop: list[tuple[Hashable, weakref.ref[Any]]] = []
        self._to_join: dict[int, Hashable] = {}  # by the id of a `Stack`
        self._to_leave_unchanged: list[tuple[Hashable, TensorValue]] = []

    @contextlib.contextmanager
    def rolling(self) -> Iterator[None]:
        """Rolls the loops of the forward that runs inside. Raises `CannotRoll` if one should not have been."""
        shadowed = ShadowedBuiltins(self._call_builtin, self._watchers)
        self._watchers[0].before_function, self.recorder.around_function = shadowed.add, self._call_torch
        try:
            yield
        except Exception as error:
            if site := self._blamed_for(error):
                raise CannotRoll(site) from None
            raise
        finally:
            self._watchers[0].before_function = self._watchers[0].on_call = self.recorder.around_function = None
            shadowed.remove_all()
            self._iterables.clear()
        if site := self._wrongly_rolled():
            raise CannotRoll(site)
        self._to_leave_unchanged.clear()

    def _wrongly_rolled(self) -> Hashable:
        """Returns a site that must stay unrolled, given what forward has done since its loop, if there is one."""
        if self._body:
            return self._body.site
        if self._with_live_stand_ins():
            gc.collect()
        changed = (site for site, value in self._to_leave_unchanged if not value.is_current(self.recorder))
        return (
            next(itertools.chain(self._inexact, self._to_join.values(), changed), None) or self._with_live_stand_ins()
        )

    def _with_live_stand_ins(self) -> Hashable:
        return next((site for site, reference in self._to_drop if reference() is not None), None)

    def _blamed_for(self, error: Exception) -> Hashable:
        """Returns a site whose rolling may have caused an error in forward, if there is one."""
        if self._body:
            return self._body.site
        if NO_DATA_MESSAGE in str(error) and self.rolled:  # a tensor of the body's has been left somewhere
            return self.rolled[-1]
        return self._with_readable_state if isinstance(error, DataRead) else self._with_live_stand_ins()

    def _check_call(self, frame: FrameType) -> None:
        """Checks a function and its caller for as long as either could get at a list's stand-ins."""
        if not self._stacks:
            self._watchers[0].on_call = None
        elif any(may_identify_stand_ins(each.f_code) for each in (frame, frame.f_back or frame)):
            self._inexact += [stack.site for stack in self._stacks]
            self._watchers[0].on_call = None

    def _call_builtin(self, builtin: Any, frame: FrameType, args: Any, kwargs: Any) -> Any:
        return builtin(*args, **kwargs) if self._body else self._iterables.call_builtin(builtin, frame, args, kwargs)

    def _call_torch(self, run: Callable[..., Any], func: Any, args: Any, kwargs: Any) -> Any:
        """Runs one of the model's torch functions."""
        if self._body:
            self._body.require(not self._is_abandoned)
            return self._body.call(run, func, args, kwargs)
        if func in _DIFFERENTIATING and self.rolled:
            raise CannotRoll(self.rolled[-1])
        if func in _GRADIENT_READERS:  # in the plain loop, that tensor may be another one too, with more uses
            self._inexact += [site for site, value in self._to_leave_unchanged if value.tensor is args[0]]
        if func in _JOINS and args and kwargs.keys() <= {"dim"} and Row in map(type, args[0]):
            joined, stacks = join_rows(args[0], next(iter(args[1:]), kwargs.get("dim", 0)), func is torch.stack)
            self.recorder.mark_rewritten()
            for stack in stacks:
                self._to_join.pop(id(stack), None)
            return joined
        result = run(func, args, kwargs)
        if func in CUTS and len(result) >= MIN_ITERATIONS:
            return self._iterables.after_cut(func, args, kwargs, result)
        return result

    def _take_over(self, frame: FrameType, plain: Iterable[Any], items: Items) -> Iterator[Any] | None:
        site = frame.f_code, frame.f_lineno
        is_refused = self.refusals[site] >= len(LEADING_ITERATIONS)
        if is_refused and items.length >= NOTED_ITERATIONS:
            self.notes[site] = (
                f"The iterations of the loop at {frame.f_code.co_filename}:{frame.f_lineno} may differ, so each is "
                "captured and planned. For quicker planning, see docs/loops.md."
            )
        if items.length < MIN_ITERATIONS or site in self._not_worth_rolling or is_refused:
            return None
        return self._iterate(frame, site, plain, items)

    def _iterate(self, frame: FrameType, site: Hashable, plain: Iterable[Any], items: Items) -> Iterator[Any]:
        """Yields what `plain` would, but for most items only one stand-in, if the loop can be rolled."""
        leading, last = LEADING_ITERATIONS[self.refusals[site]], items.length - 1
        if type(plain) is not range:
            self.recorder.mark_rewritten()
        yield from map(items.at, range(leading - 1))

        # The last leading iteration shows which variables the loop assigns, and whether it is worth rolling.
        start, counts, before = self.recorder.last, self._count_effects(), dict(frame.f_locals)
        with self._watching(frame, before) as watcher:
            yield items.at(leading - 1)
        may_roll = counts == self._count_effects() and not watcher.snapshot.iterators
        needed = self._iterations_worth_rolling(start) if may_roll else None
        if needed is None:
            self._not_worth_rolling.add(site)
        variables = LoopVariables(site, frame, before, watcher.snapshot) if needed and items.length >= needed else None
        del before, watcher  # they keep the model's objects alive
        if variables is None:
            yield from itertools.islice(plain, leading, None)
            return
        yield from self._roll(frame, variables, Index(site, range(leading, last), torch.arange(last - leading)), items)
        del variables
        yield items.at(last)

    def _count_effects(self) -> tuple[int, ...]:
        """Counts what a rolled iteration must not add to: calls of observers, assertions and rolled loops."""
        return len(self.log.effects.steps), self.recorder.count_checks(), len(self.rolled)

    def _iterations_worth_rolling(self, start: fx.Node) -> int | None:
        """Returns from which length a loop is rolled, given that one iteration has recorded the calls after `start`."""
        calls, last = [], self.recorder.last
        while last is not start:
            calls += [last] * ("call" in last.meta)
            last = last.prev
        if not any(node.meta["varies"] for node in calls):
            return None
        weights = {source.node for source in self.recorder.sources if source.kind == "parameter"}
        ranks = [len(at.meta["spec"].shape) for node in calls for at in node.meta["operands"] if at in weights]
        return MIN_ITERATIONS if max(ranks, default=0) < 2 else MIN_ITERATIONS_WITH_WEIGHTS

    @contextlib.contextmanager
    def _watching(self, frame: FrameType, variables: dict[str, Any]) -> Iterator[Watcher]:
        """Watches all Python state that an iteration can reach, and takes any impure built-in function as I/O."""
        unwatched = Recorder.__torch_dispatch__.__code__
        watcher = Watcher(Snapshot(ReadSet()), unwatched, does_io=lambda function: not is_pure_function(function))
        for name, value in variables.items():
            watcher.snapshot.add(name, value)
        self._watchers.append(watcher)
        try:
            with watcher.watching_too(frame):
                yield watcher
        finally:
            self._watchers.remove(watcher)

    def _roll(
        self, frame: FrameType, variables: LoopVariables, index: Index, items: Items
    ) -> Generator[Any, None, None]:
        """Runs the iteration that stands for all of `index`, and leaves the model's variables as they would."""
        recorder, site = self.recorder, index.site
        called = {path: len(names) for path, names in recorder.functions.items()}
        invariants = self._count_effects(), len(recorder.sources), global_state()
        self._body = body = BodyRecorder(recorder, site, len(index.values))
        # Our own torch functions, before and after the iteration, are none of the body's calls.
        recorder.around_function = None
        outer = recorder.switch_graph(body.graph)
        variables.enter(body)
        recorder.around_function = self._call_torch
        before = dict(frame.f_locals)
        with self._watching(frame, before) as watcher:
            try:
                yield items.at(index)
            except GeneratorExit:  # by `break`, `return` or an exception
                self._is_abandoned = True
                raise
        recorder.around_function = None
        variables.close(body, before, watcher.snapshot)
        body.require(not may_use_hidden_state(watcher))
        body.require(invariants == (self._count_effects(), len(recorder.sources), global_state()))
        recorder.switch_graph(outer)
        if any(recorder.input_reads.can_read(recorder.traced(tensor).node) for tensor in body.state()):
            self._with_readable_state = site
        lasts, stacked = body.apply()
        stacks = variables.leave(lasts, stacked)

        self._stacks.update(stacks)
        self._watchers[0].on_call = self._check_call
        self._to_drop += [(site, weakref.ref(stand_in)) for stand_in in (*variables.unsets, *stacks)]
        self._to_join |= {id(stack): site for stack in stacks}
        self._to_leave_unchanged += [(site, TensorValue.of(recorder, tensor)) for tensor in body.aliased(lasts)]
        for path in [path for path, names in recorder.functions.items() if len(names) != called.get(path)]:
            recorder.mark_rewritten(path)
        self.rolled.append(site)
        self._body, recorder.around_function = None, self._call_torch
