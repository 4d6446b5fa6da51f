"""One case of `autosolve bench`: builds its model, plans it, and with --run trains it on local ranks."""

import re
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import autosolve
from autosolve.cli.local_ranks import LocalRanks
from autosolve.cli.subjects import Example, Subject
from autosolve.errors import AutosolveError
from autosolve.planner.plans import Plan
from autosolve.suites.cases import Case
from autosolve.suites.measuring import check_room, measure
from autosolve.suites.outcomes import failed, plan_options, succeeded
from autosolve.suites.results import Outcome
from autosolve.suites.testbed import Testbed

DEFAULT_STEPS = 5


def outcome_of(case: Case, testbed: Testbed, flags: Namespace) -> Outcome:
    try:
        options = plan_options(case, testbed) | ({"time_limit": flags.time_limit} if flags.time_limit else {})
        subject = _subject(case, flags.file.parent)
        example = _build(subject, "meta")
        plan = autosolve.plan(*example, **options)
        if not flags.measure:
            return succeeded(case, example.model, plan, plan.step_time, plan.peak_memory)
        check_room(example.model, plan, case.gpus)
        return succeeded(case, example.model, plan, *_measured(subject, plan, flags.steps or DEFAULT_STEPS))
    except Exception as error:
        return failed(error)


def _subject(case: Case, folder: Path) -> Subject:
    """A path that is not found from the working folder is tried from the suite's."""
    subject = Subject(case.model, {}, case.batch, case.seq_len or None, case.gpus, case.dec_seq_len or None)
    path = Path(re.sub(r"(?<=\.py):\w*$", "", case.model))
    if not subject.is_built_in and not path.exists() and (folder / path).exists():
        return replace(subject, name=str(folder / case.model))
    return subject


def _build(subject: Subject, device: str) -> Example:
    example = subject.build(device)
    config = getattr(example.model, "config", None)
    if config is not None and not subject.is_function and getattr(config, "use_cache", False):
        config.use_cache = False  # training has no use for generation's cache, which would count in the peak
    return example


def _measured(subject: Subject, plan: Plan, steps: int) -> tuple[float, int]:
    """New ranks for each case, so that none inherits another's memory."""
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    with tempfile.TemporaryDirectory(prefix="autosolve-bench-") as folder:
        plan.save(file := Path(folder, "plan.json"))
        try:
            with LocalRanks(subject.devices, preload=[__name__], backend=backend) as ranks:
                return ranks.run(_on_rank, subject, file, steps)[0]
        except ChildProcessError as error:
            raise AutosolveError(f"{error} The system ends a process with status -9 when memory runs out.") from error


def _on_rank(subject: Subject, plan_file: Path, steps: int) -> tuple[float, int]:
    with redirect_stdout(sys.stderr):
        return measure(partial(_build, subject), plan_file, steps)
