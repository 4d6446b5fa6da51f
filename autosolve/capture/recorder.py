"""A dispatch mode that runs a model on tensors without data and appends each operator to an fx graph."""

import bisect
import inspect
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from autosolve import torch_internals
from autosolve.capture.calls import Call, Slot, TensorSpec, name_of, named_arguments, substitute
from autosolve.capture.graph import REWRITTEN, Scope, Source, SourceKind
from autosolve.capture.input_reads import InputReader
from autosolve.capture.reads import DataRead, is_known, needs_values, read
from autosolve.errors import CaptureError
from autosolve.torch_internals import DispatchMode, OpOverload

aten = torch.ops.aten

MAX_NODES = 1_000_000
UNSEEDED = 0x5EED_1E55  # the generator's seed during capture, unless the model sets one
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_CAN_SWITCH_PROFILER = sys.version_info < (3, 12)  # later versions instrument all running code anew at each switch
META = torch.device("meta")
NO_DATA_MESSAGE = (
    "This tensor has no data. Forward stored it either in a step with micro-batches, where it never exists whole, or "
    "where autosolve cannot follow, as in a closure that forward made. Return it from forward, or store it in an "
    "attribute under a plan without micro-batches."
)
# torch cannot run these without data. Each returns a tensor like the named argument.
_SHAPED_LIKE = {
    aten._dirichlet_grad.default: "x",
    aten._sample_dirichlet.default: "self",
    aten._standard_gamma_grad.default: "self",
    aten.fractional_max_pool3d_backward.default: "self",
    aten.multi_margin_loss_backward.default: "self",
    aten.multilabel_margin_loss_backward.default: "self",
}

_Outputs = tuple[tuple[TensorSpec | None, ...], bool]  # and whether the operator returns a sequence
_MAX_KNOWN_OUTPUTS = 20_000
_known_outputs: dict[Hashable, _Outputs] = {}


class Traced(torch.Tensor):
    """A tensor without data that stands for a node."""

    node: fx.Node
    spec: TensorSpec
    is_unmade_copy = False  # a clone that was not recorded, and that no operator has used
    __torch_function__ = torch_internals.disabled_torch_function

    @staticmethod
    def of(node: fx.Node, spec: TensorSpec) -> "Traced":
        traced: Traced = torch_internals.wrapper_tensor(Traced, *spec)
        traced.node, traced.spec = node, spec
        return traced

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.spec.shape)}, {self.spec.dtype})"

    def __deepcopy__(self, memo: Any) -> "Traced":
        return self  # a model may hold one after a step in micro-batches

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CaptureError(NO_DATA_MESSAGE)


