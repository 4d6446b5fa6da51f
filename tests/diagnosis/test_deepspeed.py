import json

import pytest

from autosolve import Recipe
from autosolve.diagnosis.deepspeed import ACCUMULATION, BATCH, MICRO_BATCH, read_deepspeed
from autosolve.diagnosis.findings import setup_of
from autosolve.diagnosis.throughput import StepWork, parse_measured
from autosolve.errors import InputError


@pytest.fixture
def read(tmp_path):
    def written(content):
        path = tmp_path / "ds.json"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_deepspeed(path)

    return written


def zero(**keys):
    return {"zero_optimization": keys}


CPU, NVME = {"device": "cpu"}, {"device": "nvme", "nvme_path": "/nvme"}
PINNED = CPU | {"pin_memory": True}


def test_a_file_as_people_save_it_reads_as_a_clean_one(read):
    clean = read({BATCH: 32, "fp16": {"enabled": True}} | zero(stage=3, offload_optimizer=NVME, offload_param=NVME))
    assert (clean.batch, clean.precision, clean.zero, clean.offload) == (32, "fp16", 3, "all-nvme")
    text = """// two machines

    {\t"Train_Batch_Size": "32", "FP16": {"enabled": "True"}, "bf16": {"enabled": "auto"},  # as before
      "zero_optimization": {"stage": 3.0, /* both */ "offload_optimizer": {"device": "NVMe", "nvme_path": "//a#b"},
                            "offload_param": {"device": " nvme"},},
    }"""
    assert read(text.replace("\n", "\r\n").encode("utf-8-sig")) == clean


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({BATCH: 8}, (0, "none")),
        ({"zero_optimization": True}, (1, "none")),
        ({"zero_optimization": False}, (0, "none")),
        (zero(stage="auto"), (None, "none")),
        (zero(stage=2, cpu_offload=True), (2, "optimizer")),
        (zero(stage=3, cpu_offload=True, cpu_offload_param=True), (3, "all")),
        (zero(stage=3, offload_optimizer={"device": "none"}, offload_param={}), (3, "none")),
        (zero(stage=2, offload_optimizer=NVME), (2, "optimizer")),
        (zero(stage=3, offload_optimizer=NVME), (3, "optimizer-nvme")),
        (zero(stage=3, offload_optimizer=NVME, offload_param=CPU), (3, "all-optimizer-nvme")),
    ],
)
def test_stage_and_offload(read, content, expected):
    found = read(content)
    assert (found.zero, found.offload) == expected


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((64, 4, 4), (64, 4)),
        ((64, None, 2), (64, 8)),
        ((64, 2, "auto"), (64, 2)),
        ((64, None, None), (64, 16)),
        (("auto", 4, 3), (48, 4)),
        (("auto", "auto", "auto"), (4, 1)),
    ],
)
def test_missing_batch_sizes_follow_from_the_others(read, sizes, expected):
    found = read(dict(zip((BATCH, MICRO_BATCH, ACCUMULATION), sizes)))
    assert found.batches(4) == expected
    assert found.batches(4, 128, 32) == (128, 32)


@pytest.mark.parametrize(
    ("content", "field", "expected"),
    [
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, "precision", "bf16"),
        ({"torch_autocast": {"enabled": True}}, "precision", "fp16"),
        ({"torch_autocast": {"enabled": False, "dtype": "bfloat16"}}, "precision", None),
        (zero(stage=2, overlap_comm=True), "overlaps", True),
        (zero(stage=2, overlap_comm="auto"), "overlaps", None),
        (zero(stage=3, offload_optimizer=PINNED), "pins_memory", True),
        (zero(stage=3, offload_optimizer=CPU), "pins_memory", False),
        (zero(stage=3, offload_optimizer=PINNED, offload_param={"pin_memory": False}), "pins_memory", True),
        (zero(stage=2, cpu_offload=True, cpu_offload_use_pin_memory=True), "pins_memory", True),
        ({"torch_autocast": {"enabled": "auto", "dtype": "bfloat16"}}, "precision", "bf16"),
        ({"torch_autocast": {"enabled": True, "dtype": "auto"}, "bf16": {"enabled": True}}, "precision", "bf16"),
        ({"communication_data_type": "fp32"}, "reduces_in_half", False),
        ({"expert_parallel": {"enabled": True, "autoep_size": 4}}, "degrees", {"ep": 4}),
        ({"expert_parallel": {"autoep_size": 4}}, "degrees", {}),
        ({"pipeline": {"activation_checkpoint_interval": 1}}, "recomputes", True),
        (zero(stage=2, contiguous_gradients=True), "notes", ()),
        ({"amp": {"enabled": True}}, "precision", "fp16"),
        ({"tensor_parallel": {"autotp_size": 4}, "pipeline": {"stages": 2}}, "degrees", {"tp": 4, "pp": 2}),
        ({"tensor_parallel": {"autotp_size": 0}, "sequence_parallel_size": 2}, "degrees", {"cp": 2}),
        ({"activation_checkpointing": {"cpu_checkpointing": False, "number_checkpoints": None}}, "recomputes", False),
        ({"activation_checkpointing": {"partition_activations": True}}, "recomputes", True),
        (zero(stage=3, zero_hpz_partition_size=1, mics_shard_size=-1, zero_quantized_weights=False), "notes", ()),
    ],
)
def test_keys_that_change_the_run_are_read(read, content, field, expected):
    assert getattr(read(content), field) == expected


