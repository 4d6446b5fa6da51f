"""Predicts every row of a table of measurements, and reports the errors where times were measured."""

import argparse
import contextlib
import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.measurements import Row, predict, read_table
from costmodels import catalogue
from costmodels.errors import InputError
from costmodels.files import write_atomically


def error_report(rows: list[Row], predicted: list[float]) -> str:
    """Relative errors per source, per operator and over all measured rows."""
    errors = [(row, abs(seconds / row.measured - 1)) for row, seconds in zip(rows, predicted) if row.measured]
    groups = defaultdict(list)
    for label in (lambda row: f"source {row.source}", lambda row: f"op {row.op}", lambda row: "all"):
        for row, error in errors:
            groups[label(row)].append(error)
    lines = [f"{'':26}{'rows':>6}{'median':>9}{'mean':>9}{'worst':>9}"]
    for name, group in groups.items():
        lines.append(
            f"{name:26}{len(group):6}{statistics.median(group):9.1%}{statistics.mean(group):9.1%}{max(group):9.1%}"
        )
    return "\n".join(lines)


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _table(rows: list[Row], predicted: list[float]) -> str:
    output = io.StringIO()
    columns = [column for column in rows[0].cells if column != "predicted_time_us"]
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow([*map(_as_text, columns), "predicted_time_us"])
    for row, seconds in zip(rows, predicted):
        writer.writerow([*(_as_text(row.cells[column]) for column in columns), f"{seconds * 1e6:.3f}"])
    return output.getvalue()


def _plot(rows: list[Row], predicted: list[float], path: Path) -> str:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "No plot: install the bench extra, which brings matplotlib."
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.subplots()
    points = defaultdict(list)
    for row, seconds in zip(rows, predicted):
        if row.measured:
            points[row.source].append((row.measured * 1e6, seconds * 1e6))
    for source, pairs in points.items():
        axes.loglog(*zip(*pairs), ".", markersize=3, label=source.replace("$", r"\$") or "measured")
    axes.axline((1, 1), (10, 10), color="black", linewidth=0.5)
    axes.set(xlabel="measured (us)", ylabel="predicted (us)")
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=150)
    write_atomically(path, image.getvalue())
    return f"Plot: {path}"


@contextlib.contextmanager
def exit_on_bad_input(parser: argparse.ArgumentParser) -> Iterator[None]:
    """One message and status 2, without a traceback."""
    try:
        yield
    except InputError as error:
        parser.exit(2, f"{error}\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file of collectives or of kernels")
    parser.add_argument(
        "--out", type=Path, required=True, help="the same rows with predictions; the plot goes beside it"
    )
    arguments = parser.parse_args(argv)
    with exit_on_bad_input(parser):
        rows = read_table(arguments.table)
        predicted = predict(rows, catalogue.fitted())
        write_atomically(arguments.out, _table(rows, predicted))
        if any(row.measured for row in rows):
            print(error_report(rows, predicted))
            print(_plot(rows, predicted, arguments.out.with_name(arguments.out.name.removesuffix(".csv") + ".png")))


if __name__ == "__main__":
    main()