def is_constant(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor in the model's hands follows from no input, parameter, buffer or random draw."""
    inner = torch_internals.from_functional(tensor)
    return not (isinstance(inner, Traced) and inner.node.meta["varies"])


Rewrite = Callable[..., Any]


class Recorder(DispatchMode):
    """Appends each operator to `graph`. `rewrites` maps an operator to a function that records others instead."""

    def __init__(self, rewrites: dict[OpOverload, Rewrite]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.sources: list[Source] = []
        self.scope = Scope("")
        self.backward = False
        self.failed_in = self.scope  # of the last operator whose shapes could not be inferred
        self.functions: dict[str, list[str]] = defaultdict(list)
        self.last: fx.Node
        self.names: Mapping[int, str] = {}  # for the constants that the model's Python state holds, by their ids
        self.around_hook: Callable[[Any], Any] = lambda hook: hook  # for each hook that is registered on a tensor
        self.input_reads = InputReader()
        self.around_function: Callable[..., Any] | None = None  # for each torch function that the model calls
        self._checks: list[fx.Node] = []
        self._rewrites: dict[Any, Rewrite] = rewrites
        self._calls: dict[Hashable, Call] = {}
        self._constants: dict[int, Traced] = {}
        self._scope_starts: list[int] = [-1]
        self._scopes: list[Scope] = [self.scope]
        self._count = 0

    def enter(self, scope: Scope) -> None:
        """Enters a scope, and notes autograd's sequence number, from which backward operators later get their scope."""
        self.scope = scope
        self._scope_starts.append(torch_internals.next_autograd_number())
        self._scopes.append(scope)

    def mark_rewritten(self, path: str | None = None) -> None:
        """Notes that a module, by default the running one, does not call just the functions that its code names."""
        self.functions[self.scope.path if path is None else path].append(REWRITTEN)

    def current_scope(self) -> Scope:
        if self.backward and (number := torch_internals.running_autograd_number()) is not None:
            return self._scopes[bisect.bisect_right(self._scope_starts, number) - 1]
        return self.scope

    def source(
        self, kind: SourceKind, name: str, spec: TensorSpec, dtype: torch.dtype, constant: torch.Tensor | None = None
    ) -> Traced:
        node = self._node("placeholder", f"{kind}_{len(self.sources)}", (), {})
        node.meta.update(spec=spec, varies=kind != "constant")
        self.sources.append(Source(kind, name, node, dtype, constant))
        return Traced.of(node, spec)

    def placeholder(self, spec: TensorSpec) -> Traced:
        """Records an input of a graph that is not the model's, such as a loop's body."""
        node = self._node("placeholder", f"input_{self._count}", (), {})
        node.meta.update(spec=spec, varies=True)
        return Traced.of(node, spec)

    def switch_graph(self, graph: fx.Graph) -> fx.Graph:
        """Appends to another graph from now on, and returns the one before."""
        previous, self.graph = self.graph, graph
        self.last = next(iter(reversed(graph.nodes)), self.last)
        return previous

    def constant(self, tensor: torch.Tensor, known: bool) -> Traced:
        """Records a real tensor that is no part of the module. Only one made in forward is `known` never to change."""
        if tensor.is_meta or tensor.requires_grad:
            problem = "is on the meta device" if tensor.is_meta else "requires a gradient"
            raise CaptureError(
                f"The model uses a tensor of shape {list(tensor.shape)} that {problem} but is neither an argument nor "
                "one of its parameters or buffers. Pass it in, or register it with the module."
            )
        if id(tensor) not in self._constants:
            name = self.names.get(id(tensor), f"constant {len(self._constants)}")
            traced = self.source("constant", name, TensorSpec.of(tensor), tensor.dtype, tensor)
            if known:
                # It may share its memory with an array of the caller's.
                with torch_internals.without_dispatch_modes(), torch_internals.below_functionalization():
                    traced.node.meta["value"] = tensor.to("cpu", copy=True)
            self._constants[id(tensor)] = traced
        return self._constants[id(tensor)]

    def traced(self, tensor: torch.Tensor) -> Traced:
        """Returns what a tensor in the model's hands stands for now."""
        inner = torch_internals.from_functional(tensor)
        if not isinstance(inner, Traced):
            return self.constant(inner, known=False)
        if inner.node.graph is not self.graph:
            raise CaptureError(NO_DATA_MESSAGE)
        return inner

    def count_checks(self) -> int:
        return len(self._checks)

    def take_checks(self) -> list[fx.Node]:
        """Returns the operators without a result, such as assertions, that have been recorded since the last time."""
        checks, self._checks = self._checks, []
        return checks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Some functions, such as `from_numpy`, get here without being a torch function. Ours are not the model's.
        around, self.around_function = self.around_function, None
        # The watcher has nothing to see in here, and any profiler halves Python's speed.
        if is_watched := _CAN_SWITCH_PROFILER and inspect.ismethod(profiler := sys.getprofile()):
            sys.setprofile(None)
        try:
            return self.call(func, *args, **(kwargs or {}))
        finally:
            self.around_function = around
            if is_watched:
                sys.setprofile(profiler)

    def call(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Records an operator, or what it is rewritten to."""
        rewrite = self._rewrites.get(target)
        if rewrite is not None and (result := rewrite(self, *args, **kwargs)) is not NotImplemented:
            return result
        return self.record(target, *args, **kwargs)

    def record(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        operands: list[Traced] = []
        key = (target, self._key(args, operands), *((name, self._key([kwargs[name]], operands)) for name in kwargs))
        call = self._calls.get(key)
        if call is None:
            try:
                call = self._calls[key] = self._infer(_with_slots(target, args, kwargs, operands))
            except Exception as error:
                self.failed_in = self.current_scope()
                if not needs_values(target, error):
                    raise
                return self._compute(target, args, kwargs, operands)
        if call.random and torch.default_generator.initial_seed() != UNSEEDED:
            raise CaptureError("The model seeds torch in forward, which a program cannot repeat. Seed it outside.")
        if call.random and self.backward and torch_internals.is_inside_checkpoint():
            raise CaptureError(
                "torch.utils.checkpoint would draw other random numbers in backward than forward did. Turn the "
                "model's own checkpointing off: the plan decides what to recompute."
            )
        if self._count > MAX_NODES:
            raise CaptureError(f"The model runs more than {MAX_NODES:,} operators a step, which is the limit.")
        nodes = tuple(operand.node for operand in operands)
        remaining = iter(nodes)
        node = self._node(
            "call_function",
            target,
            tuple(_replace_tensors(args, remaining)),
            dict(zip(kwargs, _replace_tensors(list(kwargs.values()), remaining))),
        )
        varies = call.random or any(operand.meta["varies"] for operand in nodes)
        node.meta.update(call=call, operands=nodes, scope=self.current_scope(), backward=self.backward, varies=varies)
        specs = self._results_of(call)
        if not call.returns_many:
            node.meta["spec"] = call.outputs[0]
            if specs[0] is None:
                self._checks.append(node)
            return None if specs[0] is None else Traced.of(node, specs[0])
        node.meta["results"] = results = []
        for index, spec in enumerate(call.outputs):
            results.append(None if spec is None else self._node("call_function", operator.getitem, (node, index), {}))
            if spec is not None:
                self.last.meta.update(spec=spec, varies=varies)
        return [None if spec is None else Traced.of(item, spec) for item, spec in zip(results, specs)]  # type: ignore[arg-type]

    def spec_of(self, node: fx.Node) -> TensorSpec:
        """Returns a node's shape as the model sees it."""
        spec: TensorSpec = node.meta["spec"]
        return spec

    def _results_of(self, call: Call) -> Sequence[TensorSpec | None]:
        return call.outputs

    def _key_of(self, value: Any) -> Hashable:
        return value

    def _node(self, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        self._count += 1
        self.last = torch_internals.append_node(self.graph, op, target, args, kwargs, f"v{self._count}")
        return self.last

    def _key(self, values: Sequence[Any], operands: list[Traced]) -> tuple[Any, ...]:
        key: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is int:
                key.append(value)
            elif kind is list or kind is tuple or kind is torch.Size:
                key.append(self._key(value, operands))
            elif kind is Traced or isinstance(value, torch.Tensor):
                operands.append(value if kind is Traced and value.node.graph is self.graph else self.traced(value))
                operands[-1].is_unmade_copy = False
                key.append(self._key_of(operands[-1].spec))
            elif kind is torch.Generator:
                raise CaptureError("The model draws from a torch.Generator of its own. Use the default one.")
            else:
                key.append((kind, repr(value) if kind is float else self._key_of(value)))
        return tuple(key)

    def _infer(self, unfinished: Call) -> Call:
        """Returns the call with its outputs."""
        target, arguments, inputs = unfinished.target, unfinished.arguments, unfinished.inputs
        if isinstance(target, OpOverload) and torch_internals.schema_of(target).is_mutable:
            raise CaptureError(
                f"{name_of(target)} changes a tensor in place that is not a buffer or an argument of the model, or "
                "is a custom operator that changes its arguments. Register the tensor as a buffer, or return a new one."
            )
        if target in _PRODUCTS and len(dtypes := {str(spec.dtype) for spec in inputs}) > 1:
            raise CaptureError(  # the meta kernels let this pass
                f"{name_of(target)} is given {' and '.join(sorted(dtypes))}. `precision` casts weights and inputs, but "
                "not buffers: cast the buffer where it is used, or use autocast instead."
            )
        outputs, many = _outputs_of(unfinished)
        return Call(target, arguments, unfinished.positional, inputs, outputs, many)

    def value_of(self, node: fx.Node, what: str) -> torch.Tensor:
        """Returns a value that the model reads by `what`, or raises `DataRead`. Call it outside the recorder's mode."""
        value: torch.Tensor = read(node) if is_known(node) else self.input_reads.read(node, what)
        return value

    def _compute(self, target: Any, args: Any, kwargs: dict[str, Any], operands: list[Traced]) -> Any:
        """Runs an operator whose result, or its shape, follows from values. They must be constant, or guarded."""
        slots = (Slot(index) for index in range(len(operands)))
        with torch_internals.without_dispatch_modes(), torch_internals.below_functionalization():
            values = [self.value_of(operand.node, name_of(target)) for operand in operands]
            leading = substitute(_replace_tensors(args, slots), values)
            result = target(
                *leading, **dict(zip(kwargs, substitute(_replace_tensors([*kwargs.values()], slots), values)))
            )
        if isinstance(result, tuple | list):
            return [self.constant(item, known=True) for item in result]
        return self.constant(result, known=True) if isinstance(result, torch.Tensor) else result


def _outputs_of(call: Call) -> _Outputs:
    """Remembers ATen's answers between captures, since many of its meta kernels are slow Python."""
    if not (isinstance(call.target, OpOverload) and call.target.namespace == "aten"):
        return _run_on_meta(call)
    key = call.target, repr(call.arguments), call.inputs, torch.get_default_dtype()
    if key not in _known_outputs:
        if len(_known_outputs) >= _MAX_KNOWN_OUTPUTS:
            _known_outputs.clear()
        _known_outputs[key] = _run_on_meta(call)
    return _known_outputs[key]


def _run_on_meta(call: Call) -> _Outputs:
    with torch_internals.without_dispatch_modes(), torch_internals.below_functionalization():
        if call.target in _SHAPED_LIKE:
            like = call.inputs[call.arguments[_SHAPED_LIKE[call.target]].index]
            result: Any = TensorSpec.dense(like.shape, like.dtype).on_meta()
        else:
            result = call.bind(META)(*(spec.on_meta() for spec in call.inputs))
    many = isinstance(result, tuple | list)
    results = result if many else [result]
    if not all(item is None or isinstance(item, torch.Tensor) for item in results):
        raise DataRead(call.name)
    if any(item is not None and item.layout != torch.strided for item in results):
        raise CaptureError(f"{call.name} makes a sparse tensor. Use dense ones (sparse=False).")
    return tuple(None if item is None else TensorSpec.of(item) for item in results), many


def _with_slots(target: Any, args: Any, kwargs: dict[str, Any], operands: list[Traced]) -> Call:
    slots = (Slot(index) for index in range(len(operands)))
    args = _replace_tensors(args, slots)
    kwargs = dict(zip(kwargs, _replace_tensors(list(kwargs.values()), slots)))
    arguments, positional = named_arguments(target, args, kwargs)
    inputs = tuple(operand.spec for operand in operands)
    return Call(target, arguments, positional, inputs, (), False)


def _replace_tensors(values: Sequence[Any], replacements: Any) -> list[Any]:
    return [
        next(replacements)
        if isinstance(value, torch.Tensor)
        else _replace_tensors(value, replacements)
        if isinstance(value, list | tuple)
        else value
        for value in values
    ]
