"""Stands in for a parallel model's forward: finds or makes the program for each call, and runs it."""

import abc
import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from autosolve.capture import JointGraph, Precision
from autosolve.capture.effects import Callback
from autosolve.capture.formulas import Sizes
from autosolve.capture.general import SymbolTable, dimensions_of, graph_for
from autosolve.capture.input_reads import ShardedInputRead
from autosolve.capture.joint import ModelCall
from autosolve.capture.modules import ACCELERATE_FLAG, CALL_OVERRIDE, RUNNER, RUNNER_ATTRIBUTES
from autosolve.capture.trace import BackwardRequest, GraphVariant, Trace
from autosolve.errors import AutosolveError, InputError
from autosolve.layout.layouts import Sharding
from autosolve.layout.routes import Router
from autosolve.program.decisions import StageDecisions, router_for
from autosolve.runtime.agreement import Agreement, ReplicatedTensors, common_graph
from autosolve.runtime.blocks import ShardLocation
from autosolve.runtime.boundary import Tensors
from autosolve.runtime.generation import unsharding_generate
from autosolve.runtime.guarded_inputs import GuardedInputs
from autosolve.runtime.kernels import KernelCache, check_compiler
from autosolve.runtime.prepared import STORED, CommonProgram, PreparedCall, Runnable
from autosolve.runtime.programs import GeneralProgram, ProgramCache, exact_key, general_key
from autosolve.runtime.replicas import CALLS_BETWEEN_CHECKS, equalize_replicas
from autosolve.runtime.resizing import Dimensions
from autosolve.runtime.shards import gathered
from autosolve.runtime.traces import BoundTrace, TraceCache
from autosolve.runtime.unsharding import EagerCalls
from autosolve.runtime.weights import Layouts
from autosolve.runtime.world import World, any_rank, broadcast, gather, lockstep, raising_on_all_ranks
from autosolve.torch_internals import uncompiled, without_compile_wrapper, without_dispatch_modes


def runner_of(model: nn.Module) -> "BaseRunner[Any]":
    """Returns the runner of a parallel model, or raises `InputError` for any other object."""
    inner = without_compile_wrapper(model)
    runner = vars(inner).get(RUNNER) if isinstance(inner, nn.Module) else None
    if not isinstance(runner, BaseRunner):
        raise InputError(
            f"This {type(inner).__name__} is not a parallel model. Pass the model that autosolve.parallelize or "
            "Plan.apply returned, outside `gathered`."
        )
    if inner is not model:
        runner.compile()
    return runner


# torch.compile traces these two, and so tells the runner to compile. It stays out of all that follows.


def _forward(runner: "BaseRunner[Any]", /, *args: Any, **kwargs: Any) -> Any:
    return _run(runner, torch.compiler.is_compiling(), args, kwargs)


def _call(runner: "BaseRunner[Any]", /, *args: Any, **kwargs: Any) -> Any:
    return _run_with_hooks(runner, torch.compiler.is_compiling(), args, kwargs)


