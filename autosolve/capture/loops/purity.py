"""Lists the code written in C that is known to keep no state which a snapshot cannot see. All other such code may."""

import builtins
import contextvars
import re
import sys
import threading
import types
import weakref
from typing import Any

import torch

_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_PURE_PACKAGES = frozenset(
    [
        *("torch", "numpy", "math", "cmath", "operator", "itertools", "functools", "collections", "bisect", "heapq"),
        *("abc", "typing", "warnings", "weakref", "sre", "string", "struct"),
    ]
)
_PURE_FUNCTIONS = frozenset(
    [*(value for value in vars(builtins).values() if type(value) is types.BuiltinFunctionType), sys.exc_info]
) - {print, input, open, breakpoint}
# These are listed one by one, since a class of an extension may also give `builtins` as its module.
_PURE_CLASSES = frozenset(
    [
        *(value for value in (*vars(builtins).values(), *vars(types).values()) if isinstance(value, type)),
        *(type({}.keys()), type({}.items())),
        *(re.Pattern, re.Match, contextvars.ContextVar, threading.local, *weakref.ProxyTypes),
    ]
)


def is_pure_function(function: Any) -> bool:
    """Returns whether a built-in function or method depends on, and changes, nothing but its arguments."""
    owner = function.__self__
    # A class method is bound to the class. A stand-in refuses `isinstance`.
    classes = *(owner.__mro__ if issubclass(type(owner), type) else ()), *type(owner).__mro__
    if function.__module__ is None and (kind := next((k for k in classes if function.__name__ in vars(k)), None)):
        return _is_pure_itself(kind)
    return function in _PURE_FUNCTIONS or _is_pure_module(function.__module__)


def is_pure_class(kind: type) -> bool:
    """Returns whether all that a class inherits from code written in C is pure."""
    return all(map(_is_pure_itself, filter(_is_written_in_c, kind.__mro__)))


def _is_written_in_c(kind: type) -> bool:
    return any(type(value) in _METHODS and value.__objclass__ is kind for value in vars(kind).values())


def _is_pure_itself(kind: type) -> bool:
    return kind in _PURE_CLASSES or (_is_pure_module(kind.__module__) and kind is not torch.Generator)


def _is_pure_module(name: Any) -> bool:
    package, _, inner = str(name).partition(".")
    return package.lstrip("_") in _PURE_PACKAGES and not inner.startswith("random")
