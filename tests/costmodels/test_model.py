from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from costmodels import Cluster, catalogue
from costmodels.collectives import KINDS
from costmodels.errors import InputError
from costmodels.kernels import Attention, Matmul, Stream
from costmodels.model import CostModel

GB = 10**9
BIG = Matmul(1, 8192, 8192, 8192, "float16")


def model(text, mesh=None, **options):
    cluster = Cluster.load(text)
    return CostModel(cluster, mesh or cluster.default_mesh(), **options)


def test_a_copy_reads_and_writes_once():
    assert model("8xH100", copy_efficiency=0.25).copy(GB) == 2 * GB / (3.35e12 * 0.25)
    default = model("8xH100")
    assert default.copy(GB) == 2 * GB / (3.35e12 * default.copy_efficiency)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": (3, 3)}, "9 devices, but the cluster has 8"),
        ({"mesh": (-2, -4)}, "multiply to 8"),
        ({"mesh": (2,), "ranks": [7, 8]}, "from 0 to 7"),
        ({"mesh": (2,), "ranks": [1, 1]}, "distinct"),
        ({"copy_efficiency": 0}, "copy_efficiency: .*above 0"),
        ({"copy_efficiency": 1.5}, "at most 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        model("8xH100", **options)


def test_axes_know_which_links_they_cross():
    costs = model("32xH100", (4, 2, 4))
    assert [costs.medium(axes) for axes in [(0,), (1,), (2,), (1, 2), (0, 2)]] == [
        "network",
        "link",
        "link",
        "link",
        "network",
    ]
    assert model("24xH100", (8, 3)).medium((1,)) == "network"  # ranks 6, 7 and 8
    assert model("16xH100", (4,), ranks=range(8, 12)).medium((0,)) == "link"
    assert model("16xH100", (4,), ranks=range(6, 10)).medium((0,)) == "network"
    assert costs.collective("all_reduce", (1, 2), GB) == model("8xH100").collective("all_reduce", (1,), GB)


def test_the_groups_of_a_machine_share_its_network():
    costs = model('[[nodes]]\ndevice = "H100"\ncount = 4\nnetwork_bandwidth = "10GB/s"')
    # Eight groups each bring 3/4 of the buffer into a machine; one group of all ranks brings 31/32 of it.
    assert costs.collective("all_gather", (0,), 10 * GB) == pytest.approx(8 * 0.75, rel=0.1)
    assert costs.collective("all_gather", (0, 1), 10 * GB) == pytest.approx(31 / 32, rel=0.1)
    assert costs.collective("all_to_all", (0, 1), 10 * GB) == pytest.approx(8 * 0.75, rel=0.1)


@pytest.mark.parametrize(("kind", "bus_bandwidth"), [("all_reduce", 480e9), ("all_gather", 360e9)])
def test_8_h100s_reach_their_published_bus_bandwidth(kind, bus_bandwidth):
    moved = 16 * GB * 7 / 8 * (2 if kind == "all_reduce" else 1)
    assert moved / model("8xH100").collective(kind, (1,), 16 * GB) == pytest.approx(bus_bandwidth, rel=0.05)


@pytest.mark.parametrize("name", catalogue.names())
def test_cost_rises_with_size_and_a_group_of_one_is_free(name):
    costs = model(f"24x{name}", (3, 1, 4, 2))
    for kind in KINDS:
        assert costs.collective(kind, (1,), GB) == costs.collective(kind, (), GB) == 0
        for axes in [(0,), (2,), (3,), (2, 3), (0, 3), (0, 1, 2, 3)]:
            times = [costs.collective(kind, axes, 2 ** (step / 2)) for step in range(20, 62)]
            assert times[0] > 0 and times == sorted(set(times))


def test_mixed_machines_cost_the_slowest_in_any_order():
    def prices(costs):
        inside = [costs.collective(kind, (1,), GB) for kind in KINDS]
        return [costs.kernel(BIG), costs.copy(GB), costs.memory, costs.peak_flops("float16"), *inside]

    one, other = model("8xA100+8xV100"), model("8xV100+8xA100")
    assert prices(one) == prices(other) == prices(model("16xV100"))
    assert one.collective("all_reduce", (0, 1), GB) == other.collective("all_reduce", (0, 1), GB)
    assert prices(model("8xA100+8xV100", (1, 8), ranks=range(8))) == prices(model("8xA100"))


def test_memory_keeps_a_reserve():
    assert model("8xH100").memory == int(80 * 2**30 * 0.94)
    assert model("2xcpu").memory == int(8 * 2**30 * 0.94)
    assert (model("8xH100").device_type, model("2xcpu").device_type) == ("cuda", "cpu")


@pytest.mark.parametrize(
    ("cluster", "gibibytes"),
    [
        ("2xT4", 13),
        ("T4", 14),
        ("8xRTX-4090", 22),
        ("8xH100+8xT4", 13),
        ('[[nodes]]\ndevice = "T4"\nmemory = "1GiB"', 0.5),
    ],
)
def test_a_small_gpu_keeps_room_for_the_context_and_nccl(cluster, gibibytes):
    assert model(cluster).memory == gibibytes * 2**30


@pytest.mark.parametrize("name", catalogue.names())
def test_large_kernels_come_near_the_peaks_and_never_pass_them(name):
    costs = model(name)
    assert 0.4 < BIG.flops / costs.kernel(BIG) / costs.peak_flops("float16") < 1
    assert 0.7 < GB / costs.kernel(Stream(GB)) / costs.cluster.machines[0].device.memory_bandwidth <= 1


def test_a_cpu_reads_a_thin_products_weight_before_it_multiplies():
    costs, device = model("cpu"), Cluster.load("cpu").machines[0].device
    thin = Matmul(1, 8, 4096, 4096, "float32")
    multiplying = thin.flops / (device.peak_flops("float32") * device.matmul_efficiency)
    reading = 4 * 4096**2 / (device.memory_bandwidth * device.matmul_memory_efficiency)
    assert costs.device_seconds(thin) == pytest.approx(multiplying + reading, rel=0.01)


def test_launch_cost_is_separable():
    gpu, cpu = model("H100"), model("cpu")
    assert gpu.device_seconds(Stream(8)) < gpu.kernel(Stream(8)) == gpu.launch_seconds
    assert gpu.kernel(Stream(2**30)) == gpu.device_seconds(Stream(2**30))
    assert cpu.kernel(BIG) == cpu.device_seconds(BIG) + cpu.launch_seconds


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8", "bool", "complex64", "complex128"])
def test_other_dtypes_are_slower_than_half_precision(dtype):
    costs = model("A100")
    assert 5 < costs.kernel(replace(BIG, dtype=dtype)) / costs.kernel(BIG) < 100


def test_attention():
    costs = model("H100")
    causal = Attention(4, 32, 8, 8192, 8192, 128, "bfloat16", 0.5, False)
    assert causal.flops == 2 * 4 * 32 * 8192 * 8192 * 128 == replace(causal, backward=True).flops / 2
    assert costs.kernel(replace(causal, density=1.0)) / costs.kernel(causal) == pytest.approx(2, rel=0.1)
    assert 2.5 < costs.kernel(replace(causal, backward=True)) / costs.kernel(causal) < 3


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.sampled_from(["A100", "B200", "cpu"]),
    st.lists(st.integers(0, 3000), min_size=4, max_size=4),
    st.integers(1, 300),
)
def test_a_larger_kernel_is_never_cheaper(name, sizes, growth):
    costs, (a, b, c, d) = model(name), sizes
    for kernel, dimensions in [
        (Matmul(a % 4, b, c, d, "bfloat16"), ["batch", "m", "n", "k"]),
        (Attention(a % 4, 4, 2, b, c, d % 200, "bfloat16", 0.5, True), ["batch", "heads", "queries", "keys"]),
    ]:
        for dimension in dimensions:
            larger = replace(kernel, **{dimension: getattr(kernel, dimension) + growth})
            assert costs.kernel(larger) >= costs.kernel(kernel) > 0
