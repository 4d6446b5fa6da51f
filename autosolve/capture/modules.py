"""Handles modules during capture: finds their tensors, tracks which one is running, and restores them afterwards."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autosolve import torch_internals, trees
from autosolve.capture.graph import ModuleOutput, Scope
from autosolve.capture.recorder import Recorder
from autosolve.errors import CaptureError, InputError

# Where a parallel model keeps what replaces its forward. torch calls the first in place of hooks and forward.
CALL_OVERRIDE = "_compiled_call_impl"
RUNNER = "_autosolve_runner"
ACCELERATE_FLAG = "_is_accelerate_prepared"  # which Accelerate tests before it wraps a model
RUNNER_ATTRIBUTES = (RUNNER, CALL_OVERRIDE, ACCELERATE_FLAG, "forward", "compile", "generate")


def is_parallel(model: nn.Module) -> bool:
    """Returns whether a plan has been applied to the model. Inside `gathered` it is a plain one."""
    return RUNNER in vars(model)


@contextlib.contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    """Afterwards puts each module back into training or evaluation mode, as it was."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def refuse_torchscript(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(
                f'Module "{path or type(model).__name__}" is compiled by TorchScript, which hides its code and state '
                "from capture. Use the plain nn.Module, without torch.jit.script or torch.jit.trace."
            )


def held_tensors(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yields each parameter, buffer and tensor attribute: its name, and the dictionary and key that hold it."""
    for path, module in model.named_modules():
        for holder in (module._parameters, module._buffers, vars(module)):
            for key, value in holder.items():
                if isinstance(value, torch.Tensor):
                    yield f"{path}.{key}" if path else key, holder, key


def substitute_in_lists(model: nn.Module, stand_ins: dict[int, torch.Tensor]) -> None:
    """Puts stand-ins into the lists, tuples and dictionaries in which modules also keep tensors, as nn.LSTM does."""
    for module in model.modules():
        for name, value in vars(module).items():
            if type(value) is tuple and any(id(item) in stand_ins for item in value):
                vars(module)[name] = tuple(stand_ins.get(id(item), item) for item in value)
            elif type(value) is list and any(id(item) in stand_ins for item in value):
                value[:] = [stand_ins.get(id(item), item) for item in value]
            elif type(value) is dict and any(id(item) in stand_ins for item in value.values()):
                value.update({key: stand_ins.get(id(item), item) for key, item in value.items()})


def shared_inputs(inputs: dict[str, torch.Tensor]) -> dict[str, str]:
    """Maps each input to the first name of the same tensor.

    Integers stay apart, so ids and labels can be split apart.
    """
    first: dict[int, str] = {}
    return {
        name: first.setdefault(id(tensor), name) if tensor.is_floating_point() else name
        for name, tensor in inputs.items()
    }


def original_forward(model: nn.Module) -> Callable[..., Any]:
    forward: Callable[..., Any] = vars(model)[RUNNER].original_forward if is_parallel(model) else model.forward
    return torch_internals.uncompiled(forward)


def name_arguments(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """Returns the arguments of a call by the names that `forward` gives them: positional ones first, as passed."""
    signature = inspect.signature(original_forward(model))
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        unknown = [name for name in kwargs if name not in signature.parameters]
        cause = f"{error}; it has no argument {unknown[0]!r}" if unknown and unknown[0] not in str(error) else error
        raise InputError(f"{type(model).__name__}.forward({names}) cannot take these arguments: {cause}.") from None
    positional: list[str] = []
    for name, value in bound.arguments.items():
        many = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        positional += [f"{name}.{index}" for index in range(len(value))] if many else [name]
    return dict(zip(positional, args)) | dict(kwargs)


def unwatched_attributes(module: nn.Module) -> tuple[str, ...]:
    """Returns the attributes that are not model state: the parallel runner, and an RNN's own list of its weights."""
    if isinstance(module, nn.RNNBase):
        return "_flat_weights", "_flat_weight_refs", RUNNER
    return RUNNER_ATTRIBUTES if is_parallel(module) else ()


@contextlib.contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Gives a parallel or compiled model its own forward, and afterwards takes out all that capture put in."""
    attributes = [vars(module) for module in model.modules()]
    containers = [
        *attributes,
        *(value for table in attributes for value in table.values() if type(value) in (dict, list)),
    ]
    contents = [container.copy() for container in containers]
    try:
        if is_parallel(model):
            vars(model).update({"forward": original_forward(model), CALL_OVERRIDE: None})
        for module, table in zip(model.modules(), attributes):
            table.update(torch_internals.uncompiled_attributes(module))
        yield
    finally:
        for container, content in zip(containers, contents):
            if isinstance(container, list):
                container[:] = content
                continue
            for key in container.keys() - content.keys():
                del container[key]
            container.update(content)


@contextlib.contextmanager
def track_scopes(model: nn.Module, recorder: Recorder) -> Iterator[list[ModuleOutput]]:
    """Hooks every submodule to track the running scope, and yields a list that fills with the modules' outputs."""
    outputs: list[ModuleOutput] = []
    paths = {module: path for path, module in model.named_modules() if path}

    def enter(module: nn.Module, args: Any) -> None:
        recorder.enter(Scope(paths[module], recorder.scope))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        first = output if isinstance(output, torch.Tensor) else next(iter(trees.tensors_in(output).values()), None)
        if first is not None:
            outputs.append(ModuleOutput(recorder.scope, recorder.traced(first).node, recorder.last))
        recorder.enter(recorder.scope.parent or recorder.scope)

    with contextlib.ExitStack() as stack:
        for module in paths:
            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            stack.enter_context(module.register_forward_hook(leave))
        yield outputs
