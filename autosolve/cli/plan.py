"""Print the best plan for a model on a cluster. Needs no GPU."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import autosolve
from autosolve.cli.flags import add_model_flags, add_option_flags, devices_of, options_of
from autosolve.errors import InputError
from costmodels.files import check_writable


def add_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add_option_flags(parser)
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="save the plan, for Plan.load")
    parser.add_argument("--compare", action="store_true", help="set the plan beside the hand recipes that fit")
    parser.add_argument(
        "--explain", metavar="NAME", help="say what else a parameter or module could cost; takes a glob"
    )
    parser.add_argument("--html", metavar="FILE", type=Path, help="write a report as one page")
    parser.add_argument("--trace", metavar="FILE", type=Path, help="write the simulated step as a trace for Perfetto")


def run(flags: Namespace) -> int:
    options = options_of(flags)
    paths = list(filter(None, (flags.output, flags.html, flags.trace)))
    for path in paths:
        check_writable(path)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InputError("-o, --html and --trace would overwrite each other. Give each a file of its own.")

    from autosolve.cli.model_spec import ModelSpec
    from autosolve.hardware.detection import running_cluster
    from autosolve.report.comparison import comparison_json, comparison_text
    from autosolve.report.explanation import subject_of
    from autosolve.report.summary import as_json

    with redirect_stdout(sys.stderr):  # a model may print
        example = ModelSpec.of(flags, devices_of(options) or running_cluster().size).build("meta")
        plan = autosolve.plan(*example, **options)
    if flags.output:
        plan.save(flags.output)
    if flags.explain is not None:
        subject_of(plan, plan._identity.classes, flags.explain)  # a wrong name is the only output
    result = as_json(plan)

    def show(text: str, keys: dict[str, Any]) -> None:
        result.update(keys)
        if not flags.json:
            print(text, flush=True)

    show(str(plan), {})
    if flags.trace:
        plan.to_trace(flags.trace)
    if flags.explain is not None:
        explanation = plan.explain(flags.explain)
        show(f"\n{explanation}", {"explain": explanation})
    if flags.compare and (comparison := plan._origin.comparison()):
        show(f"\n{comparison_text(plan, comparison)}", comparison_json(plan, comparison))
    if flags.html:
        plan.to_html(flags.html)
    if flags.json:
        print(json.dumps(result, indent=2))
    return 0
