"""Writes nccl-tests logs whose times are the cost model's for a known cluster."""

from costmodels import Cluster
from costmodels.model import CostModel

PROGRAMS = {"all_to_all": "alltoall", "send": "sendrecv"}
SIZES = [4**power for power in range(5, 16)]


def h100s(machines, **figures):
    return Cluster.from_dict({"nodes": [{"device": "H100", "count": machines, **figures}]})


def seconds(cluster, kind, size):
    return CostModel(cluster, (cluster.size,)).collective(kind, (0,), size)


def log(cluster, kind="all_reduce", *, named=True, listed=True, gpu="NVIDIA H100 80GB HBM3"):
    ranks, width = cluster.size, cluster.machines[0].devices
    lines = [f"# Collective test starting: {PROGRAMS.get(kind, kind)}_perf"] * named
    lines += [f"# nThread 1 nGpus 1 minBytes {SIZES[0]} maxBytes {SIZES[-1]} step: 4(factor) warmup iters: 5", "#"]
    for rank in range(ranks * listed):
        lines.append(f"#  Rank {rank:2} Group  0 Pid 7 on node{rank // width} device  {rank % width} [0x1b] {gpu}")
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong")
    ratio = {"all_reduce": 2 * (ranks - 1) / ranks, "send": 1}.get(kind, (ranks - 1) / ranks)
    redop = "none" if kind in ("all_gather", "all_to_all") else "sum"
    lines.append(f"  0  0  float  {redop}  -1" + "  0.21  0.00  0.00  0" * 2)
    for size in SIZES:
        time = seconds(cluster, kind, size)
        figures = f"  {time * 1e6:.2f}  {size / time / 1e9:.2f}  {ratio * size / time / 1e9:.2f}"
        lines.append(f"  {size}  {size // 4}  float  {redop}  -1{figures}  0{figures}  N/A")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1.0", "#", ""])
