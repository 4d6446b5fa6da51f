"""Plans how to shard a PyTorch model over a cluster, and trains it with DTensor."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from autosolve.errors import AutosolveError, CaptureError, InfeasibleError, InputError

if TYPE_CHECKING:
    from costmodels import Cluster

# Loaded on first use, so that the solver and `--help` do not import torch.
_HOMES = {
    "Cluster": "costmodels",
}

__all__ = ["AutosolveError", "CaptureError", "Cluster", "InfeasibleError", "InputError"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autosolve' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
