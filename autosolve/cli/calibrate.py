"""Measure this hardware (and a model's operators), or fit nccl-tests logs, into a cluster file."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from autosolve.cli.flags import add_model_flags, add_option_flags, devices_of, options_of
from autosolve.errors import InputError

if TYPE_CHECKING:
    from autosolve.calibration.target import Target


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("logs", metavar="LOG", type=Path, nargs="*", help="output of nccl-tests, to fit in place of measuring")
    add(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        required=True,
        help="the cluster file; if it exists, only what is measured changes in it",
    )
    add("--disk", metavar="FOLDER", type=Path, help="a folder on the disk to measure (default: FILE's)")
    add("--remeasure", action="store_true", help="with --model: measure again what FILE already has")
    add_model_flags(parser, "--model")
    add_option_flags(parser)


def run(flags: Namespace) -> int:
    _check(flags)
    from autosolve.calibration.logs import fit_logs
    from autosolve.calibration.target import Target

    def open_target() -> Target:
        target = Target(flags.output, flags.cluster)
        if flags.logs:
            fit_logs(target, flags.logs)
        return target

    if flags.logs and not flags.model:
        if os.environ.get("RANK", "0") == "0":
            _finish(open_target(), {}, flags.json)
        return 0

    from autosolve.calibration.job import Job
    from autosolve.cli.subjects import Subject

    options = options_of(Namespace(**vars(flags) | {"cluster": None}))
    job = Job()
    cluster = job.open(open_target)
    counts = {}
    with redirect_stdout(sys.stderr):  # a model may print
        if flags.model:
            subject = Subject.of(flags, devices_of(options) or cluster.size)
            example = job.build(lambda: subject.build("meta"), cluster, options)
        if not flags.logs and (not flags.model or flags.remeasure or not job.is_measured()):
            job.measure_hardware(flags.disk or flags.output.parent)
        if flags.model:
            counts = job.measure_operators(example, options, flags.remeasure)._asdict()
    job.on_first_rank("writing the cluster file", lambda: _finish(job.target, counts, flags.json))
    return 0


def _check(flags: Namespace) -> None:
    """Refuses flags that would silently do nothing."""
    planning = ArgumentParser()
    add_model_flags(planning, "--model")
    add_option_flags(planning)
    for name, default in vars(planning.parse_args([])).items():
        if not flags.model and name not in ("cluster", "json") and getattr(flags, name) != default:
            raise InputError(f"--{name.replace('_', '-')} describes the plan whose operators are timed. Add --model.")
    if flags.disk and flags.logs:
        raise InputError("--disk is for measuring, and with logs nothing is measured. Run the two one after the other.")
    if flags.disk and not flags.disk.is_dir():
        raise InputError(f"--disk {flags.disk} is no folder. Give one on the disk that offload will use.")


def _finish(target: "Target | None", operators: dict[str, int], as_json: bool) -> None:
    assert target, "only rank 0 has the file"
    cluster = target.save()
    if as_json:
        result = {"file": str(target.path), "cluster": cluster.to_dict(), "changed": list(target.changed)}
        fits = [check._asdict() for check in target.checks]
        print(json.dumps(result | {"fits": fits, "operators": operators, "notes": target.notes}, indent=2))
        return
    print(f"Wrote {target.path}: {cluster.describe()}")
    if target.checks:
        print(f"\n{'Median error':<14}{'timings':>8}{'before':>9}{'fitted':>9}")
    for what, samples, before, after in target.checks:
        print(f"{what:<14}{samples:>8}{before:>9.1%}{after:>9.1%}")
    if operators:
        print(f"\nOperators: {operators['timed']} timed, {operators['cached']} of the plan's taken from the file.")
    if target.notes:
        print("", *target.notes, sep="\n")
