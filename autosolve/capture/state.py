"""The Python state of a model: what a program depends on, and what forward does to it that no program repeats."""

import itertools
import operator
import types
import warnings
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from autosolve import torch_internals, trees
from autosolve.capture.modules import CALL_OVERRIDE, RUNNER
from autosolve.capture.recorder import is_constant
from autosolve.errors import CaptureError

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {CALL_OVERRIDE, RUNNER}
_CLASS_ATTRIBUTES = (int, float, str, types.FunctionType)
_hooks_of = operator.itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN_KEYS = frozenset([bool, int, str, type(None)])  # most attributes; with its type, such a value describes itself


def state_key(model: nn.Module) -> Hashable:
    """Differs when anything about the model has changed that could change its graph. Made in every step."""
    tensors: dict[int, int] = {}
    modules = _modules_in(model)
    # Each object is described once: Hugging Face modules all hold the same large configuration.
    seen: dict[int, Any] = {id(module): (index, module) for index, module in enumerate(modules)}

    def tensor_key(tensor: torch.Tensor | None) -> Hashable:
        if tensor is None:
            return None
        which = tensors.setdefault(id(tensor), len(tensors))
        return which, tensor.shape, tensor.dtype, tensor.requires_grad, getattr(tensor, "placements", None)

    def inner_key(tensor: torch.Tensor) -> Hashable:
        return id(tensor), tensor.shape

    key: list[Any] = [torch.get_default_dtype(), *torch_internals.global_module_hooks()]
    for module in modules:
        state = vars(module)
        key += module, type(module), *state["_modules"].items()
        for name in itertools.filterfalse(_BOOKKEEPING.__contains__, state):
            value = state[name]
            if type(value) in _OWN_KEYS:
                key += name, type(value), value
            elif id(value) in seen:  # before isinstance, which such a configuration makes slow
                key += name, seen[id(value)][0]
            elif isinstance(value, torch.Tensor):
                key += name, tensor_key(value)
            elif not (module is model and name == "forward"):
                key += name, trees.describe(value, inner_key, seen)
        if state["_parameters"] or state["_buffers"]:
            key += map(tensor_key, [*state["_parameters"].values(), *state["_buffers"].values()])
        for hooks in filter(None, _hooks_of(state)):
            key += [trees.describe(hook, inner_key, seen) for hook in hooks.values()]
    kinds = dict.fromkeys(map(type, modules))
    for cls in dict.fromkeys(cls for kind in kinds for cls in kind.__mro__[:-2]):
        key += [value for value in vars(cls).values() if isinstance(value, _CLASS_ATTRIBUTES)]
    return tuple(key)


def _modules_in(model: nn.Module) -> list[nn.Module]:
    """Each one once, without the dotted names that `modules()` spends its time on."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def _attributes(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in _BOOKKEEPING:
                yield f"{path}.{name}" if path else name, module, name, value


def _note(found: list[torch.Tensor], name: str, tensor: torch.Tensor) -> torch.Tensor:
    found.append(tensor)
    return tensor


class SideEffects:
    """Made before forward runs under capture, and asked afterwards."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.numbers = {
            name: value
            for name, _, attribute, value in _attributes(model)
            if type(value) in (int, float) or (type(value) in (bool, str) and not attribute.startswith("_"))
        }
        self.buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}

    def report(self, carried: set[int]) -> None:
        """`carried` holds the ids of the tensors that the program does read or write in every step."""
        for name, _ in self.model.named_buffers(remove_duplicate=False):
            if name not in self.buffers:
                raise CaptureError(
                    f'Forward creates the buffer "{name}". Give it a tensor of its shape before planning.'
                )
        lost = []
        held: dict[int, list[torch.Tensor]] = {}
        for name, module, attribute, value in _attributes(self.model):
            if id(value) not in held:
                held[id(value)] = []
                trees.map_leaves(value, partial(_note, held[id(value)]))
            # The older weight and spectral norms keep the weight that they compute, and compute it again.
            is_weight = {f"{attribute}_orig", f"{attribute}_v"} & module._parameters.keys()
            stored = (one for one in held[id(value)] if not is_constant(one))
            before = self.numbers.get(name, value)
            is_counted = before is not value and (type(value) is not type(before) or before != value)
            if is_counted or (not is_weight and any(id(one) not in carried for one in stored)):
                lost.append(name)
        if lost:
            more = f" and {len(lost) - 3} more" if len(lost) > 3 else ""
            warnings.warn(
                f"Forward sets {', '.join(lost[:3])}{more}, but a parallel model runs its Python only at capture, so "
                "that is not done in each step and passes on no gradient. Return what is needed outside (such as an "
                "auxiliary loss), and keep state between steps in a buffer.",
                stacklevel=2,
            )
