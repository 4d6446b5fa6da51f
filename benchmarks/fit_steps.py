"""Fits the constants in costmodels/fitted.toml that only whole steps show, and checks them on rows left out."""

import argparse
import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from zlib import crc32

import numpy as np
from scipy import optimize

from benchmarks.accuracy import KINDS, Point, exit_on_bad_input, plot_predictions, step_report
from benchmarks.fit import FOLDS, STEP_CONSTANTS, write_constants
from benchmarks.measurements import parse_rows, read_cells
from benchmarks.step_rows import Step, read_step
from benchmarks.steps import simulate
from benchmarks.tallies import StepConstants, Tally
from costmodels import catalogue
from costmodels.errors import InputError
from costmodels.files import check_writable
from costmodels.fitting import Constants
from costmodels.hardware import parse_count

SOURCE_SCATTER = 0.1  # by about this much, one source's software differs from the next one's
# By what factor each constant may plausibly differ from where the fit starts. A device with one source stays near that.
PRIOR_FACTORS = {
    "sustained_efficiency": 1.2,
    "early_attention_efficiency": 1.5,
    "eager_network_efficiency": 2.0,
    "eager_latency": 3.0,
}
COVERED = 0.8  # of the steps, by a likely range
SHARED = ("eager_latency",)  # only the A100 has rows that the host limits, and later devices take it from there


def predict(steps: Sequence[Step], tallies: Sequence[Tally], fitted: catalogue.Tables) -> np.ndarray:
    """Returns each step's seconds under these constants. One that they lack is where a fit starts."""
    root = catalogue.names()[0]
    tables = {
        name: {key: value for key, value in table.items() if key not in STEP_CONSTANTS}
        | (STEP_CONSTANTS if name == root else {})
        | dict(fitted.get(name, {}))
        for name, table in catalogue.fitted().items()
    }

    @functools.cache
    def constants_of(device: str) -> StepConstants:
        machine = catalogue.machine_spec(device, 1, tables)
        return StepConstants(*(machine[name] for name in StepConstants._fields))

    return np.array([tally.seconds(constants_of(step.run.job.device)) for step, tally in zip(steps, tallies)])


def weights_of(steps: Sequence[Step]) -> np.ndarray:
    """Returns weights that add up to 1 for each publisher, since its rows all share the quirks of its software."""
    counts = Counter(step.publisher for step in steps)
    return np.array([1 / counts[step.publisher] for step in steps])


def fit(steps: Sequence[Step], tallies: Sequence[Tally]) -> dict[str, Constants]:
    """Returns the constants of the devices that have their own matmul constants, less those that no row depends on."""
    measured, root_weights = np.array([step.measured for step in steps]), np.sqrt(weights_of(steps))
    devices = [name for name, constants in catalogue.fitted().items() if "matmul_efficiency" in constants]
    keys = [(name, key) for name in devices for key in STEP_CONSTANTS if name == devices[0] or key not in SHARED]

    def tables(log_factors: np.ndarray) -> dict[str, Constants]:
        by_table: dict[str, Constants] = {}
        for (name, key), log_factor in zip(keys, log_factors):
            by_table.setdefault(name, {})[key] = STEP_CONSTANTS[key] * math.exp(log_factor)
        return by_table

    def errors(log_factors: np.ndarray) -> np.ndarray:
        return np.log(predict(steps, tallies, tables(log_factors)) / measured)

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        priors = log_factors / np.log([PRIOR_FACTORS[key] for _, key in keys])
        return np.concatenate([root_weights * errors(log_factors) / SOURCE_SCATTER, priors])

    at_start = errors(np.zeros(len(keys)))
    keys = [key for key, nudge in zip(keys, -np.eye(len(keys))) if (errors(nudge) != at_start).any()]
    most = [-math.log(STEP_CONSTANTS[key]) for _, key in keys]  # efficiencies stay at most 1
    found = tables(optimize.least_squares(residuals, np.zeros(len(keys)), bounds=(-np.inf, most)).x)
    return {name: {key: float(f"{value:.3g}") for key, value in table.items()} for name, table in found.items()}


def left_out(steps: Sequence[Step], tallies: Sequence[Tally], folds: Sequence[Hashable]) -> list[float]:
    """Returns each row's prediction by a fit that saw no row of its fold."""
    predicted = {}
    for fold in set(folds):
        kept = [(step, tally) for step, tally, own in zip(steps, tallies, folds) if own != fold]
        predicted[fold] = predict(steps, tallies, fit(*zip(*kept)) if kept else {})
    return [float(predicted[fold][index]) for index, fold in enumerate(folds)]


def folds_by_model(steps: Sequence[Step]) -> list[int]:
    sizes = ((step.run.job.model.layers, step.run.job.model.hidden, step.run.job.length) for step in steps)
    return [crc32(repr(size).encode()) % FOLDS for size in sizes]


def likely_ranges(steps: Sequence[Step], predicted: Sequence[float]) -> Constants:
    """Returns, for each kind of model, the factors between which most measured times lie from their predictions."""
    ranges = {}
    for kind in KINDS:
        if rows := [(step, seconds) for step, seconds in zip(steps, predicted) if step.kind == kind]:
            ratios = [(step.measured or 0.0) / seconds for step, seconds in rows]
            weights, tail = weights_of([step for step, _ in rows]), (1 - COVERED) / 2
            low, high = np.quantile(ratios, [tail, 1 - tail], weights=weights, method="inverted_cdf")
            ranges |= {f"{kind}_low": round(min(float(low), 1.0), 2), f"{kind}_high": round(max(float(high), 1.0), 2)}
    return ranges


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_steps", description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+", help="CSV files of steps")
    parser.add_argument("--out", type=Path, default=catalogue.FITTED_FILE, help="default: the package's fitted.toml")
    parser.add_argument("--plot", type=Path, help="a PNG file for the predictions with the source left out")
    parser.add_argument("--processes", type=parse_count, help="default: one for each core, up to 8")
    arguments = parser.parse_args(argv)
    with exit_on_bad_input(parser):
        steps = [step for path in arguments.tables for step in parse_rows(read_cells(path), read_step) if step.measured]
        if not steps:
            raise InputError("No row has a step_time_s, so there is nothing to fit.")
        for path in filter(None, (arguments.out, arguments.plot)):
            check_writable(path)
        tallies = simulate([step.run for step in steps], Tally.of, arguments.processes)
        report_and_write(steps, tallies, arguments.out, arguments.plot)


def report_and_write(steps: Sequence[Step], tallies: Sequence[Tally], out: Path, plot: Path | None = None) -> None:
    constants, by_publisher = fit(steps, tallies), left_out(steps, tallies, [step.publisher for step in steps])
    for title, predicted in (
        ("With the whole source left out", by_publisher),
        ("With the model left out", left_out(steps, tallies, folds_by_model(steps))),
        ("Fitted on all", predict(steps, tallies, constants).tolist()),
    ):
        print(f"== {title}", step_report(steps, predicted), "", sep="\n")
    write_constants(out, constants | {"ranges": likely_ranges(steps, by_publisher)}, of_steps=True)
    if plot:
        panels: dict[str, list[Point]] = {}
        for step, seconds in zip(steps, by_publisher):
            panels.setdefault(f"step time (s), {step.kind}", []).append((step.publisher, step.measured or 0.0, seconds))
        print(plot_predictions(panels, plot))


if __name__ == "__main__":
    main()
