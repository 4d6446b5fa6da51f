"""The benchmark of calibrated plans, without its timings. Scripts stand in for the programs that make two hosts."""

import csv
import os
import sys
from unittest import mock

import pytest
import torch.distributed as dist

import autosolve
from autosolve.errors import InputError
from benchmarks import calibrated
from benchmarks.two_hosts import run_on_two_hosts
from tests.rules.checker import only_when_thorough
from tests.stages import stack

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has network namespaces.")
SCRIPTS = {
    "ip": '[ "$1" = netns ] && echo "$@" >> "$0.log"; if [ "$2" = exec ]; then shift 3; exec "$@"; fi',
    "tc": "",
    "taskset": 'shift 2; exec "$@"',
}


@pytest.fixture
def run_ranks(tmp_path, monkeypatch):
    def run(code="", **scripts):
        for name, script in (SCRIPTS | scripts).items():
            if script is not None:
                (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
                (tmp_path / name).chmod(0o755)
        (tmp_path / "job.py").write_text(f"import os, sys, time\nrank = int(os.environ['RANK'])\n{code}")
        monkeypatch.chdir(tmp_path)
        with mock.patch.dict(os.environ, PATH=str(tmp_path)):
            run_on_two_hosts("job", [], 1e6)

    yield run
    log = tmp_path / "ip.log"
    lines = log.read_text().splitlines() if log.exists() else []
    added, deleted = ({line.split()[2] for line in lines if line.startswith(f"netns {at}")} for at in ("add", "delete"))
    assert added == deleted


@on_linux
def test_each_host_runs_a_rank(run_ranks, tmp_path):
    run_ranks("open(f'rank{rank}', 'w').close()")
    assert sorted(path.name for path in tmp_path.glob("rank*")) == ["rank0", "rank1"]


@on_linux
@pytest.mark.parametrize("failing", [0, 1])
def test_a_rank_that_dies_ends_the_other(run_ranks, tmp_path, failing):
    with pytest.raises(ChildProcessError, match=f"Rank {failing} of job ended with status 3"):
        run_ranks(f"sys.exit(3) if rank == {failing} else time.sleep(30)\nopen('waited', 'w').close()")
    assert not (tmp_path / "waited").exists()


@on_linux
def test_a_terminated_benchmark_deletes_its_namespaces(run_ranks):
    with pytest.raises(SystemExit, match="143"):
        run_ranks("rank and os.kill(os.getppid(), 15)\ntime.sleep(30)")


@on_linux
@pytest.mark.parametrize(
    "scripts, message",
    [({name: None}, f"lacks {name}") for name in SCRIPTS] + [({"tc": "echo No tbf >&2; exit 2"}, "failed: No tbf")],
)
def test_a_missing_or_failing_program_is_named(run_ranks, scripts, message):
    with pytest.raises(InputError, match=f"{message}.*leave out --links"):
        run_ranks(**scripts)


def test_a_slowed_link_is_refused_under_torchrun(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(SystemExit, match="2"):
        calibrated.main(["--links", "1Gbit/s"])
    assert "without torchrun" in capsys.readouterr().err


def plan_that_depends_on_the_rank():
    recipe = autosolve.Recipe(zero=3 * dist.get_rank())
    plan = calibrated.first_ranks_plan(lambda: autosolve.plan(*stack(2, 8, 8), cluster="2xH100", recipe=recipe))
    return plan.recipe.zero


def test_all_ranks_train_under_the_first_ones_plan(ranks):
    assert ranks(2).run(plan_that_depends_on_the_rank) == [0, 0]


def rows_of_a_tiny_model(folder):
    sizes = {"layers": 2, "vocab": 32, "heads": 2, "hidden": 16, "ffn": 32}
    with mock.patch.dict(calibrated.MODELS, {"tiny": ("tiny-llama", sizes, 4, 8)}, clear=True):
        calibrated.on_rank(folder, "tiny", 1)


@only_when_thorough
def test_the_benchmark_writes_a_row_for_each_way_to_train(ranks, tmp_path):
    ranks(2).run(rows_of_a_tiny_model, tmp_path)
    labels = [row["plan"] for row in csv.DictReader((tmp_path / "tiny.csv").read_text().splitlines())]
    assert labels == [*calibrated.recipes(2, 8), calibrated.SOLVED, *calibrated.PEERS]
    assert autosolve.Cluster.load(tmp_path / "tiny.toml").size == 2