def test_the_files_degrees_enter_the_recipe_unless_a_flag_names_them(read):
    found = read({MICRO_BATCH: 2, "tensor_parallel": {"autotp_size": 4}})
    for options, tp, batch in (({}, 4, 4), ({"recipe": Recipe(tp=2)}, 2, 8)):
        setup = setup_of(options, None, 8, found)
        assert (setup.recipe.tp, setup.batch) == (tp, batch)


def test_offload_that_the_stage_lacks_is_ignored_with_a_note(read):
    found = read(zero(stage=2, offload_optimizer=CPU, offload_param=CPU))
    assert (found.zero, found.offload) == (2, "optimizer") and "offload_param is ignored" in found.notes[0]
    found = read(zero(offload_optimizer=CPU))
    assert (found.zero, found.offload) == (0, "none") and "offload_optimizer is ignored" in found.notes[0]


def test_every_other_key_that_may_cost_something_is_named(read):
    free = {"steps_per_print": 10, "fp16": {"enabled": True, "loss_scale_window": 1000}}
    off = {"flops_profiler": {"enabled": False, "detailed": True}, "wall_clock_breakdown": False}
    costly = {"disable_allgather": True, "of_a_later_version": {"size": 3}}
    (note,) = read(
        free | off | costly | zero(stage=3, reduce_scatter=False, offload_optimizer=PINNED | {"ratio": 0.3})
    ).notes
    assert note.endswith(": disable_allgather, of_a_later_version.size, reduce_scatter, offload_optimizer.ratio.")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (zero(stage=2, zenflow={}), "zenflow"),
        (zero(stage=3, stage3_max_reuse_distance=0), "stage3_max_reuse_distance"),
        (zero(stage=3, memory_efficient_linear=False), "memory_efficient_linear"),
        (zero(stage=3, zero_hpz_partition_size="auto"), "zero_hpz_partition_size"),
        ({"bf16": {"enabled": "auto", "bf16_optimizer_states": True}}, "bf16.bf16_optimizer_states"),
        ({"optimizer": {"type": "Adam", "params": {"lr": 0.1, "torch_adam": True}}}, ": optimizer.params.torch_adam"),
        ({"optimizer": {"type": "OneBitAdam"}}, "OneBitAdam"),
    ],
)
def test_a_key_is_named_also_if_its_value_looks_like_nothing(read, content, named):
    assert named in read({BATCH: 8} | content).notes[-1]


def test_the_stage_is_one_at_which_deepspeed_has_the_offload(read, tmp_path):
    def stage(offload, file=None, **flags):
        return setup_of({"recipe": Recipe(offload=offload, **flags)}, None, 4, file, "deepspeed").recipe.zero

    assert [stage(offload) for offload in ("none", "optimizer", "all", "optimizer-nvme")] == [0, 1, 3, 3]
    assert stage(None, read(zero(stage="auto", offload_optimizer=NVME))) == 3
    assert stage("all", read(zero(stage=2, offload_param=CPU))) == 3
    assert read_deepspeed(tmp_path / "ds.json", stage=3).offload == "all"
    with pytest.raises(InputError, match="Give --zero 3"):
        stage("all", zero=2)


def test_buckets_count_elements(read):
    (note,) = read({"bf16": {"enabled": True}} | zero(stage=2, reduce_bucket_size=2**29)).notes
    assert "1.0 GiB" in note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"train_batch_size": 8,\n"fp16": {"enab', "Not valid JSON.*line 3"),
        (b'{"train_batch_size": 8, "train_batch_size": 9}', "given twice"),
        (b" " * 2**21, "larger than"),
        ([1], "Expected a table"),
        ({"hidden_size": 8}, "no DeepSpeed configuration"),
        ({BATCH: 64, MICRO_BATCH: 4, ACCUMULATION: 2}, "is 64, which is not .* 4 x .* 2 x replicas 4 = 32"),
        ({BATCH: 6}, "not a multiple of replicas 4"),
        ({BATCH: 0}, "train_batch_size is 0"),
        ({MICRO_BATCH: 1.5}, "whole number"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both true"),
        ({"fp16": {"enabled": [1]}}, "fp16: enabled"),
        (zero(stage=4), "zero_optimization: stage is 4"),
        (zero(stage=3, zero_hpz_partition_size=8), "zero_hpz_partition_size is 8"),
        (zero(stage=3, mics_shard_size=4), "mics_shard_size is 4"),
        (zero(stage=3, Zero_Quantized_Gradients="true"), "zero_quantized_gradients is 'true'"),
        ({"torch_autocast": {"enabled": True, "dtype": "int8"}}, "torch_autocast: dtype is 'int8'"),
        ({"tensor_parallel": {"autotp_size": 1.5}}, "tensor_parallel: autotp_size"),
        (zero(stage=3, offload_param={"device": "ssd"}), "offload_param: device is 'ssd'"),
        (zero(stage=3, offload_optimiser=CPU), "Write offload_optimizer"),
        (zero(stage=3, cpu_offload=True, offload_optimizer=NVME), "Keep one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_truncated_or_inconsistent_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"ds\.json.*{message}"):
        read(content).batches(4)


def test_a_throughput_in_any_unit_is_a_step_time():
    for text in ("40s", "40000 ms", "100tokens/s", "0.1k Tokens/sec", "0.1 samples/s", "1.5TFLOP/s", "1500 GFLOPS"):
        assert parse_measured(text).step_time(StepWork(4, 4000, 60e12)) == pytest.approx(40)
    for text in ("40", "0s", "-1s", "fast", "", "3GB/s", "nan s"):
        with pytest.raises(InputError, match="--measured"):
            parse_measured(text)
