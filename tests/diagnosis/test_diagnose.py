import json

import pytest

from autosolve.cli import main
from tests.rules.checker import only_when_thorough

SMALL = "gpt2 --set layers=2 --set hidden=2048 --set heads=16 --set vocab=512"


@pytest.fixture
def diagnose(capsys):
    def printed(line):
        assert main(["diagnose", *line.split()]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in line else text

    return printed


def files(folder, **devices):
    node = 'count = 2\ndevices = 1\ndevice = "A100-PCIe-40GB"\nhost_memory = "60GB"\ndisk_bandwidth = "2GB/s"'
    (folder / "two.toml").write_text(f"[[nodes]]\n{node}\n")
    zero = {"stage": 3} | {f"offload_{name}": {"device": own, "nvme_path": "/nvme"} for name, own in devices.items()}
    content = {"train_micro_batch_size_per_gpu": 8, "fp16": {"enabled": True}, "zero_optimization": zero}
    (folder / "ds.json").write_text(json.dumps(content))
    return f"--cluster {folder / 'two.toml'} --deepspeed {folder / 'ds.json'}"


def test_a_10b_model_on_a_consumer_disk(diagnose, tmp_path):
    model, given = (
        "gpt2 --set layers=12 --set hidden=8192 --set heads=32",
        files(tmp_path, optimizer="nvme", param="nvme"),
    )
    found = diagnose(f"{model} {given} --recompute full --measured 1.5TFLOP/s --json")
    assert (found["bottleneck"], found["verdict"], found["batch"]) == ("disk", "slower", 16)
    assert [change["kind"] for change in found["changes"]] == ["batch", "parameters", "recompute"]
    assert found["changes"][0]["gain"] > 0.9 and found["changes"][1]["gain"] > 0.1 and found["changes"][2]["gain"] > 0

    parameters, tokens = 10.08e9, 16 * 1024
    assert found["flops"] + found["recomputed_flops"] == pytest.approx(8 * parameters * tokens, rel=0.03)
    assert found["measured"]["step_time"] == pytest.approx(8 * parameters * tokens / 2 / 1.5e12, rel=0.03)
    # Each machine has half: 16 bytes read and written, and a 16-bit copy that is written once and read twice.
    assert found["seconds"]["disk"] == pytest.approx(parameters / 2 * 38 / (0.7 * 2e9), rel=0.02)
    assert sum(found["seconds"].values()) == pytest.approx(found["step_time"])
    assert found["disk_space"] == pytest.approx(parameters / 2 * 14, rel=0.01)
    assert found["host_memory"] < 60e9 and found["peak_memory"] < 40 * 2**30


def test_parameters_in_host_memory_beside_an_optimizer_on_the_disk(diagnose, tmp_path):
    text = diagnose(f"{SMALL} {files(tmp_path, optimizer='nvme', param='cpu')} --batch 32 --measured 1s")
    assert "2 micro-batches of 16, parameters in host memory, optimizer on NVMe" in text
    assert all(f"\n{label} " in text for label in ("Expected", "Verdict", "Device", "Host", "Disk", "FLOPs"))
    assert "Limit     The disk" in text and "--offload none" in text


@pytest.mark.parametrize(
    ("flags", "bottleneck", "change"),
    [
        ("--cluster 1xA100 --batch 16", "compute", "precision"),
        ("--cluster 1xA100 --set hidden=4096 --batch 1 --seq 16 --precision bf16", "memory", "batch"),
        ("--cluster 2xRTX-4090 --set hidden=1024 --tp 2 --batch 16 --precision bf16", "link", "tp"),
        ("--cluster 1xT4+1xT4 --zero 3 --batch 2 --seq 16 --precision fp16", "network", "zero"),
        ("--cluster 1xA100 --offload optimizer --precision bf16", "host", "offload"),
        ("--cluster 1xA100 --set hidden=64 --batch 1 --seq 16 --precision bf16", "launches", "batch"),
        ("--cluster 2xA100 --pp 2 --batch 8 --precision bf16", "pipeline", "micro_batch"),
    ],
)
def test_the_resource_that_limits_and_a_change_that_helps(diagnose, flags, bottleneck, change):
    found = diagnose(f"{SMALL} {flags} --json")
    assert (found["bottleneck"], found["verdict"]) == (bottleneck, None)
    assert change in [own["kind"] for own in found["changes"]]


def test_the_expected_figures_and_the_gains_are_those_of_plans(diagnose, capsys):
    def step_time(batch):
        main(f"plan {flags} --batch {batch} --json".split())
        return json.loads(capsys.readouterr().out)["step_time"]

    flags = f"{SMALL} --cluster 1xA100 --precision bf16 --recompute none"
    seconds = step_time(2)
    found = diagnose(f"{flags} --batch 2 --measured {2048 / seconds / 1.1:.0f}tokens/s --json")
    assert (found["step_time"], found["verdict"]) == (seconds, "in line")
    assert found["changes"][0]["gain"] == pytest.approx(2 * seconds / step_time(4) - 1)
    assert all(own["step_time_range"][0] < own["step_time"] < own["step_time_range"][1] for own in found["changes"])
    text = diagnose(f"{flags} --batch 2 --measured {seconds / 2}s")
    assert "Faster than expected" in text and ["Run", "batch", "2:"] in (line.split()[:3] for line in text.splitlines())


def test_each_framework_is_priced_as_it_runs(diagnose):
    flags = f"{SMALL} --cluster 1xA100+1xA100 --batch 16 --precision bf16 --zero 2 --recompute none --json"
    own, fsdp, deepspeed = (diagnose(f"{flags} --framework {name}") for name in ("autosolve", "fsdp", "deepspeed"))
    assert (own["framework"], fsdp["framework"]) == ("autosolve", "fsdp")
    # DeepSpeed all-reduces whole gradients, and overlaps nothing.
    assert deepspeed["seconds"]["network"] > 1.5 * fsdp["seconds"]["network"]
    assert all(found["step_time_range"][0] < found["step_time"] < found["step_time_range"][1] for found in (own, fsdp))


@only_when_thorough
def test_a_stage_that_the_file_leaves_open_is_priced_as_one_that_is_named(diagnose, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": "auto"}}')
    flags = f"{SMALL} --cluster 4xA100 --seq 16 --memory 500MiB --recompute none --deepspeed {tmp_path}/ds.json --json"
    left_open, named = diagnose(flags), diagnose(f"{flags} --zero 3")
    assert (left_open["recipe"]["zero"], left_open["step_time"]) == (3, named["step_time"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--framework fsdp --mesh 2", "--dp"),
        ("--framework fsdp --offload all-nvme", "only DeepSpeed"),
        ("--framework megatron {files}", "Drop one"),
    ],
)
def test_flags_that_contradict_the_framework_are_refused(capsys, tmp_path, flags, message):
    assert main(["diagnose", *f"{SMALL} --cluster 2xA100 {flags.format(files=files(tmp_path))}".split()]) == 2
    assert message in capsys.readouterr().err
