"""Predicts the seconds of kernels, copies and collectives on one mesh of one cluster."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence

from costmodels.cluster import Cluster
from costmodels.collectives import KINDS, GroupOnMachine, algorithms
from costmodels.errors import InputError, error_context
from costmodels.hardware import Device, parse_fraction, unknown_name
from costmodels.kernels import Kernel, Loop, Stream
from costmodels.roofline import device_seconds

MEMORY_RESERVE = 0.06  # of a device's memory: the driver's context, communication buffers and fragmentation
# The context and the buffers do not shrink with the GPU. docs/clusters.md has the measurements.
LONE_GPU_RESERVE = 2**30
GPU_RESERVE = 2 * 2**30  # with two NCCL communicators
COMPILED_LAUNCHES = 4  # the host's time to start a compiled kernel, in launches of an operator


class CostModel:
    """A cost model prices work on a mesh whose `ranks` (row-major, by default all) are devices of `cluster`.

    Ranks run in step, so on mixed hardware every price is that of the slowest device or group.
    """

    def __init__(
        self,
        cluster: Cluster,
        mesh_shape: tuple[int, ...],
        copy_efficiency: float | None = None,
        ranks: Sequence[int] | None = None,
        is_compiled: bool = False,
    ) -> None:
        self.cluster = cluster
        self.is_compiled = is_compiled  # whether neighbouring operators that only stream memory run as one kernel
        self.mesh_shape = tuple(mesh_shape)
        self._machine_at = _machine_indices(cluster, self.mesh_shape, ranks)
        machines = {id(machine): machine for machine in map(cluster.machines.__getitem__, set(self._machine_at))}
        self._devices = tuple({machine.device for machine in machines.values()})

        if copy_efficiency is not None:
            with error_context("copy_efficiency"):
                copy_efficiency = parse_fraction(copy_efficiency)
        self._copy_rate, self.copy_efficiency = min(
            (device.memory_bandwidth * efficiency, efficiency)
            for device in self._devices
            for efficiency in [copy_efficiency or device.copy_efficiency]
        )
        self.memory = min(_usable_memory(device, cluster.size) for device in self._devices)
        # A machine's devices share its memory, cores and disk equally, whichever mesh they are in.
        self.host_memory = min(machine.host_memory // machine.devices for machine in machines.values())
        self._host_rate = min(machine.host_memory_bandwidth / machine.devices for machine in machines.values())
        self._disk_rate = min(machine.disk_bandwidth / machine.devices for machine in machines.values())
        self._host_link_rate = min(machine.host_bandwidth for machine in machines.values())
        self._link_rate = min(machine.link_bandwidth for machine in machines.values())
        self.device_type = "cpu" if any(device.device_type == "cpu" for device in self._devices) else "cuda"
        self.launch_seconds = max(device.launch_latency for device in self._devices)
        # The host's time to launch a kernel or a collective from eager PyTorch, through modules and autograd.
        self.eager_seconds = max(device.eager_latency for device in self._devices)
        self.eager_network_efficiency = min(machine.eager_network_efficiency for machine in machines.values())
        self.collective_latency = max(machine.collective_latency for machine in machines.values())
        self.has_measured_operators = any(device.name in cluster.operators for device in self._devices)

        self._kernels: dict[Kernel, float] = {}
        self._groups: dict[tuple[int, ...], set[GroupOnMachine]] = {}
        self._media: dict[tuple[int, ...], str] = {}
        self._curves: dict[tuple[str, tuple[int, ...]], list[tuple[float, ...]]] = {}

    def peak_flops(self, dtype: str) -> float:
        return min(device.peak_flops(dtype) for device in self._devices)

    def kernel(self, kernel: Kernel) -> float:
        """Returns the seconds that the kernel adds to a long run of kernels, launch cost included."""
        seconds = self._kernels.get(kernel)
        if seconds is None:
            seconds = self._kernels[kernel] = max(_seconds_with_launch(device, kernel) for device in self._devices)
        return seconds

    def fused_kernel(self, kernel: Stream) -> float:
        """Returns the seconds that a compiled kernel adds to a long run of kernels. Its wrapper is Python."""
        return max(_seconds_with_launch(device, kernel, COMPILED_LAUNCHES) for device in self._devices)

    def operators(self, kernels: Sequence[Kernel], signatures: Sequence[str]) -> list[float]:
        """Returns the seconds of each way to split one operator: as measured under its signature, or else estimated.

        Where only some ways are measured, the others are corrected as the nearest in size was. Otherwise a solver
        would flee from measured times to hopeful estimates.
        """
        by_device = []
        for device in self._devices:
            times = self.cluster.operators.get(device.name, {})
            estimates = [max(_seconds_with_launch(device, kernel), 1e-12) for kernel in kernels]
            known = {estimate: times[name] for estimate, name in zip(estimates, signatures) if name in times}
            by_device.append(
                [times.get(name, _corrected(estimate, known)) for estimate, name in zip(estimates, signatures)]
            )
        return [max(column) for column in zip(*by_device)]

    def optimizer_step(self, nbytes: float) -> float:
        """Returns the seconds to update one parameter, if that reads and writes `nbytes` in all."""
        return max(
            device.optimizer_latency + device.optimizer_slowdown * device_seconds(device, Stream(nbytes))
            for device in self._devices
        )

    def host_step(self, nbytes: float) -> float:
        """Returns the seconds to update one parameter on a device's share of its host. A CPU rank is its own host."""
        return self.optimizer_step(nbytes) if self.device_type == "cpu" else nbytes / self._host_rate

    def host_transfer(self, nbytes: float) -> float:
        """Returns the seconds to copy between a device and pinned host memory, either way."""
        return self.launch_seconds + nbytes / self._host_link_rate

    def disk(self, nbytes: float) -> float:
        """Returns the seconds to read or write on the disk, while the machine's other devices do as much."""
        return nbytes / self._disk_rate

    def device_seconds(self, kernel: Kernel) -> float:
        """Returns the seconds of the kernel alone and without launch cost, as a profiler shows it."""
        return max(device_seconds(device, kernel) for device in self._devices)

    def copy(self, nbytes: float) -> float:
        """Returns the seconds to read and write a tensor once."""
        return 2 * nbytes / self._copy_rate

    def collective(self, kind: str, axes: tuple[int, ...], nbytes: float) -> float:
        """Returns the seconds in a training step while every group along `axes` runs the collective.

        `nbytes` is the whole buffer, as in nccl-tests. A `send` passes it from each rank of a group to the next.
        """
        seconds = self.collective_alone(kind, axes, nbytes)
        return seconds / self.eager_network_efficiency if self.medium(axes) == "network" else seconds

    def collective_alone(self, kind: str, axes: tuple[int, ...], nbytes: float) -> float:
        """Returns the seconds of the collective as nccl-tests times it, with nothing else to do."""
        curves = self._curves.get((kind, axes))
        if curves is None:
            curves = self._curves[kind, axes] = self._candidate_curves(kind, axes)
        root, slowest = math.sqrt(nbytes), 0.0
        for latency, ramp, slope, other_latency, other_ramp, other_slope in curves:
            seconds = latency + ramp * root + slope * nbytes
            other_seconds = other_latency + other_ramp * root + other_slope * nbytes
            if seconds > slowest and other_seconds > slowest:
                slowest = seconds if seconds < other_seconds else other_seconds
        return slowest

    def medium(self, axes: tuple[int, ...]) -> str:
        """Returns `"network"` if any group along `axes` spans machines, and otherwise `"link"`."""
        if axes not in self._media:
            self._media[axes] = "network" if self.machines_along(axes) > 1 else "link"
        return self._media[axes]

    def can_overlap(self, axes: tuple[int, ...] | None = None) -> bool:
        """Returns whether compute can go on beside a collective, by default one over the whole mesh.

        On a CPU it can only while a wire is the limit.
        """
        axes = tuple(range(len(self.mesh_shape))) if axes is None else axes
        return self.device_type != "cpu" or self.medium(axes) == "network"

    def core_seconds(self, nbytes: float) -> float:
        """Returns the seconds for which a collective over the network keeps a rank from computing."""
        return self.collective_latency + nbytes / self._link_rate if self.device_type == "cpu" else 0.0

    def machines_along(self, axes: tuple[int, ...]) -> int:
        """Returns the most machines that a group along `axes` spans."""
        return max(group.machines for group in self._groups_along(axes))

    def _candidate_curves(self, kind: str, axes: tuple[int, ...]) -> list[tuple[float, ...]]:
        """Returns both algorithms' curves for each group along `axes` that may be the slowest at some size."""
        if kind not in KINDS:
            raise unknown_name("collective", kind, KINDS)
        rows = [sum(algorithms(kind, group), ()) for group in self._groups_along(axes) if group.ranks > 1]
        kept: list[tuple[float, ...]] = []
        for row in sorted(rows, reverse=True):
            if not any(all(map(operator.ge, slower, row)) for slower in kept):
                kept.append(row)
        return kept

    def _groups_along(self, axes: tuple[int, ...]) -> set[GroupOnMachine]:
        """Returns the distinct ways in which a group along `axes` lies on a machine."""
        if axes not in self._groups:
            every_axis = range(len(self.mesh_shape))
            if not set(axes) <= set(every_axis):
                raise InputError(f"The mesh {self.mesh_shape} has no axes {axes}; they count from 0.")
            members = self._offsets([axis for axis in every_axis if axis in axes])
            machines = self.cluster.machines
            groups = {}
            for first in self._offsets([axis for axis in every_axis if axis not in axes]):
                hosts = Counter([self._machine_at[first + member] for member in members])
                for index, local in hosts.items():
                    groups[id(machines[index]), local, len(hosts)] = index
            self._groups[axes] = {
                GroupOnMachine(machines[index], local, len(members), spanned)
                for (_, local, spanned), index in groups.items()
            }
        return self._groups[axes]

    def _offsets(self, axes: list[int]) -> list[int]:
        """Returns the row-major positions of the ranks whose coordinates are 0 on all axes but these."""
        offsets = [0]
        for axis in axes:
            stride = math.prod(self.mesh_shape[axis + 1 :])
            offsets = [offset + step * stride for offset in offsets for step in range(self.mesh_shape[axis])]
        return offsets


