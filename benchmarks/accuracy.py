"""Predicts every row of a table of measurements, and reports the errors where times were measured."""

import argparse
import contextlib
import io
import statistics
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from autosolve.space.frameworks import FRAMEWORKS
from benchmarks.measurements import Measurement, parse_rows, predict, read_cells, read_row
from costmodels import catalogue
from costmodels.errors import InputError
from costmodels.files import write_atomically, write_csv
from costmodels.hardware import parse_count

if TYPE_CHECKING:
    from benchmarks.step_rows import Step

KINDS = ("dense", "experts")  # of models, whose errors are reported apart
Point = tuple[str, float, float]  # source, measured, predicted


class Predictions(NamedTuple):
    columns: dict[str, list[str]]
    report: str
    panels: dict[str, list[Point]]


def _error_table(groups: Mapping[str, list[float]], counted: str = "rows") -> str:
    lines = [f"{'':32}{counted:>6}{'median':>9}{'mean':>9}{'worst':>9}"]
    for name, group in groups.items():
        lines.append(
            f"{name:32}{len(group):6}{statistics.median(group):9.1%}{statistics.mean(group):9.1%}{max(group):9.1%}"
        )
    return "\n".join(lines)


def _by_source(errors: Iterable[tuple[str, float]]) -> dict[str, list[float]]:
    groups, all_errors = defaultdict(list), []
    for source, error in errors:
        groups[f"source {source}"].append(error)
        all_errors.append(error)
    return {**groups, "all": all_errors} if all_errors else {}


def error_report(rows: list[Measurement], predicted: list[float]) -> str:
    """Returns a table of relative errors by source, by operator and over all measured rows."""
    errors = [(row, abs(seconds / row.measured - 1)) for row, seconds in zip(rows, predicted) if row.measured]
    groups = defaultdict(list)
    for label in (lambda row: f"source {row.source}", lambda row: f"op {row.op}", lambda row: "all"):
        for row, error in errors:
            groups[label(row)].append(error)
    return _error_table(groups)


def regrets(predictions: Iterable[tuple["Step", float]]) -> list[tuple[str, float]]:
    """Returns, for each group of measured layouts, how much slower the one ranked first was than the best.

    Of layouts that tie for first, the slowest counts.
    """
    groups = defaultdict(list)
    for step, predicted in predictions:
        if step.group and step.measured:
            groups[step.publisher, step.group].append((-predicted, step.measured))
    return [
        (source, max(layouts)[1] / min(measured for _, measured in layouts) - 1)
        for (source, _), layouts in groups.items()
        if len(layouts) > 1
    ]


def step_report(steps: Sequence["Step"], seconds: Sequence[float], peaks: Sequence[float] = ()) -> str:
    parts = []
    for kind in KINDS:
        rows = [(step, time) for step, time in zip(steps, seconds) if step.kind == kind]
        times = [(step.publisher, abs(time / step.measured - 1)) for step, time in rows if step.measured]
        ranking = f"The layout ranked first, against the measured best of its group: {kind}"
        parts += [(f"Step time: {kind}", times, "rows"), (ranking, regrets(rows), "groups")]
    memory = [(step.publisher, abs(peak / step.peak - 1)) for step, peak in zip(steps, peaks) if step.peak]
    parts.append(("Peak memory", memory, "rows"))
    return "\n\n".join(f"{title}\n{_error_table(_by_source(rows), counted)}" for title, rows, counted in parts if rows)


def _write_predictions(path: Path, rows: list[dict[str, str]], predicted: Mapping[str, list[str]]) -> None:
    kept = [column for column in rows[0] if column not in predicted]
    lines = ([*map(cells.get, kept), *predictions] for cells, *predictions in zip(rows, *predicted.values()))
    write_csv(path, [*kept, *predicted], lines)


