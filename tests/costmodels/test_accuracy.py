import csv
from dataclasses import replace

import pytest

from autosolve.program.instructions import Compute
from autosolve.space.frameworks import FSDP, Framework
from benchmarks import accuracy, fit_steps
from benchmarks.fit import Fit, write_constants
from benchmarks.measurements import read_table
from benchmarks.step_rows import read_step
from benchmarks.steps import simulate
from costmodels import Cluster, catalogue
from costmodels.kernels import Matmul, Stream
from costmodels.model import CostModel

COLLECTIVES = "source,gpu,op,ranks,nodes,gpus_per_node,dtype,size_bytes,time_us\n"
KERNELS = "source,gpu,op,dtype,bytes_min,time_us\n"
STEP = {
    **{"source": "a", "group": "g", "layers": 2, "hidden": 96, "heads": 6, "gated_mlp": 0, "vocab": 257, "seq": 64},
    **{"micro_batch": 2, "grad_accum": 2, "global_batch": 8, "gpus": 2, "gpu": "A100", "gpus_per_node": 8},
    **{"dp": 2, "tp": 1, "pp": 1, "virtual_stages": 1, "recompute": "full", "attention": "plain"},
    **{"step_time_s": "", "peak_allocated_gib": ""},
}


def steps_table(*changes):
    return "".join(",".join(map(str, line)) + "\n" for line in (STEP, *((STEP | own).values() for own in changes)))


def step(**changes):
    return read_step({column: str(value) for column, value in (STEP | changes).items()})


def run(folder, text):
    (folder / "in.csv").write_text(text)
    accuracy.main([str(folder / "in.csv"), "--out", str(folder / "out.csv")])


def written(folder):
    return list(csv.DictReader((folder / "out.csv").read_text().splitlines()))


def test_rows_without_times_are_predicted_in_order(tmp_path):
    run(tmp_path, COLLECTIVES + "=a,H100,all_gather,16,2,8,fp16,1000000,\nb,H100,all_reduce,8,1,8,fp16,64,\n")
    costs = CostModel(Cluster.load("16xH100"), (2, 8))
    expected = [
        costs.collective_alone("all_gather", (0, 1), 10**6) * 1e6,
        costs.collective_alone("all_reduce", (1,), 64) * 1e6,
    ]
    assert [float(row["predicted_time_us"]) for row in written(tmp_path)] == pytest.approx(expected, abs=1e-3)
    assert [row["source"] for row in written(tmp_path)] == ["'=a", "b"]


def test_measured_rows_get_their_error_without_launch_cost(tmp_path, capsys):
    microseconds = CostModel(Cluster.load("A100"), (1,)).device_seconds(Stream(1000)) * 1e6
    run(tmp_path, KERNELS + f"ours,A100,add,fp16,1000,{microseconds * 2}\n")
    assert "source ours 1 50.0% 50.0%" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,global_batch\na,16\n", "column 'layers' is missing"),
        (steps_table({"gpus": 3}), "line 2: dp=2 x tp=1 x pp=1 x cp=1 makes 2 GPUs"),
        (steps_table({"global_batch": 5}), "global_batch is not"),
        (steps_table({"attention": "flush"}), "Nearest: flash"),
        (COLLECTIVES + "a,H100,all_reduce,8,1,4,fp16,64,\n", "line 2: 8 ranks are not 1 nodes of 4"),
        (COLLECTIVES + "a,H100,all_reduce,8,1\n", "line 2: 5 cells"),
        (KERNELS + "a,H100,gemm,bf16,64,\n", "column 'm' is missing"),
    ],
)
def test_other_tables_are_refused(tmp_path, capsys, text, message):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, text)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out.csv").exists()


def test_the_fit_recovers_constants_despite_an_outlier(tmp_path):
    truth = CostModel(Cluster.load('[[nodes]]\ndevice = "A100"\nstream_efficiency = 0.4\nstream_latency = "9us"'), (8,))
    lines = [f"a,A100,add,fp16,{2**power},{truth.device_seconds(Stream(2**power)) * 1e6}\n" for power in range(12, 32)]
    (tmp_path / "in.csv").write_text(KERNELS + "".join(lines) + "a,A100,add,fp16,1000000000,1\n")
    fitted = Fit(read_table(tmp_path / "in.csv")).tables["A100-SXM-80GB"]
    assert (fitted["stream_efficiency"], fitted["stream_latency"]) == pytest.approx((0.4, 9e-6), rel=0.02)


def test_steps_are_predicted_from_what_was_run_and_nothing_else(tmp_path, capsys):
    odd = {
        "layers": 5,
        "dp": 1,
        "tp": 4,
        "pp": 2,
        "gpus": 8,
        "gpus_per_node": 4,
        "virtual_stages": 3,
        "global_batch": 4,
    }
    measured = {"source": "b", "group": "h", "step_time_s": 1000, "peak_allocated_gib": 1000}
    run(tmp_path, steps_table({}, measured, {"grad_accum": 4, "global_batch": 16}, odd))
    plain, renamed, longer, uneven = (
        (float(row["predicted_step_time_s"]), float(row["predicted_peak_allocated_gib"])) for row in written(tmp_path)
    )
    assert plain == renamed and min(uneven) > 0
    assert longer[0] == pytest.approx(2 * plain[0], rel=0.15) and longer[1] == plain[1]
    assert " ".join(capsys.readouterr().out.split()).count("source b 1 100.0%") == 2


@pytest.mark.parametrize("column", ["dp", "tp", "micro_batch", "grad_accum", "global_batch", "gpus"])
def test_an_empty_cell_follows_from_the_others(column):
    assert step(tp=2, gpus=4).run == step(**{"tp": 2, "gpus": 4, column: ""}).run


