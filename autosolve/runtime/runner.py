"""Stands in for a parallel model's forward: finds or makes the program for each call, and runs it."""

import contextlib
import functools
import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from autosolve import trees
from autosolve.capture import capture
from autosolve.capture.modules import CALL_OVERRIDE, RUNNER, held_tensors, name_arguments, shared_inputs
from autosolve.capture.sandbox import active_autocast
from autosolve.capture.state import state_key
from autosolve.errors import AutosolveError, InputError
from autosolve.layout.layouts import Sharding
from autosolve.program.blueprint import Adaptation, Blueprint, router_for
from autosolve.runtime.bridge import Boundary, Step
from autosolve.runtime.executable import Executable
from autosolve.runtime.whole import whole_parameters
from autosolve.runtime.world import World, broadcast, gather, together
from autosolve.space.pins import to_placements
from autosolve.torch_internals import without_dispatch_modes

MAX_PROGRAMS = 32


def runner_of(model: nn.Module) -> "Runner":
    runner = vars(model).get(RUNNER) if isinstance(model, nn.Module) else None
    if not isinstance(runner, Runner):
        raise InputError(
            f"This {type(model).__name__} is not a parallel model. Pass the model that autosolve.parallelize or "
            "Plan.apply returned, outside `gathered`."
        )
    return runner