def _usable_memory(device: Device, cluster_size: int) -> int:
    floor = 0 if device.device_type == "cpu" else GPU_RESERVE if cluster_size > 1 else LONE_GPU_RESERVE
    return min(int(device.memory * (1 - MEMORY_RESERVE)), max(device.memory - floor, device.memory // 2))


def _seconds_with_launch(device: Device, kernel: Kernel, launches: int = 1) -> float:
    if isinstance(kernel, Loop):
        return kernel.times * sum(_seconds_with_launch(device, part) for part in kernel.kernels)
    # Through a whole step, products run at the clock that the power limit allows.
    busy = device_seconds(device, kernel) / (device.sustained_efficiency if kernel.flops else 1)
    # A GPU runs one kernel while the host launches the next; a CPU rank does both itself.
    host = launches * device.launch_latency
    return busy + host if device.device_type == "cpu" else max(busy, host)


def _corrected(estimate: float, measured: dict[float, float]) -> float:
    """Scales an estimate as the nearest measured one was scaled. `measured` maps estimates to measured times."""
    if not measured:
        return estimate
    nearest = min(measured, key=lambda other: abs(math.log(other / estimate)))
    return estimate * measured[nearest] / nearest


def _machine_indices(cluster: Cluster, mesh_shape: tuple[int, ...], ranks: Sequence[int] | None) -> list[int]:
    """Returns, for each position of the mesh, the index of the machine that holds it."""
    wanted, size = math.prod(mesh_shape), cluster.size
    covered = size if ranks is None else len(ranks)
    if wanted != covered or min(mesh_shape, default=1) < 1:
        raise InputError(
            f"The mesh {mesh_shape} has {wanted} devices, but the cluster has {covered}. "
            f"Give a mesh whose sizes multiply to {covered}."
        )
    runs = (itertools.repeat(index, machine.devices) for index, machine in enumerate(cluster.machines))
    machine_of = list(itertools.chain.from_iterable(runs))
    if ranks is None:
        return machine_of
    if len(set(ranks)) < covered or min(ranks) < 0 or max(ranks) >= size:
        raise InputError(f"The mesh's ranks must be distinct and from 0 to {size - 1}, the cluster's last.")
    return [machine_of[rank] for rank in ranks]