def test_an_empty_cell_takes_its_sources_default():
    assert step(source="torchtitan-2025-06", zero_stage="").run.recipe.zero == 3


def test_the_layout_ranked_first_is_held_against_its_own_group():
    times = [("g", 1.0), ("g", 1.5), ("g", 9.0), ("h", 2.0), ("h", 2.2), ("alone", 1.0), ("", 1.0), ("", 5.0)]
    steps = [step(group=group, step_time_s=seconds) for group, seconds in times]
    assert accuracy.regrets(zip(steps, [2, 1, 3, 7, 7, 1, 2, 1])) == [("a", 0.5), ("a", pytest.approx(0.1))]


def test_the_framework_is_the_rows_or_its_sources_and_never_follows_from_the_layout():
    def framework(**changes):
        return step(**changes).run.job.framework

    layouts = ({}, {"attention": "flash"}, {"zero_stage": 3, "attention": "flash"})
    assert {framework(source="mosaic", **layout).name for layout in layouts} == {"fsdp"}
    assert {framework(source="unknown", **layout).name for layout in layouts} == {"megatron"}
    assert (framework(source="vtrain_multi").name, framework(source="mosaic", framework="FSDP")) == ("deepspeed", FSDP)


MOE = (
    "source,model,layers,hidden,heads,dense_ffn,dense_layers,experts,top_k,expert_ffn,shared_experts,mla,vocab,seq,"
    "micro_batch,global_batch,gpu,gpus_per_node,dp,tp,ep,dispatcher,routing\n"
)


def test_a_table_of_experts_is_predicted_with_its_dispatcher_and_routing(tmp_path):
    row = "folding-folded,new,2,2048,16,,0,16,8,512,0,0,1000,4096,,64,H100,2,4,1,4,{},{}\n"
    run(tmp_path, MOE + row.format("", "") + row.format("deepep", "") + row.format("", "real"))
    plain, once_a_machine, real = (float(row["predicted_step_time_s"]) for row in written(tmp_path))
    assert once_a_machine < 0.8 * plain and real > 1.1 * plain


def test_a_table_of_named_models_is_predicted_with_compile_and_float8(tmp_path):
    header = "source,model,seq,micro_batch,global_batch,gpu,dp,recompute,compile,fp8\n"
    row = "torchtitan-2024-12,llama3.1-8b-2layer,8192,1,2,H100-96GB-500W,2,selective,{},{}\n"
    run(tmp_path, header + row.format(0, 0) + row.format(1, 0) + row.format(1, 1))
    eager, compiled, in_8_bits = (float(row["predicted_step_time_s"]) for row in written(tmp_path))
    assert eager > 1.03 * compiled > 1.06 * in_8_bits


def test_a_likely_range_gives_each_source_one_vote():
    steps = [*(step(source="many", step_time_s=1.1) for _ in range(99)), step(source="few", step_time_s=0.5)]
    assert fit_steps.likely_ranges(steps, [1.0] * 100) == {"dense_low": 0.5, "dense_high": 1.1}


def under(changed, **changes):
    one = step(hidden=1024, heads=8, seq=2048, gated_mlp=1, attention="flash", **changes).run
    plain = Framework(name="other")
    runs = [one._replace(job=one.job._replace(framework=own)) for own in (plain, replace(plain, **changed))]
    return [evaluated.stages[0].simulations[0] for evaluated in simulate(runs, lambda evaluated: evaluated)]


def test_whole_blocks_repeat_the_last_product():
    def down_projections(simulation):
        computes = [one for one in simulation.inputs.program.backward if isinstance(one, Compute)]
        return sum(one.operation.scope.path.endswith("down") for one in computes)

    assert list(map(down_projections, under({"whole_blocks": True}))) == [2 * 2, 2 * 3]


def test_fusing_keeps_no_activation_between_the_gate_and_its_product():
    shallow, deep = (
        under({"fuses": True}, recompute="none", layers=layers, micro_batch=64, global_batch=256) for layers in (2, 3)
    )
    apart, fused = (more.bytes["activations"] - fewer.bytes["activations"] for fewer, more in zip(shallow, deep))
    assert apart - fused == 64 * 2048 * 4096 * 2
    assert deep[1].step_time < deep[0].step_time


def test_only_a_step_pays_for_the_power_limit():
    costs = CostModel(Cluster.load('[[nodes]]\ndevice = "A100"\nsustained_efficiency = 0.5'), (8,))
    product, stream = Matmul(1, 4096, 4096, 4096, "float16"), Stream(2**30)
    assert [costs.kernel(one) / costs.device_seconds(one) for one in (product, stream)] == [2, 1]


def test_the_fit_to_steps_recovers_the_hosts_latency_and_keeps_the_other_constants(tmp_path):
    steps, name = [step(), step(grad_accum=8, global_batch=32)], "A100-SXM-80GB"
    tallies = simulate([one.run for one in steps], fit_steps.Tally.of)
    truth = {name: {"eager_latency": 9e-5}}
    steps = [replace(one, measured=own) for one, own in zip(steps, fit_steps.predict(steps, tallies, truth))]
    # A source that is left out cannot tell the fit anything.
    assert fit_steps.left_out(steps, tallies, "aa") == pytest.approx(fit_steps.predict(steps, tallies, {}))
    found = fit_steps.fit(steps, tallies)
    assert found[name]["eager_latency"] == pytest.approx(9e-5, rel=0.03)
    write_constants(tmp_path / "fitted.toml", found, of_steps=True)
    saved = catalogue.tomllib.loads((tmp_path / "fitted.toml").read_text())[name]
    assert saved["eager_latency"] == found[name]["eager_latency"]
    assert saved["tile_latency"] == catalogue.fitted()[name]["tile_latency"]