def plot_predictions(panels: Mapping[str, list[Point]], path: Path) -> str:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "No plot: install the bench extra, which brings matplotlib."
    figure = Figure(figsize=(5 * len(panels), 5), layout="constrained")
    colours: dict[str, str] = {}
    for axes, (quantity, points) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items()):
        for source in dict.fromkeys(source for source, _, _ in points):
            pairs = [point[1:] for point in points if point[0] == source]
            colour = colours.setdefault(source, f"C{len(colours)}")
            axes.loglog(*zip(*pairs), ".", markersize=4, color=colour, label=source.replace("$", r"\$") or "measured")
        least = min(measured for _, measured, _ in points)
        axes.axline((least, least), (1.01 * least, 1.01 * least), color="black", linewidth=0.5)
        axes.set(xlabel=f"measured {quantity}", ylabel=f"predicted {quantity}")
        axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    write_atomically(path, image.getvalue())
    return f"Plot: {path}"


def _predict_timings(lines: dict[str, dict[str, str]]) -> Predictions:
    rows = parse_rows(lines, read_row)
    predicted = predict(rows, catalogue.fitted())
    points = [(row.source, row.measured * 1e6, time * 1e6) for row, time in zip(rows, predicted) if row.measured]
    columns = {"predicted_time_us": [f"{time * 1e6:.3f}" for time in predicted]}
    return Predictions(columns, error_report(rows, predicted), {"time (us)": points})


def _predict_steps(lines: dict[str, dict[str, str]], framework: str, processes: int | None) -> Predictions:
    from benchmarks.step_rows import read_step  # these import torch
    from benchmarks.steps import Prediction, simulate

    steps = parse_rows(lines, lambda cells: read_step(cells, FRAMEWORKS[framework]))
    if unlisted := {step.source for step in steps if not step.is_listed}:
        names = textwrap.shorten(", ".join(map(repr, sorted(unlisted))), 200)
        print(f"The sources {names} are not listed, so they are priced as --framework {framework}.", file=sys.stderr)
    seconds, peaks = zip(*simulate([step.run for step in steps], Prediction.of, processes))
    columns = {
        "predicted_step_time_s": [f"{time:.6g}" for time in seconds],
        "predicted_peak_allocated_gib": [f"{peak / 2**30:.6g}" for peak in peaks],
    }
    times = [(step.publisher, step.measured, time) for step, time in zip(steps, seconds) if step.measured]
    memory = [(step.publisher, step.peak / 2**30, peak / 2**30) for step, peak in zip(steps, peaks) if step.peak]
    return Predictions(
        columns, step_report(steps, seconds, peaks), {"step time (s)": times, "peak memory (GiB)": memory}
    )


@contextlib.contextmanager
def exit_on_bad_input(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Turns an `InputError` into one message and exit status 2, without a traceback."""
    try:
        yield
    except InputError as error:
        parser.exit(2, f"{error}\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("table", type=Path, help="a CSV file of steps, of collectives or of kernels")
    parser.add_argument(
        "--out", type=Path, required=True, help="the same rows with predictions; the plot goes beside it"
    )
    parser.add_argument("--processes", type=parse_count, help="that predict steps; default: one for each core, up to 8")
    parser.add_argument(
        "--framework", choices=FRAMEWORKS, default="megatron", help="of steps that name none and have no listed source"
    )
    arguments = parser.parse_args(argv)
    with exit_on_bad_input(parser):
        lines, out = read_cells(arguments.table), arguments.out
        if out.is_dir() or not out.parent.is_dir():  # found now, and not after minutes of work
            raise InputError(f"Cannot write {out}. Give --out a file in a folder that exists.")
        rows = list(lines.values())
        predictions = (
            _predict_steps(lines, arguments.framework, arguments.processes)
            if "global_batch" in rows[0]
            else _predict_timings(lines)
        )
        _write_predictions(out, rows, predictions.columns)
        if panels := {quantity: points for quantity, points in predictions.panels.items() if points}:
            print(predictions.report)
            print(plot_predictions(panels, out.with_name(out.name.removesuffix(".csv") + ".png")))


if __name__ == "__main__":
    main()