class Runner:
    def __init__(self, model: nn.Module, world: World, blueprint: Blueprint, plan: Any) -> None:
        self.model, self.world, self.blueprint, self.plan = model, world, blueprint, plan
        self._router = router_for(blueprint)
        self._programs: OrderedDict[Hashable, tuple[Boundary, list[Any]]] = OrderedDict()
        self._own = {name: vars(model)[name] for name in ("forward", CALL_OVERRIDE) if name in vars(model)}

    def install(self) -> None:
        @functools.wraps(self.model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self(args, kwargs)

        vars(self.model).update({"forward": forward, CALL_OVERRIDE: forward, RUNNER: self})

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        with whole_parameters(self.model):
            for name in ("forward", CALL_OVERRIDE, RUNNER):
                del vars(self.model)[name]
            vars(self.model).update(self._own)
            try:
                yield
            finally:
                self.install()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__reduce__()

    def __reduce__(self) -> Any:
        raise AutosolveError(
            "A parallel model cannot be copied or pickled. Copy the model before parallelize, or inside "
            "`with autosolve.gathered(model):`; save it with torch.distributed.checkpoint."
        )

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = trees.map_leaves(name_arguments(self.model, args, kwargs), self._admit)
        inputs = trees.tensors_in(named)
        training = torch.is_grad_enabled()
        key = (
            trees.describe(named, _tensor_key),
            len(args),
            tuple(shared_inputs(inputs).values()),
            training,
            active_autocast(),
            state_key(self.model),
        )
        entry = self._programs.get(key)
        if entry is None:
            with without_dispatch_modes(), torch.inference_mode(False):
                entry = self._programs[key] = self._compile(args, kwargs, inputs, training)
            if len(self._programs) > MAX_PROGRAMS:
                self._programs.popitem(last=False)
        else:
            self._programs.move_to_end(key)
        boundary, places = entry
        tensors = {("input", name): tensor for name, tensor in inputs.items()}
        tensors.update((source, holder[attribute]) for source, holder, attribute in places)
        step = Step(boundary, tensors)
        outputs = step.forward()
        for source, holder, attribute in places if step.assigned else ():
            holder[attribute] = step.assigned.get(id(tensors[source]), holder[attribute])
        return trees.fill(boundary.template, outputs)

    def _admit(self, name: str, tensor: Tensor) -> Tensor:
        """Brings a DTensor to placements that a program can start from."""
        if not isinstance(tensor, DTensor):
            return tensor
        mesh = self.world.mesh
        if tensor.device_mesh != mesh and not torch.equal(tensor.device_mesh.mesh, mesh.mesh):
            raise InputError(
                f'"{name}" is a DTensor on a mesh of {tuple(tensor.device_mesh.shape)}, but the model\'s is '
                f"{self.world.shape}. Make it with autosolve.shard_batch, or on a parameter's device_mesh."
            )
        usable = tuple(one if type(one) is Shard else Replicate() for one in tensor.placements)
        return tensor if usable == tensor.placements else tensor.redistribute(placements=usable)

    def _compile(self, args: Any, kwargs: Any, inputs: dict[str, Tensor], training: bool) -> tuple[Boundary, list[Any]]:
        with together("reading the inputs"):
            summary = {name: _summary(name, tensor) for name, tensor in inputs.items()}
        _check_same_inputs(gather(summary))
        with together("capturing the model"):
            graph = capture(self.model, args, kwargs, self.blueprint.precision, training)
            places = self._places()
            spread = {name: sharding_of(tensor) for name, tensor in inputs.items() if isinstance(tensor, DTensor)}
            adaptation = Adaptation(self.blueprint, graph, spread, self._router)
            picks = adaptation.choose() if self.world.rank == 0 else ()
            steps = [
                (op.key, op.call and (op.call.inputs, op.call.arguments)) for op in adaptation.formulation.operations
            ]
        if len(set(gather(hashlib.sha256(repr(steps).encode()).digest()))) > 1:
            raise InputError(
                "The ranks run different computations: a plain argument, a module attribute, train() or eval(), or "
                "the gradient mode differs between them. Call the model alike on every rank."
            )
        executable = Executable(adaptation.program(broadcast(picks)), self.world)
        whole = {name for name in graph.outputs if adaptation.ends.leaves_whole(graph, name)}
        return Boundary(executable, graph, whole), places

    def _places(self) -> list[Any]:
        """Where each call finds the model's tensors, since the user may replace them."""
        places = []
        parameters = dict(self.model.named_parameters())
        for name, holder, attribute in held_tensors(self.model):
            places.append((("parameter" if name in parameters else "buffer", name), holder, attribute))
        for name, parameter in parameters.items():
            planned = self.blueprint.parameters.get(name)
            if planned is None or not isinstance(parameter, DTensor) or parameter.placements != to_placements(planned):
                raise InputError(
                    f'The parameter "{name}" was added or replaced after the plan was applied. '
                    "Finish building the model before parallelize."
                )
        return places


def _tensor_key(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.requires_grad, tensor.placements if isinstance(tensor, DTensor) else None


def sharding_of(tensor: DTensor) -> Sharding:
    return tuple(one.dim if isinstance(one, Shard) else None for one in tensor.placements)


def _summary(name: str, tensor: Tensor) -> tuple[str, bytes]:
    if tensor.is_meta:
        raise InputError(f'"{name}" is on the meta device. Examples for planning may be, but a call needs real data.')
    shape = f"{list(tensor.shape)} {tensor.dtype}"
    if isinstance(tensor, DTensor):
        return f"{shape} {tensor.placements}", b""
    data = tensor.new_empty(tensor.shape, device="cpu").copy_(tensor.detach()).view(-1).view(torch.uint8)
    return shape, hashlib.sha256(data.numpy().data).digest()


def _check_same_inputs(summaries: list[dict[str, tuple[str, bytes]]]) -> None:
    first = summaries[0]
    for rank, other in enumerate(summaries):
        for name in first | other:
            ours, theirs = (summary.get(name, ("missing", b"")) for summary in (first, other))
            if ours != theirs:
                how = "other values" if ours[0] == theirs[0] else f"{theirs[0]}, not {ours[0]}"
                raise InputError(
                    f'The input "{name}" differs between ranks 0 and {rank} ({how}). A plain tensor is the whole '
                    "batch, the same on every rank. If each rank loads its own samples, join them first with "
                    "autosolve.shard_batch(model, batch)."
                )
