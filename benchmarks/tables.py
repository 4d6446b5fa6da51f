"""Prints a benchmark's rows as they come, and keeps them in a CSV file."""

import csv
import io
from pathlib import Path
from typing import Any

from costmodels.files import write_atomically


class Table:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.rows: list[dict[str, Any]] = []

    def add(self, **row: Any) -> None:
        self.rows.append(row)
        print(
            ", ".join(
                f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in row.items()
            ),
            flush=True,
        )
        text = io.StringIO()
        writer = csv.DictWriter(
            text, list(dict.fromkeys(name for one in self.rows for name in one)), lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(self.rows)
        write_atomically(self.path, text.getvalue())
