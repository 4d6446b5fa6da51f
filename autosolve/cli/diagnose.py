"""Say whether a throughput is reasonable, what limits it, and what would be faster. Needs no GPU."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from autosolve.cli.flags import add_model_flags, add_option_flags, devices_of, options_of
from autosolve.space.frameworks import FRAMEWORKS


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_option_flags(parser)
    parser.add_argument(
        "--framework", type=str.lower, choices=FRAMEWORKS, help="whose run is judged; default: autosolve's"
    )
    parser.add_argument("--deepspeed", metavar="FILE", type=Path, help="a DeepSpeed configuration; flags override it")
    parser.add_argument(
        "--measured",
        metavar="X",
        help="45s a step, 900tokens/s or 12samples/s in all, or 1.5TFLOP/s a device with recomputation counted",
    )


def run(flags: Namespace) -> int:
    from autosolve.diagnosis.deepspeed import read_deepspeed
    from autosolve.diagnosis.throughput import parse_measured

    measured = None if flags.measured is None else parse_measured(flags.measured)
    deepspeed = read_deepspeed(flags.deepspeed, flags.zero) if flags.deepspeed else None
    options = options_of(flags)

    from autosolve.cli.model_spec import ModelSpec
    from autosolve.diagnosis.findings import diagnose, setup_of
    from autosolve.diagnosis.runs import RunPlanner
    from autosolve.diagnosis.wording import as_json, as_text
    from autosolve.hardware.detection import running_cluster
    from autosolve.report.progress import Progress

    spec = ModelSpec.of(flags, devices_of(options) or running_cluster().size)
    setup = setup_of(options, flags.batch, spec.devices, deepspeed, flags.framework)
    with redirect_stdout(sys.stderr), Progress("Diagnosing") as progress:  # a model may print
        planner = RunPlanner(lambda batch: replace(spec, batch=batch).build("meta"), progress)
        diagnosis = diagnose(planner, setup, measured)
    print(json.dumps(as_json(diagnosis), indent=2) if flags.json else as_text(diagnosis))
    return 0
