import re

import pytest

from costmodels.errors import InputError
from costmodels.nccl import read_log
from tests.calibration.logs import SIZES, h100s, log, seconds

TWO = h100s(2)
CLEAN = log(TWO)
LINES = CLEAN.splitlines()
LAST_ROW = len(LINES) - 3


def read(tmp_path, text, name="test.log"):
    (tmp_path / name).write_bytes(text.encode())
    return read_log(tmp_path / name)


def without(number):
    return "\n".join(LINES[: number - 1] + LINES[number:])


def with_cell(number, column, cell):
    cells = LINES[number - 1].split()
    cells[column] = cell
    return "\n".join([*LINES[: number - 1], " ".join(cells), *LINES[number:]])


def test_a_file_of_several_collectives(tmp_path):
    kinds = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]
    unused = CLEAN.replace("all_reduce_perf", "broadcast_perf")
    runs = read(tmp_path, unused + "".join(log(TWO, kind) for kind in kinds))
    assert [run.kind for run in runs] == kinds
    for run in runs:
        assert (run.hosts, run.gpus, list(run.ranks)) == ((8, 8), {"NVIDIA H100 80GB HBM3"}, [16])
        assert dict(run.times) == pytest.approx({size: seconds(TWO, run.kind, size) for size in SIZES}, rel=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: re.sub(" +", "\t", text),
        lambda text: re.sub("(?m)^", " 0: ", text),
        lambda text: re.sub("(?m)^", "[1,0]<stdout>:", text),
        lambda text: re.sub("(?m)^", "[0] ", text),
        lambda text: re.sub("(?m)^", "gpu-01.cluster: ", text),
        lambda text: re.sub("(?m)^", lambda at: f"[pod/a/b] 2025-03-01T10:00:00.{at.start()}Z ", text),
        lambda text: re.sub("(?m)^", "Sat Mar  1 10:00:00 2025[1,0]<stdout>:", text),
        lambda text: re.sub(r"(\.\d\d  (0|N/A))(?!\S)", r"\1 11.5 12.5", text.replace("#wrong", "#wrong i_min i_max")),
        lambda text: re.sub("(?m)^|(?<=  -1)", "[12] ", text),
        lambda text: re.sub("(?m)^|(?<=  -1)", "[prterun-node0-71@1,0]<stdout>: ", text),
        lambda text: text.replace("\n", "\nnode0:71:93 [0] NCCL INFO Channel 00/16 : 0 1 2\n"),
        lambda text: text.replace("N/A", "N/A node0:71:93 [0] NCCL INFO Connected all rings"),
        lambda text: text.replace("N/A", "N/A  2025-03-01 10:00:00"),
        lambda text: re.sub(r"  root|  -1| Group  0", "", text).replace("N/A", "2e-07"),
        lambda text: text.partition("# Out of")[0],
        lambda text: text.replace("  -1", "  -1node0:71:93 [0] NCCL INFO Launch\nnode1:5:6 [0] NCCL INFO Launch\n"),
        lambda text: f"81234\n2 16\n{text}81234\n",
        str.upper,
    ],
)
def test_logs_as_people_save_them(tmp_path, change):
    (run,), (clean,) = read(tmp_path, change(CLEAN)), read(tmp_path, CLEAN)
    assert (run.kind, run.hosts, run.times) == (clean.kind, clean.hosts, clean.times)


def test_large_figures_are_printed_with_fewer_decimals(tmp_path):
    rows = [
        (2**30, "1869.4", "574.38", "1077.0"),
        (2**33, "7992.1", "1074.8", "2015.3"),
        (2**36, "1.2e+07", "5.53", "10.37"),
    ]
    lines = [f"{size} {size // 4} float sum -1" + f" {' '.join(cells)} 0" * 2 for size, *cells in rows]
    (run,) = read(tmp_path, "\n".join(LINES[:20] + lines).replace("maxBytes", ""))
    assert (run.kind, list(run.ranks), len(run.times)) == ("all_reduce", [16], 3)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    ("kind", "name"),
    [("all_reduce", "a.log"), ("reduce_scatter", "a.log"), ("send", "a.log"), ("all_gather", "2x8-AllGather.out")],
)
def test_a_collective_without_a_name(tmp_path, kind, name, listed):
    text = log(TWO, kind, named=False, listed=listed)
    if kind == "send" and not listed:  # an all-reduce on two ranks has the same ratio
        name = "sendrecv.log"
    (run,) = read(tmp_path, text, name)
    assert run.kind == kind
    assert list(run.ranks) == [16] if listed or kind != "send" else 16 in run.ranks


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        (CLEAN.partition("# Out of")[0][:-12], f"line {LAST_ROW}: The row has 11 of 13 columns. It is cut off"),
        ("\n".join(LINES[: LAST_ROW - 1]), f"line {LAST_ROW - 1}: The test stops at 268,435,456 bytes"),
        (CLEAN + "\n".join(LINES[:9]), f"line {len(LINES) + 1}: This test has no results"),
        (without(6), "line 6: Rank 3 stands where rank 2 should"),
        (without(19), "does not fit all_reduce on the 15 ranks"),
        (CLEAN.replace("all_reduce_perf", "all_gather_perf"), "does not fit all_gather on the 16 ranks"),
        (with_cell(LAST_ROW, 5, "12.5"), f"line {LAST_ROW}: 1,073,741,824 bytes in 12.5 us are not"),
        (with_cell(LAST_ROW, 5, "nan"), f"line {LAST_ROW}: Expected a number"),
        (with_cell(LAST_ROW, 8, "3"), f"line {LAST_ROW}: The test found 3 wrong results"),
        (CLEAN + "node1: Test NCCL failure common.cu:958", f"line {len(LINES) + 1}: The test failed"),
        (CLEAN.replace("9 Group  0", "9 Group  1"), "line 13: The ranks are split"),
        (log(TWO, "all_gather", named=False), "fit all_gather and all_to_all alike"),
        (CLEAN.replace("all_reduce_perf", "broadcast_perf"), "none of the collectives"),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)
def test_a_damaged_log_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=r"test\.log") as error:
        read(tmp_path, text)
    assert message in str(error.value)
