"""The public errors."""

from costmodels.errors import AutosolveError, InputError

__all__ = ["AutosolveError", "CaptureError", "InfeasibleError", "InputError"]


class CaptureError(AutosolveError):
    """The model cannot be turned into one static graph."""


class InfeasibleError(AutosolveError):
    """No plan fits the memory limit and the pins."""
