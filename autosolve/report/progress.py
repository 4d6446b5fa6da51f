"""Shows on standard error how long work is going."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from rich.console import Console

from costmodels.units import format_seconds

QUIET_SECONDS = 3.0
SECONDS_BETWEEN_LINES = 2.0

_showing = ContextVar("showing", default=False)  # only the outermost work shows its progress


@contextlib.contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Shows nothing at first. Then a terminal gets one line that changes, and a log gets a line now and then."""
    console = Console(file=sys.stderr)
    status = console.status("")
    due, is_inner = time.monotonic() + QUIET_SECONDS, _showing.get()

    def show(line: str) -> None:
        nonlocal due
        if is_inner or (now := time.monotonic()) < due:
            return
        if console.is_terminal:
            status.update(line)
            status.start()
        else:
            console.print(line, highlight=False, soft_wrap=True)
            due = now + SECONDS_BETWEEN_LINES

    token = _showing.set(True)
    try:
        yield show
    finally:
        _showing.reset(token)
        status.stop()


@contextlib.contextmanager
def solver_progress() -> Iterator[Callable[[float, float], None]]:
    """A callback for the cost and bound."""
    start = time.monotonic()

    def report(cost: float, bound: float) -> None:
        has_plan = 0 < cost < math.inf
        found = f"cost {format_seconds(cost)}, gap {1 - min(bound, cost) / cost:.2%}" if has_plan else "no plan yet"
        seconds = time.monotonic() - start
        show(f"Solving for {seconds:.0f} s: {found}, bound {format_seconds(min(max(bound, 0), 1e9))}")

    with progress_line() as show:
        yield report
