"""Runs a model forward and backward under the recorder."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from autosolve import torch_internals, trees
from autosolve.capture import layers, modules
from autosolve.capture.autocast import Autocast
from autosolve.capture.calls import TensorSpec
from autosolve.capture.checks import TensorChecks
from autosolve.capture.contexts import AutogradContexts
from autosolve.capture.effects import EffectLog, source_hole
from autosolve.capture.graph import JointGraph, ModuleOutput, Precision
from autosolve.capture.hooks import HookRoles, Hooks, NewObserver
from autosolve.capture.input_reads import InputRead, ShardedInputRead
from autosolve.capture.loops import CannotRoll, LoopRoller, Refusals
from autosolve.capture.reads import DataRead
from autosolve.capture.recorder import Recorder
from autosolve.capture.rewrites import REWRITES
from autosolve.capture.sandbox import recording
from autosolve.capture.stand_ins import StandIns
from autosolve.capture.state import ReadSet, Snapshot, Watcher
from autosolve.capture.symbolic_recorder import SymbolicRecorder, Symbols
from autosolve.capture.trace import Backward, BackwardRequest, Trace
from autosolve.errors import AutosolveError, CaptureError

_NOT_USER_CODE = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


class ModelCall(NamedTuple):
    """A model and the arguments and modes with which it is called."""

    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    precision: Precision
    training: bool
    with_hooks: bool = True  # the model's own, which a direct call of `forward` leaves out
    observing: bool = True  # whether the graph serves the hooks that observe
    symbols: tuple[Symbols, Sequence[int]] | None = None  # the inputs' sizes that may change, and their values now
    gathered_inputs: Mapping[str, Tensor] = {}  # the whole of the sharded inputs whose values the model may read


class _Approach(NamedTuple):
    """How a capture deals with a model that reads data. Each change follows an attempt that has failed without it."""

    general_path: bool = False
    reads_inputs: bool = False
    leaves_blanks: bool = True  # for the counts in the messages of checks
    notes: tuple[str, ...] = ()


def capture(
    model: nn.Module, args: Any, kwargs: Any, precision: Precision, training: bool, checks: bool = False
) -> JointGraph:
    """Returns the graph of `model(*args, **kwargs)`, with its backward if `training`.

    With `checks`, it also computes what assertions on the inputs look at. All Python state is left as it was.
    """
    result = trace(ModelCall(model, args, kwargs, precision, training, observing=False), HookRoles())
    return result.with_input_checks if checks else result.without_effects.graph


def trace(call: ModelCall, roles: HookRoles) -> Trace:
    """Captures as often as it takes to learn the roles of new hooks, which are added to `roles`."""
    modules.refuse_torchscript(call.model)
    named, approach = modules.name_arguments(call.model, call.args, call.kwargs), _Approach()
    on_trial: dict[str, NewObserver] = {}
    refusals = Refusals()
    while True:
        attempt = _Capture(call, roles, approach, refusals)
        watcher = attempt.watcher
        try:
            result: Trace | CaptureError = attempt.run(named, len(call.args), call.gathered_inputs)
        except CannotRoll as refusal:
            refusals.add(refusal)
            continue
        except CaptureError as error:
            result = error
        has_failed = isinstance(result, CaptureError)
        if new_observers := attempt.hooks.new_observers:
            roles.observers |= {name: observer.names for name, observer in new_observers.items()}
            on_trial |= {name: observer for name, observer in new_observers.items() if observer.written}
        elif isinstance(result, ShardedInputRead):
            raise result
        elif attempt.checks.has_stray_blanks:
            approach = approach._replace(leaves_blanks=False)
        elif isinstance(result, _ReadsData) and not approach.general_path:
            # Libraries look at data to pick a fast path, and take the general one when told that they are compiled.
            note = f"The model reads data at {result.place}, so its general path was captured (dense masks)."
            approach = approach._replace(general_path=True, notes=(note,))
        elif isinstance(result, _ReadsData):
            approach = approach._replace(reads_inputs=True)
        elif needed := [name for name, observer in on_trial.items() if has_failed or observer.is_needed(watcher)]:
            for name in needed:
                del on_trial[name], roles.observers[name]
                roles.traced.add(name)
        elif isinstance(result, CaptureError):
            raise result
        else:
            result.forward.notes += approach.notes
            if names := ", ".join(result.forward.guarded_inputs):
                result.forward.notes.append(
                    f"The model's Python reads {names}. A batch that changes a shape or a branch is captured anew."
                )
            return result


class _ReadsData(CaptureError):
    place: str


class _Capture:
    """One attempt at capturing a model."""

    def __init__(self, call: ModelCall, roles: HookRoles, approach: _Approach, refusals: Refusals) -> None:
        self.refusals = refusals
        tensors = (*call.model.parameters(), *trees.tensors_in((call.args, call.kwargs)).values())
        self.autocast = Autocast.ambient(call.precision.device_type, any(tensor.is_cuda for tensor in tensors))
        self.call = call._replace(args=(), kwargs={}, gathered_inputs={})
        self.model, self.approach = call.model, approach
        self.recorder = SymbolicRecorder(REWRITES, *call.symbols) if call.symbols else Recorder(REWRITES)
        self.read_set, self.checks = ReadSet(), TensorChecks(self.recorder, approach.leaves_blanks)
        self.stand_ins = StandIns(call.precision, self.recorder)
        self.hooks = Hooks(roles, self.stand_ins.tensors, call.observing)
        self.recorder.around_hook = self.hooks.around_tensor_hook
        self.edges: dict[str, Any] = {}  # each differentiable output, or its edge in autograd's graph
        self.specs: dict[str, TensorSpec] = {}
        self._overwritten: str | None = None  # a tensor that the last recording of backward has used up
        self._watch_afresh()

    def _watch_afresh(self) -> None:
        observed = set[str]().union(*self.hooks.roles.observers.values())
        self.snapshot = Snapshot(ReadSet(observed=observed), skipped=modules.unwatched_attributes)
        packages = torch_internals.SYMBOLIC_PACKAGES if self.call.symbols else ()
        self.watcher = self.hooks.watcher = Watcher(self.snapshot, Recorder.__torch_dispatch__.__code__, packages)
        self.log = self.hooks.log = EffectLog(self.recorder, self.snapshot, self.stand_ins.tensors)
        self.recorder.names = self.snapshot.paths

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Records the body, and then drops all objects of the caller's, since this one lives as long as its trace."""
        as_numbers = torch_internals.symbols_as_plain_numbers(self.checks.format_size)
        with (
            torch.inference_mode(False),
            recording(self.recorder, self.approach.general_path, self.autocast, self.checks) as fill_caches,
            as_numbers if self.call.symbols else contextlib.nullcontext(),
        ):
            yield
        fill_caches(self.snapshot.cached_tensors())
        self.read_set.update(self.snapshot.read_set)
        self._watch_afresh()

    def run(self, named: dict[str, Any], positional: int, gathered_inputs: Mapping[str, Tensor]) -> Trace:
        with self._explained(), self._recording(), contextlib.ExitStack() as stack:
            stack.enter_context(modules.restored(self.model))
            stack.enter_context(torch.set_grad_enabled(self.call.training))
            stack.enter_context(self.stand_ins.installed(self.model, named))
            self._offer_inputs(trees.tensors_in(named) | dict(gathered_inputs))
            stack.enter_context(self.hooks.installed(self.model))
            layers.substitute_forwards(self.model, self.recorder)
            module_outputs = stack.enter_context(modules.track_scopes(self.model, self.recorder))
            self.snapshot.add("model", self.model)
            self.snapshot.add("arguments", self.stand_ins.arguments)
            stack.callback(self.snapshot.undo)
            return self._record(positional, module_outputs)

    def _offer_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        """Lets forward read its inputs, if this attempt is for that."""
        sources = (source for source in self.recorder.sources if source.kind == "input")
        self.recorder.input_reads.open(
            {source.node: (source.name, inputs[source.name]) for source in sources},
            self.watcher if self.approach.reads_inputs else None,
        )

    def _record(self, positional: int, module_outputs: list[ModuleOutput]) -> Trace:
        recorder, stand_ins = self.recorder, self.stand_ins
        values = list(stand_ins.arguments.items())
        recorder.functions.clear()
        loops = LoopRoller(recorder, self.watcher, self.log, self.refusals)
        # A rolled loop's body has plain sizes.
        with contextlib.nullcontext() if self.call.symbols else loops.rolling(), self.watcher.watching():
            function = self.model if self.call.with_hooks else self.model.forward
            result = function(*(value for _, value in values[:positional]), **dict(values[positional:]))
        recorder.input_reads.close()
        functions = {path: list(names) for path, names in recorder.functions.items()}
        self._refuse_what_cannot_be_repeated()
        if (dtype := self.call.precision.output) is not None:
            result = trees.map_leaves(result, lambda _, t: t.to(dtype) if t.is_floating_point() else t)

        tensors, rebound = trees.tensors_in(result, "output"), stand_ins.rebound()
        outputs = {name: self._output(tensor) for name, tensor in tensors.items()}
        updates, effects = stand_ins.updates(rebound), self.log.finish_forward(tensors, rebound)
        differentiable = {
            name: tensor for name, tensor in tensors.items() if tensor.requires_grad and self.call.training
        }
        self.edges = differentiable | {name: side.edge for name, side in effects.outputs.items() if side.edge}
        nodes = outputs | {name: side.node for name, side in effects.outputs.items()}
        self.specs = {name: recorder.spec_of(nodes[name]) for name in self.edges}
        loss = "output.loss" if "output.loss" in tensors else None
        forward = JointGraph(
            recorder.graph,
            list(recorder.sources),
            stand_ins.input_names,
            trees.template_of(result, "output"),
            outputs,
            loss,
            {},
            updates,
            set(rebound),
            [output for output in module_outputs if output.node.graph is recorder.graph],
            set(differentiable),
            functions,
            list(loops.notes.values()),
            guarded_inputs=list(recorder.input_reads.guards.inputs),
        )
        self._forward_sources = len(recorder.sources)
        expected = BackwardRequest(frozenset(name for name in differentiable if loss in (None, name)))
        backward = self._backward(expected)
        constants = {source: source.constant for source in recorder.sources if source.constant is not None}
        objects = {source_hole(source): tensor for source, tensor in (stand_ins.originals | constants).items()}
        return Trace(
            forward,
            effects,
            expected,
            self.read_set,
            stand_ins.arguments,
            self.log.objects | objects,
            self.log.closed_over,
            stand_ins.unregistered,
            frozenset(self.hooks.sites),
            self.log.retained,
            f"it calls {self.watcher.io}" if self.watcher.io else self.log.not_repeatable,
            self._later_backward,
            {expected: backward},
            recorder if isinstance(recorder, SymbolicRecorder) else None,
            recorder.input_reads.guards,
            bool(loops.rolled),
        )

    def _refuse_what_cannot_be_repeated(self) -> None:
        if self.watcher.io and self.watcher.formats_tensors:
            raise CaptureError(
                f"The model prints or logs a tensor ({self.watcher.io}), but its Python runs on tensors without data. "
                "Do that in a forward hook, which gets the real values."
            )
        for name in self.snapshot.iterators.keys() & self.watcher.advanced:
            raise CaptureError(
                f"Forward takes values from the iterator {self.snapshot.iterators[name]}, which capture cannot put "
                "back. Take them outside the model, and pass them in."
            )
        self.stand_ins.check_views()
        given = set(map(id, self.stand_ins.tensors.values()))
        for name, value in self.stand_ins.arguments.items():
            if type(value) not in (dict, list) and not given.issuperset(map(id, trees.tensors_in(value).values())):
                raise CaptureError(
                    f'The model stores tensors in its argument "{name}", such as a cache, and a parallel model cannot '
                    "hand them back that way. Use `model.generate`, or decode inside `with autosolve.gathered(model):`."
                )

    def _output(self, tensor: Tensor) -> fx.Node:
        """Returns an output's node.

        A clone that was left out is recorded now, since the caller may change it in place.
        """
        traced = self.recorder.traced(tensor)
        node: fx.Node = (
            self.recorder.record(torch.ops.aten.clone.default, traced) if traced.is_unmade_copy else traced
        ).node
        return node

    def _later_backward(self, request: BackwardRequest) -> Backward:
        """Records backward for other outputs from autograd's kept graph, without running forward again."""
        while True:
            self.hooks.new_observers.clear()
            with self._explained(), self._recording(), contextlib.ExitStack() as stack:
                self.snapshot.add("model", self.model)
                stack.callback(self.snapshot.undo)
                backward = self._backward(request)
            if not self.hooks.new_observers:
                return backward
            self.hooks.roles.observers |= {name: observer.names for name, observer in self.hooks.new_observers.items()}

    def _backward(self, request: BackwardRequest) -> Backward:
        recorder, edges = self.recorder, self.edges
        leaves = {
            source: tensor
            for source, tensor in self.stand_ins.tensors.items()
            if tensor.requires_grad and tensor.is_leaf
        }
        roots, watched = ([name for name in edges if name in names] for names in request)
        if not roots or not leaves:
            return Backward()
        if self._overwritten:
            raise CaptureError(
                f"A custom backward changes {self._overwritten} in place, so it cannot be captured again for other "
                "outputs. Compute a new tensor there, or wrap the model and the whole loss in one module."
            )
        recorder.backward, contexts = True, AutogradContexts(edges[name] for name in roots)
        self.watcher.mentioned.clear()
        specs = [TensorSpec.dense(self.specs[name].shape, self.specs[name].dtype) for name in roots]
        given = [recorder.source("tangent", name, spec, spec.dtype) for name, spec in zip(roots, specs)]
        tangents = recorder.sources[-len(roots) :]
        with torch.autocast("cpu", enabled=False), self.watcher.watching():
            results = torch.autograd.grad(
                [edges[name] for name in roots],
                [*leaves.values(), *(edges[name] for name in watched)],
                list(map(torch_internals.to_functional, given)),
                allow_unused=True,
                retain_graph=True,
            )
        nodes = [None if result is None else recorder.traced(result).node for result in results]
        effects = self.log.finish_backward()  # first, since a context may hold the model's own state
        self._overwritten = contexts.restore()
        tangent_nodes = {source.name: source.node for source in tangents}
        return Backward(
            tangents,
            {source: node for source, node in zip(leaves, nodes) if node},
            {
                name: node
                for name, node in zip(watched, nodes[len(leaves) :])
                if node and node is not tangent_nodes.get(name)
            },
            [source for source in recorder.sources[self._forward_sources :] if source.kind == "constant"],
            effects,
            self.watcher.io,
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Makes any failure a `CaptureError` that says where in the model it was."""
        try:
            yield
        except DataRead as error:
            can_guard = isinstance(error, InputRead) and not self.approach.reads_inputs
            if (self.approach.general_path and not can_guard) or self.edges:
                raise CaptureError(f"{error}\n{self._where(error)}") from None
            retry = _ReadsData()
            retry.place = _user_frame(error)[0]
            raise retry from None
        except ShardedInputRead:
            raise
        except CaptureError as error:
            raise CaptureError(f"{error}\n{self._where(error)}".strip()) from None
        except AutosolveError:
            raise
        except Exception as error:
            if "leaf Variable that requires grad" in str(error):
                raise CaptureError(
                    "The model changes in place an input or a parameter that requires a gradient. Use the form that "
                    f"returns a new tensor (inplace=False).\n{self._where(error)}"
                ) from None
            raise CaptureError(
                f"The model failed on the example inputs: {type(error).__name__}: {error}\n{self._where(error)}\n"
                "Check that the plain model runs on them. A custom operator needs a fake kernel (register_fake)."
            ) from error

    def _where(self, error: Exception) -> str:
        place, line = _user_frame(error)
        if self.recorder.backward and not place:
            return f'In the backward pass of module "{self.recorder.failed_in.path or type(self.model).__name__}".'
        module = self.recorder.scope.path or type(self.model).__name__
        return f'In module "{module}", at {place}:\n    {line}' if place else ""


def _user_frame(error: BaseException) -> tuple[str, str]:
    """Returns the innermost place in the traceback that is neither torch's code nor ours, and its source line."""
    frames = traceback.extract_tb(error.__traceback__)
    inner = [
        frame
        for frame in frames
        if not frame.filename.startswith(_NOT_USER_CODE) and "contextlib" not in frame.filename
    ]
    inner = inner or [frame for frame in frames if frame.name == "forward"]
    return (f"{inner[-1].filename}:{inner[-1].lineno}", inner[-1].line or "") if inner else ("", "")
