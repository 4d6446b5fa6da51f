"""Finds ways in which an iteration could differ from the next although no variable shows it."""

import dis
import functools
import itertools
import logging
import pickle
import re
import types
from collections.abc import Hashable, Iterator
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autosolve.capture.autocast import autocast_state
from autosolve.capture.loops.purity import is_pure_class, is_pure_function
from autosolve.capture.state import Snapshot, Watcher
from autosolve.capture.state.keys import tensor_state
from autosolve.capture.state.read_set import CodeOrigin, mentions_of, origin_of_file, origin_of_module
from autosolve.capture.state.variables import variables_of

# A snapshot cannot look into these, but they hold nothing that an iteration could change and read again.
_STATELESS = (
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.EllipsisType, types.NotImplementedType, types.CodeType, types.GenericAlias, types.UnionType),
    *(logging.Logger, re.Pattern, np.dtype, np.ufunc, type),
)
_STATELESS_PACKAGES = ("torch", "autosolve", "functools")  # the last for the entries of an `lru_cache`
_IDENTIFYING_BUILTINS = frozenset(["type", "id", "callable"])
_HANDLER_STARTS = frozenset(["PUSH_EXC_INFO", "SETUP_FINALLY"])


def global_state() -> Hashable:
    """Returns torch's modes and seed, and NumPy's global generator, which no snapshot holds."""
    generator = pickle.dumps(np.random.get_state(legacy=False))
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast_state(), torch.initial_seed(), generator


def may_use_hidden_state(watcher: Watcher) -> bool:
    """Returns whether the iteration that `watcher` has seen could depend on more than the values of variables."""
    snapshot, codes = watcher.snapshot, watcher.read_set.codes
    return bool(
        watcher.io
        or snapshot.iterators
        or not all(map(_is_stateless, snapshot.opaque_types))
        or not all(map(_is_pure, _reachable_objects(watcher)))
        or _has_reordered_a_dict(snapshot)
        or _has_changed_attributes_of_tensors(snapshot)
        or id(Tensor.__hash__.__code__) in codes  # a tensor's hash is its identity
        or any(_tests_identity(code) or _catches_errors(code) for code in filter(_is_of_the_model, codes.values()))
    )


def may_identify_stand_ins(code: CodeType) -> bool:
    """Returns whether this is code of the model's that could tell a stand-in from its value by identity or type."""
    return _is_of_the_model(code) and _tests_identity(code)


def _is_of_the_model(code: CodeType) -> bool:
    is_generated = code.co_filename == "<string>" and code.co_name.startswith("__")  # as a dataclass's methods are
    return origin_of_file(code.co_filename).is_watched and not is_generated


def _is_stateless(kind: type) -> bool:
    return kind is object or issubclass(kind, _STATELESS) or kind.__module__.partition(".")[0] in _STATELESS_PACKAGES


def _reachable_objects(watcher: Watcher) -> Iterator[Any]:
    """Yields the objects that an iteration can get at, and what it names in the standard library's modules."""
    for value in watcher.snapshot.objects.values():
        yield value
        if type(value) is types.ModuleType and origin_of_module(value.__name__) is CodeOrigin.PYTHON:
            yield from map(vars(value).get, watcher.mentioned)


def _is_pure(value: Any) -> bool:
    """Returns whether an object runs no impure C. A profiler misses operators, and calls by `partial` or `map`."""
    if issubclass(type(value), types.BuiltinFunctionType):
        return is_pure_function(value)
    return not issubclass(type(value), type) or is_pure_class(value)


def _has_reordered_a_dict(snapshot: Snapshot) -> bool:
    records = (record for record in snapshot.records.values() if not record.is_namespace)
    return any(list(variables_of(record.owner)) != list(record.before) for record in records)


def _has_changed_attributes_of_tensors(snapshot: Snapshot) -> bool:
    return any(tensor_state(tensor) != state for tensor, state in snapshot.tensors.values())


def _is_harmless_constant(step: dis.Instruction) -> bool:
    """Returns whether an instruction loads a constant that no stand-in can stand for, as the index can for an `int`."""
    return step.opname == "LOAD_CONST" and type(step.argval) is not int


def _instruction_pairs(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    return itertools.pairwise(step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")


@functools.lru_cache(maxsize=4096)
def _tests_identity(code: CodeType) -> bool:
    """Returns whether code may test an object's identity or exact type, which does not ask the object."""
    return not mentions_of(code, True).globals.isdisjoint(_IDENTIFYING_BUILTINS) or any(
        (second.opname == "IS_OP" and not _is_harmless_constant(first))
        or first.opname in ("MATCH_SEQUENCE", "MATCH_MAPPING")
        for first, second in _instruction_pairs(code)
    )


@functools.lru_cache(maxsize=4096)
def _catches_errors(code: CodeType) -> bool:
    """Returns whether code could catch the error that a misused stand-in causes."""
    return "suppress" in mentions_of(code, True).names or any(
        first.opname in _HANDLER_STARTS and second.opname != "WITH_EXCEPT_START"
        for first, second in _instruction_pairs(code)
    )