@torch.compiler.disable
def _run(runner: "BaseRunner[Any]", compiles: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if compiles:
        runner.compile()
    if runner.eager_calls:
        return runner.eager_calls.run(uncompiled(runner.original_forward), args, kwargs, runner.precision.output)
    return runner(args, kwargs)


@torch.compiler.disable
def _run_with_hooks(runner: "BaseRunner[Any]", compiles: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Stands in for the call of a module. The model's own hooks are then part of what is captured."""
    if compiles:
        runner.compile()
    before, runner.with_hooks = runner.with_hooks, True
    try:
        return runner.model.forward(*args, **kwargs)  # which the user may have wrapped since
    finally:
        runner.with_hooks = before


class _RefusesAccelerate:
    """Stops Accelerate, and so the stock Trainer, when it asks whether it has prepared the model already."""

    def __bool__(self) -> bool:
        raise InputError(
            "A parallel model cannot go to transformers.Trainer or Accelerator.prepare, which would split its batches "
            "and average its gradients once more. Use autosolve.huggingface.Trainer, or leave the model out of prepare."
        )


class BaseRunner(abc.ABC, Generic[Runnable]):
    """Replaces a model's forward: captures each call, caches its program, and checks that the ranks agree."""

    # The attributes that lead to the model. A deep copy of the model copies them, and shares the others.
    _MODEL_ATTRIBUTES: tuple[str, ...] = ("model", "original_forward", "_overridden")

    def __init__(self, model: nn.Module, world: World, precision: Precision, layouts: Layouts, plan: Any) -> None:
        self.model, self.world, self.precision, self.layouts, self.plan = model, world, precision, layouts, plan
        self.original_forward = model.forward
        self.is_compiled = False
        self.planned_sizes: Mapping[str, Sequence[int]] = {}  # the shapes of the plan's examples
        self._overridden = {name: vars(model)[name] for name in RUNNER_ATTRIBUTES if name in vars(model)}
        self._start_empty()

    def _start_empty(self) -> None:
        self.traces, self.agreement = TraceCache(self.model), Agreement(deferred=self.world.device.type != "cpu")
        self.with_hooks, self._guarded_inputs = False, GuardedInputs()
        self.eager_calls: EagerCalls | None = None  # set inside `unshard_by_block`
        self._programs = ProgramCache[Runnable]()
        self.kernels, self._calls = KernelCache(), 0

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Makes all further programs compiled ones. It takes the arguments of `nn.Module.compile`, and needs none."""
        if not self.is_compiled:
            self.is_compiled, self._programs = True, ProgramCache()

    def install(self) -> None:
        # Partials, since a deep copy of the model would keep the very same closures.
        forward = functools.update_wrapper(functools.partial(_forward, self), self.original_forward)
        vars(self.model).update(
            {"forward": forward, CALL_OVERRIDE: functools.partial(_call, self), "compile": self.compile, RUNNER: self}
        )
        vars(self.model).update({ACCELERATE_FLAG: _RefusesAccelerate(), **unsharding_generate(self.model)})

    @abc.abstractmethod
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def forward_backward(self, args: tuple[Any, ...], kwargs: dict[str, Any], scale: float | Tensor) -> Tensor: ...

    @abc.abstractmethod
    def whole(self) -> contextlib.AbstractContextManager[None]: ...

    @abc.abstractmethod
    def shard_locations(self) -> dict[str, ShardLocation]:
        """Returns where each parameter's shards lie."""

    @contextlib.contextmanager
    def with_all_parameters(self, doing: str) -> Iterator[None]:
        """Checks that all ranks are `doing` the same, and gives the model a tensor for every parameter."""
        self._check_not_unsharding()
        lockstep().check(doing)
        yield

    def _check_not_unsharding(self) -> None:
        if self.eager_calls:
            raise InputError(
                "The model is running a block at a time, as in `generate`. Train, copy or gather it after that."
            )

    @abc.abstractmethod
    def _variant(self, trace: Trace) -> tuple[BackwardRequest, GraphVariant]:
        """Returns the graph with which a call starts."""

    @abc.abstractmethod
    def _prepare_input(self, tensor: Tensor) -> Tensor:
        """Brings an input to a form that a program can start from. Call it on every rank."""

    @abc.abstractmethod
    def _make_runnable(self, graph: JointGraph, tensors: Tensors, hints: Mapping[str, str]) -> Runnable: ...

    @abc.abstractmethod
    def _is_short_of_memory(self) -> bool:
        """Returns whether the plan's overlap is limited by memory."""

    def _free_symbols(self, symbols: SymbolTable) -> list[int]:
        """Returns the symbols whose values a program need not be made for."""
        return list(range(len(symbols.values)))

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        self._check_not_unsharding()
        with self.whole():
            installed = {name: vars(self.model).pop(name) for name in RUNNER_ATTRIBUTES if name in vars(self.model)}
            vars(self.model).update(self._overridden)
            try:
                yield
            finally:
                vars(self.model).update(installed)

    def __deepcopy__(self, memo: Any) -> Any:
        self._check_not_unsharding()
        copied = memo[id(self)] = object.__new__(type(self))
        vars(copied).update(vars(self))
        vars(copied).update({name: copy.deepcopy(vars(self)[name], memo) for name in self._MODEL_ATTRIBUTES})
        vars(copied.model)[CALL_OVERRIDE] = functools.partial(_call, copied)  # torch leaves it out
        copied._overridden.pop(CALL_OVERRIDE, None)  # since a compiled call would enter the original
        copied._start_empty()
        return copied

    def __reduce__(self) -> Any:
        raise AutosolveError(
            "A parallel model cannot be pickled. Save it with autosolve.save, or write its weights as safetensors "
            "with autosolve.export."
        )

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], with_hooks: bool) -> PreparedCall[Runnable]:
        """Finds or makes the program for a call. Call it on every rank.

        A change on one rank that the graph does not show, as for logging, does no harm.
        """
        prepared = self._prepare(args, kwargs, with_hooks)
        self._calls += 1  # only now, when the ranks are known to be making the same call
        if self._calls % CALLS_BETWEEN_CHECKS == 0:
            with without_dispatch_modes():
                equalize_replicas(self.model.parameters(), self.world.device)
        return prepared

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], with_hooks: bool) -> PreparedCall[Runnable]:
        self._check_not_unsharding()
        call = ModelCall(self.model, args, kwargs, self.precision, torch.is_grad_enabled(), with_hooks)
        call = self._guarded_inputs.gathered_for(call)
        try:
            bound, request, variant = self._bind(call)
            program, shared = self._programs.find(bound, variant), _replicated_tensors(bound, variant)
        except ShardedInputRead as read:
            self.agreement.before_forward(None, None)
            self._guarded_inputs.learn(call, read.name)
            return self._prepare(args, kwargs, with_hooks)
        except Exception:
            self.agreement.before_forward(None, None)
            with raising_on_all_ranks("capturing the model"):
                raise
        observers = sorted(step.description for step in bound.trace.effects.steps if isinstance(step, Callback))
        if self.agreement.before_forward(program and (program.name, observers), shared) and program:
            return PreparedCall(bound, request, variant, program, self._tensors(bound, variant))
        return self._prepare_anew(call, bound, request, variant)

    def _prepare_anew(
        self, call: ModelCall, bound: BoundTrace, request: BackwardRequest, variant: GraphVariant
    ) -> PreparedCall[Runnable]:
        """Prepares a call when some rank lacks the program, or the ranks disagree."""
        if self._guarded_inputs.learn(call):  # which also hears of a rank on which capture has failed
            return self._prepare(tuple(call.args), dict(call.kwargs), call.with_hooks)
        while True:
            sites = bound.trace.sites
            is_new = self.traces.learn(gather((self.traces.roles.observers, sites)), sites)
            if not any_rank([is_new])[0]:
                break
            with raising_on_all_ranks("capturing the model"):
                bound, request, variant = self._bind(call) if is_new else (bound, request, variant)
        self.agreement.check_inputs(_replicated_tensors(bound, variant))
        return self._prepare_together(bound, request, variant, {}, {})

    def _bind(self, call: ModelCall) -> tuple[BoundTrace, BackwardRequest, GraphVariant]:
        bound = self.traces.bind(call, before_capture=self._check_parameters)
        for name, tensor in bound.inputs.items():
            self._check_input(name, tensor)
        request, variant = self._variant(bound.trace)
        if bound.general and bound.sizes and not bound.general.stands_for(bound.sizes):
            return self._bind(call)  # this backward is new, and has added a condition
        return bound, request, variant

    def _prepare_together(
        self,
        bound: BoundTrace,
        request: BackwardRequest,
        variant: GraphVariant,
        prepared_inputs: Tensors,
        hints: Mapping[str, str],
    ) -> PreparedCall[Runnable]:
        """Makes the program, unless all ranks have it."""
        program = self._programs.find(bound, variant)
        if set(gather(program and program.name)) == {program and program.name} and program:
            return PreparedCall(bound, request, variant, program, self._tensors(bound, variant, prepared_inputs))
        if any_rank([self.is_compiled])[0]:  # a program's order follows from it
            with raising_on_all_ranks("looking for a compiler"):
                check_compiler(self.world.device)
            self.compile()
        symbolic = set(gather(bound.sizes and (variant.digest, bound.sizes.values)))
        if not (is_general := len(symbolic) == 1 and None not in symbolic):
            plain = replace(variant, graph=graph_for(variant.graph, bound.sizes)) if bound.sizes else variant
            graph, is_reordered = common_graph(plain, bound.trace.forward.template)
        self.agreement.check_attributes(_replicated_tensors(bound, variant))
        tensors = self._tensors(bound, variant, prepared_inputs)
        with without_dispatch_modes(), torch.inference_mode(False):
            if is_general:
                program = self._make_general(bound, variant, tensors, hints)
            else:
                name = broadcast(repr(exact_key(bound, variant)))
                program = CommonProgram(name, self._make_runnable(graph, tensors, hints), is_reordered)
                self._programs.add(bound, variant, program)
        return PreparedCall(bound, request, variant, program, tensors)

    def _make_general(
        self, bound: BoundTrace, variant: GraphVariant, tensors: Tensors, hints: Mapping[str, str]
    ) -> CommonProgram[Runnable]:
        """Makes a program for all the sizes that a trace stands for, and returns it bound to those of the call."""
        assert bound.general and bound.sizes
        dimensions, symbols = Dimensions(dimensions_of(variant.graph)), bound.general.symbols
        free = self._free_symbols(symbols)
        wanted = symbols.at_least(bound.sizes, self.planned_sizes if self._is_short_of_memory() else {}, free)
        start = wanted if bound.general.meets_conditions(wanted) else bound.sizes
        distinctive = dimensions.distinctive_sizes(start, free, bound.general.meets_conditions)
        # The call's own sizes always work, though coincidences among them may rule out others.
        for values in (broadcast(distinctive.values), bound.sizes.values):
            runnable = self._make_runnable(graph_for(variant.graph, Sizes(values), keeps_formulas=True), tensors, hints)
            made = CommonProgram(broadcast(repr((general_key(bound, variant), values))), runnable, False)
            general = GeneralProgram(made, dimensions, Sizes(values), self._is_short_of_memory())
            program = general.for_sizes(bound.sizes)
            if not any_rank([program is None])[0]:
                break
        assert program is not None
        self._programs.add_general(bound, variant, general)
        return program

    def _tensors(self, bound: BoundTrace, variant: GraphVariant, prepared_inputs: Tensors | None = None) -> Tensors:
        """Returns the tensor for each source of the graph. Call it on every rank."""
        tensors = dict(
            prepared_inputs
            or {("input", name): self._prepare_input(value) for name, value in sorted(bound.inputs.items())}
        )
        for key, source in variant.live.items():
            if key not in tensors:
                tensor = bound.tensor_of(source)
                tensors[key] = tensor if source.kind == "parameter" else gathered(tensor)
        return tensors

    def _check_parameters(self) -> None:
        for name, parameter in self.model.named_parameters():
            if not self._is_in_place(name, parameter):
                raise InputError(
                    f'The parameter "{name}" was added or replaced after the plan was applied. '
                    "Finish building the model before parallelize."
                )

    def _is_in_place(self, name: str, parameter: Tensor) -> bool:
        return isinstance(parameter, DTensor) and parameter.placements == self.layouts.get(name)

    def _check_input(self, name: str, tensor: Tensor) -> None:
        if tensor.is_meta:
            raise InputError(
                f'"{name}" is on the meta device. Examples for planning may be, but a call needs real data.'
            )


def _replicated_tensors(bound: BoundTrace, variant: GraphVariant) -> ReplicatedTensors:
    unsynchronised = [
        source for source in variant.live.values() if source.kind == "constant" or source in bound.trace.unregistered
    ]
    tensors = {source.name: bound.tensor_of(source) for source in unsynchronised}
    changed = {source.name for source in variant.graph.updates}
    return ReplicatedTensors(
        bound.inputs, {name: tensor for name, tensor in tensors.items() if tensor not in STORED}, changed
    )


def routers_for(decisions: StageDecisions, ranks: Sequence[int] | None = None) -> dict[bool, Router]:
    """Returns a stage's routers for eager and for compiled programs."""
    return {compiles: router_for(replace(decisions, compile=compiles), ranks) for compiles in (False, True)}


def sharding_of(tensor: DTensor) -> Sharding:
    return tuple(placement.dim if isinstance(placement, Shard) else None for placement in tensor.placements)
