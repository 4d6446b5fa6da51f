import csv

import pytest

from benchmarks import accuracy
from benchmarks.fit import Fit
from benchmarks.measurements import read_table
from costmodels import Cluster
from costmodels.kernels import Stream
from costmodels.model import CostModel

COLLECTIVES = "source,gpu,op,ranks,nodes,gpus_per_node,dtype,size_bytes,time_us\n"
KERNELS = "source,gpu,op,dtype,bytes_min,time_us\n"


def run(folder, text):
    (folder / "in.csv").write_text(text)
    accuracy.main([str(folder / "in.csv"), "--out", str(folder / "out.csv")])


def written(folder):
    return list(csv.DictReader((folder / "out.csv").read_text().splitlines()))


def test_rows_without_times_are_predicted_in_order(tmp_path):
    run(tmp_path, COLLECTIVES + "=a,H100,all_gather,16,2,8,fp16,1000000,\nb,H100,all_reduce,8,1,8,fp16,64,\n")
    costs = CostModel(Cluster.load("16xH100"), (2, 8))
    expected = [costs.collective("all_gather", (0, 1), 10**6) * 1e6, costs.collective("all_reduce", (1,), 64) * 1e6]
    assert [float(row["predicted_time_us"]) for row in written(tmp_path)] == pytest.approx(expected, abs=1e-3)
    assert [row["source"] for row in written(tmp_path)] == ["'=a", "b"]


def test_measured_rows_get_their_error_without_launch_cost(tmp_path, capsys):
    microseconds = CostModel(Cluster.load("A100"), (1,)).device_seconds(Stream(1000)) * 1e6
    run(tmp_path, KERNELS + f"ours,A100,add,fp16,1000,{microseconds * 2}\n")
    assert "source ours 1 50.0% 50.0%" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,global_batch\na,16\n", "training steps"),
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
