"""Shows on standard error how a long solve is going."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console

from costmodels.units import format_seconds

QUIET_SECONDS = 3.0
SECONDS_BETWEEN_LINES = 2.0


@contextlib.contextmanager
def solver_progress() -> Iterator[Callable[[float, float], None]]:
    """A callback for the cost and bound. A terminal gets one line that changes; a log gets a line now and then."""
    console = Console(file=sys.stderr)
    status = console.status("")
    start = time.monotonic()
    due = start + QUIET_SECONDS

    def show(cost: float, bound: float) -> None:
        nonlocal due
        if (now := time.monotonic()) < due:
            return
        found = (
            f"cost {format_seconds(cost)}, gap {1 - min(bound, cost) / cost:.2%}"
            if 0 < cost < math.inf
            else "no plan yet"
        )
        line = f"Solving for {now - start:.0f} s: {found}, bound {format_seconds(min(max(bound, 0), 1e9))}"
        if console.is_terminal:
            status.update(line)
            status.start()
        else:
            console.print(line, highlight=False)
            due = now + SECONDS_BETWEEN_LINES

    try:
        yield show
    finally:
        status.stop()
