import json
import subprocess
import sys

import pytest

import autosolve
from autosolve.cli import main

TINY = ["tiny-llama", "--seq", "8", "--set", "layers=1"]
MODELS = """
import torch
from torch import nn

def build(batch=3, width=4):
    print("building")
    return nn.Sequential(nn.Linear(width, 6), nn.Dropout(0.5), nn.Tanh(), nn.Linear(6, 2)), (torch.randn(batch, width),)

class Drifts(nn.Linear):
    calls = []  # a program keeps the length that it was captured with

    def forward(self, x):
        self.calls.append(None)
        return super().forward(x) * len(self.calls)

def drifts():
    return Drifts(4, 2), (torch.randn(3, 4),)

class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5)

def noisy():
    return Noisy(4, 20), (torch.randn(3, 4),)

def bare():
    return nn.Linear(4, 2), torch.randn(3, 4)

def broken():
    raise KeyError("no data")
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, ranks):
    ranks(1).run(int)  # a process has one fork server, and later tests want the one that has imported transformers
    (tmp_path / "models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(*arguments):
        status = main(arguments)
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize("arguments", [["--help"], ["verify", "--help"], ["plan", "gpt2", "--mseh", "2"]])
def test_help_and_slips_are_answered_without_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "autosolve", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == (0 if "--help" in arguments else 2)
    assert "argparse" in done.stderr and "torch" not in done.stderr


def test_plan_prints_saves_and_obeys_its_flags(cli):
    flags = [*TINY, "--cluster", "4xH100", "--mesh", "dp=2,tp=2", "--pin", "*.up.weight=r,s0", "--precision", "bf16"]
    status, out, _ = cli("plan", *flags, "-o", "plan.json", "--json")
    saved = autosolve.Plan.load("plan.json")
    assert status == 0 and saved.mesh == json.loads(out)["mesh"] == {"dp": 2, "tp": 2}
    assert json.loads(out)["step_time"] == saved.step_time
    assert [str(placement) for placement in saved.placements["layers.0.mlp.up.weight"]] == ["R", "S(0)"]
    status, out, _ = cli("plan", *flags)
    assert status == 0 and "H100" in out


def test_recipe_flags_bring_the_mesh_and_compare_lists_the_others(cli):
    flags = [*TINY, "--set", "layers=2", "--cluster", "2xH100", "--gap", "0.05"]
    recipe = ["--tp", "2", "--no-sequence-parallel", "--recompute", "0.5"]
    found = json.loads(cli("plan", *flags, *recipe, "--compare", "--json")[1])
    assert found["mesh"] == {"tp": 2} and (found["recipe"]["sequence_parallel"], found["recipe"]["recompute"]) == (
        False,
        0.5,
    )
    assert sorted(other["recipe"]["zero"] for other in found["compare"]) == [0, 0, 2, 3]
    assert all(
        low < other["step_time"] < high for other in found["compare"] for low, high in [other["step_time_range"]]
    )
    assert "--dp 2 --zero 3" in cli("plan", *flags, "--compare")[1]


def test_the_wide_resnet_is_built_in(cli):
    status, out, _ = cli("plan", "wideresnet-250M", "--cluster", "2xH100", "--set", "depths=[1,2]", "--set", "image=32")
    assert status == 0 and "WideResNet" in out
    assert "has no field 'layers'" in cli("plan", "wideresnet-250M", "--set", "layers=2")[2]


def test_the_batch_is_one_sample_a_device_by_default(cli):
    flops = [
        json.loads(cli("plan", *TINY, "--cluster", "2xH100", "--json", *more)[1])["flops"]
        for more in ([], ["--batch", "6"])
    ]
    assert flops[1] == pytest.approx(3 * flops[0], rel=0.01)


def test_a_function_gets_the_flags_and_its_prints_stay_out_of_the_json(cli):
    status, out, err = cli(
        "plan", "models.py:build", "--cluster", "2xcpu", "--batch", "5", "--set", "width=7", "--json"
    )
    assert status == 0 and "building" in err and "3.weight" in json.loads(out)["placements"]


def test_a_hugging_face_configuration_is_planned(cli, tmp_path):
    config = {"model_type": "gpt2", "n_layer": 12, "n_embd": 16, "n_head": 2, "n_positions": 8, "vocab_size": 33}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, out, _ = cli("plan", "config.json", "--cluster", "2xH100", "--set", "layers=1", "--json")
    names = json.loads(out)["placements"]
    assert status == 0 and "transformer.h.0.ln_1.weight" in names and "transformer.h.1.ln_1.weight" not in names
    assert "longer than the 8 positions" in cli("plan", ".", "--seq", "9")[2]
    assert "Try n_layer" in cli("plan", ".", "--set", "n_layers=1")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "COMMAND"),
        ("plan gpt2 --mesh 2y2", "as in 8x8"),
        ("plan gpt2 --mesh dp=2,dp=2", "distinct names"),
        ("plan gpt2 --batch 0", "whole number"),
        ("plan gpt2 --gap nan", "expected a number"),
        ("plan gpt2 --pin lm_head.weight=T0", "S<dimension>"),
        ("plan gpt2 --pin a=R --pin a=S0", "two different placements"),
        ("plan gpt2 --set layers", "FIELD=VALUE"),
        ("plan gpt2 --set layer=2", "Try layers"),
        ("plan gpt2 --set layers=100000", "limit of 4096"),
        ("plan gpt2 --cluster 8xH101", "H100"),
        ("plan gpt2 -o nowhere/plan.json", "folder that exists"),
        ("plan tiny-gpt --cluster 8xH100 --mesh 2x2", "8"),
        ("plan llama3-8", "Try llama3-8b"),
        ("plan missing/config.json", "does not exist"),
        ("plan missing.py:build", "does not exist"),
        ("plan models.py", "models.py:build"),
        ("plan models.py:biuld", "It defines: bare, broken, build"),
        ("plan models.py:build --seq 4", "keyword argument"),
        ("plan models.py:bare", "not (Linear, Tensor)"),
        ("plan models.py:broken", "line 30: KeyError"),
        ("verify gpt2 --mesh 16x16", "at most 64"),
        ("verify llama3-405b --mesh 1", "Shrink it"),
        ("verify models.py:noisy --mesh 1", "random even with"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(cli, arguments, message):
    status, out, err = cli(*arguments.split())
    assert (status, out) == (2, "") and err.startswith("autosolve: ") and message in err


def test_no_plan_fitting_is_status_1(cli):
    status, out, err = cli("plan", *TINY, "--cluster", "2xH100", "--memory", "1000")
    assert (status, out) == (1, "") and "No plan fits" in err


@pytest.mark.parametrize(("precision", "most"), [([], 1e-4), (["--precision", "bf16"], 1e-1)])
def test_verify_trains_a_split_model(cli, precision, most):
    status, out, _ = cli("verify", *TINY, "--mesh", "2x2", "--pin", "*.up.weight=S1,S0", "--json", *precision)
    result = json.loads(out)
    assert status == 0 and result["passed"] and result["split_parameters"] >= 1
    assert all(step["error"] < most for step in result["steps"])
    assert result["steps"][2]["loss"] < result["steps"][0]["loss"]


def test_verify_turns_dropout_off_and_needs_no_loss(cli):
    status, out, _ = cli("verify", "models.py:build", "--pin", "0.weight=S1", "--mesh", "2")
    assert status == 0 and "Passed" in out


def test_verify_fails_when_the_numbers_differ(cli):
    status, out, _ = cli("verify", "models.py:drifts", "--mesh", "1")
    assert status == 1 and "FAILED" in out
