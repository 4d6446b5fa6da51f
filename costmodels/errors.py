"""The errors that both packages raise; `autosolve` re-exports them."""


class AutosolveError(Exception):
    """Base of every error that autosolve raises on purpose."""


class InputError(AutosolveError, ValueError):
    """An argument or a file is wrong. The message gives the cause and the way out."""
