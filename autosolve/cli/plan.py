"""Print the best plan for a model on a cluster. Needs no GPU."""

import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

import autosolve
from autosolve.cli.flags import add_model_flags, add_option_flags, devices_of, options_of
from autosolve.errors import InputError


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_option_flags(parser)
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="save the plan, for Plan.load")
    parser.add_argument("--compare", action="store_true", help="set the plan beside the hand recipes that fit")


def run(flags: Namespace) -> int:
    options = options_of(flags)
    if flags.output and (flags.output.is_dir() or not flags.output.parent.is_dir()):
        raise InputError(f"Cannot save the plan as {flags.output}. Give -o a file in a folder that exists.")

    from autosolve.cli.subjects import Subject
    from autosolve.planner.comparison import recipe_plans
    from autosolve.report.summary import as_json, comparison_json, comparison_text
    from autosolve.runtime.world import running_cluster

    with redirect_stdout(sys.stderr):  # a model may print
        example = Subject.of(flags, devices_of(options) or running_cluster().size).build("meta")
        plan = autosolve.plan(*example, **options)
    if flags.output:
        plan.save(flags.output)
    if not flags.json:
        print(plan, flush=True)
    with redirect_stdout(sys.stderr):
        others = recipe_plans(*example, **options) if flags.compare else None
    if flags.json:
        print(json.dumps(as_json(plan) | ({} if others is None else {"compare": comparison_json(others)}), indent=2))
    elif others is not None:
        print(f"\n{comparison_text(plan, others)}")
    return 0
