"""An ILP solver that hangs, dies or lies; the deadline; Ctrl-C."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pulp
import pytest

from autosolve.solver import NoSolution, api, solve
from autosolve.solver.clock import Clock, OutOfTime
from tests.solver.problems import knapsack, measure, optimum, random_problem

HANGS = 'sleep 600 & echo $$ $! > "$0.tmp"; mv "$0.tmp" "$0.pids"; wait'


def claims(*values, cost=0):
    lines = [f"Optimal - objective value {cost}", *(f"{at} C{at} {value} 0" for at, value in enumerate(values))]
    return "printf '%s\\n' " + " ".join(f"'{line}'" for line in lines) + " > answer.txt"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder for temporary files, which must be left empty."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.iterdir())


@pytest.fixture
def fake_cbc(tmp_path, monkeypatch, scratch):
    def install(script):
        path = tmp_path / "cbc"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setattr(pulp.PULP_CBC_CMD, "pulp_cbc_path", str(path))
        return path

    return install


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_gone(pid_file):
    def is_gone(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
        return state[:1] in ("", "Z")

    pids = pid_file.read_text().split()
    assert len(pids) == 2
    wait_until(lambda: all(map(is_gone, pids)))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("kill -9 $$", "exited with status -9"),
        ("exit 0", "no readable answer"),
        ("echo gibberish > answer.txt", "no readable answer"),
        (claims(*[0.5] * 20), "fractional"),
        (claims(*[1, 0] * 10), "does not cost what it says"),
        (claims(*[0, 1] * 10), "over the memory limit"),
    ],
)
def test_a_broken_solver_is_set_aside_and_branching_finishes(fake_cbc, script, cause):
    fake_cbc(script)
    problem = knapsack(10)
    with pytest.warns(UserWarning, match=cause):
        whole = solve(problem, gap=0, reduce=False)
    assert whole.bound <= optimum(problem) <= whole.cost
    assert whole.peak <= problem.limit
    with pytest.warns(UserWarning, match="not used further"):
        solution = solve(problem, gap=0)
    assert solution.bound == solution.cost == optimum(problem)


def test_a_hanging_solver_is_killed_with_its_children(fake_cbc):
    path, problem = fake_cbc(HANGS), knapsack(10)
    solution = solve(problem, gap=0, time_limit=1.5)
    assert solution.bound <= optimum(problem) <= solution.cost
    assert measure(problem, solution.choices)[1] <= problem.limit
    assert_gone(path.with_suffix(".pids"))


def test_ctrl_c_leaves_nothing_behind(fake_cbc, scratch):
    path = fake_cbc(HANGS)
    script = f"""
import signal, pulp
from autosolve.solver import solve
from tests.solver.problems import knapsack
signal.signal(signal.SIGINT, signal.default_int_handler)
pulp.PULP_CBC_CMD.pulp_cbc_path = {str(path)!r}
solve(knapsack(10), gap=0)
"""
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, "TMPDIR": str(scratch)}}
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, **options) as process:
        wait_until(path.with_suffix(".pids").exists)
        assert list(scratch.iterdir())
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert_gone(path.with_suffix(".pids"))


def test_wherever_time_runs_out_the_answer_fits_and_the_bound_is_true(monkeypatch, scratch):
    class CountingClock(Clock):
        """A limit below 1 runs out after one check for each microsecond."""

        def __init__(self, seconds):
            super().__init__()
            self._checks = seconds * 1e6 if seconds < 1 else float("inf")

        def check(self):
            self._checks -= 1
            if self._checks < 0:
                raise OutOfTime

    problem = random_problem(1, nodes=14, choices=6, density=2.5)
    best = solve(problem, gap=0, reduce=False).cost
    monkeypatch.setattr(api, "Clock", CountingClock)
    bounds = set()
    for checks in range(1, 4000, 130):
        solution = solve(problem, gap=0, time_limit=checks / 1e6)
        assert solution.bound <= best <= solution.cost
        assert measure(problem, solution.choices)[1] <= problem.limit
        bounds.add(solution.bound)
    assert len(bounds) > 3


def test_running_out_of_time_is_not_a_proof():
    # Each item goes to one of two rows, and they hold just under half of the total each.
    items = knapsack(30).loads
    sizes = [load.bytes * 2 for load in items]
    loads = [replace(load, bytes=size) for load, size in zip(items, sizes)]
    loads += [replace(load, bytes=size[::-1], spans=load.spans + 1) for load, size in zip(items, sizes)]
    problem = replace(knapsack(30), loads=loads, limit=sum(size[1] for size in sizes) / 2 - 1)
    with pytest.raises(NoSolution, match="Raise the time limit") as caught:
        solve(problem, time_limit=1e-6)
    assert not caught.value.proved
