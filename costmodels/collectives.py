"""Seconds of a collective as a function of its size, for each algorithm that could run it."""

import math
from typing import NamedTuple

from costmodels.hardware import Machine
from costmodels.roofline import overlapped

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send")


class Curve(NamedTuple):
    """`latency + ramp * sqrt(bytes) + slope * bytes`. The middle term is the filling of a pipeline of chunks."""

    latency: float
    ramp: float
    slope: float


class Seat(NamedTuple):
    """A group as one machine sees it: `local` of its `ranks` are here, and it spans `machines` machines."""

    machine: Machine
    local: int
    ranks: int
    machines: int


def algorithms(kind: str, seat: Seat) -> tuple[Curve, Curve]:
    """Two ways to run the collective, of which the library takes the faster; the same twice if there is one."""
    if kind == "all_reduce":
        return _ring(seat, passes=2), _tree(seat)
    if kind in ("all_gather", "reduce_scatter"):
        share = seat.machine.gather_efficiency if kind == "all_gather" else seat.machine.scatter_efficiency
        only = _ring(seat, passes=1, efficiency=share)
    else:
        only = _all_to_all(seat) if kind == "all_to_all" else _send(seat)
    return only, only


def _curve(seat: Seat, latency: float, slope: float) -> Curve:
    machine = seat.machine
    ramp = machine.link_ramp if seat.machines == 1 else machine.network_ramp * machine.network_latency
    return Curve(latency, math.sqrt(ramp * slope), slope)


def _link_rate(seat: Seat) -> float:
    """A few devices reach less than a whole machine does, above all where links join pairs without a switch."""
    machine = seat.machine
    if seat.local < 3:
        return machine.link_bandwidth * machine.pair_efficiency
    return machine.link_bandwidth * (machine.quad_efficiency if seat.local < 6 else machine.link_efficiency)


def _port_rate(seat: Seat) -> float:
    """Each device has an equal share of its machine's network, so a group has that of its members."""
    return seat.machine.network_bandwidth / seat.machine.devices


def _own_chunk(seat: Seat) -> float:
    """Seconds per byte of the buffer to copy the part that stays on this device."""
    device = seat.machine.device
    return 2 / seat.ranks / (device.memory_bandwidth * device.stream_efficiency)


def _ring(seat: Seat, passes: int, efficiency: float = 1.0) -> Curve:
    """A pass is an all-gather or a reduce-scatter: `ranks - 1` steps, each moving one rank's chunk."""
    machine, local, ranks, machines = seat
    if machines == 1:
        latency, per_byte = (ranks - 1) * machine.link_latency, 1 / _link_rate(seat)
    else:
        latency = (machines - 1) * machine.network_latency + (ranks - machines) * machine.relay_latency
        network = 1 / (local * _port_rate(seat) * machine.network_efficiency)
        per_byte = overlapped(network, (local > 1) / _link_rate(seat))
    slope = passes * (ranks - 1) / ranks * per_byte + (passes == 1) * _own_chunk(seat)
    return _curve(seat, machine.collective_latency + passes * latency, slope / efficiency)


def _reduced_inside(seat: Seat) -> float:
    """Seconds per byte of an all-reduce among this machine's members: a ring, or sums made in the switch."""
    machine, local = seat.machine, seat.local
    ring = 2 * (local - 1) / local / _link_rate(seat)
    if not machine.switch_reduces or local < 3:
        return ring
    return min(ring, (local + 1) / local / (machine.link_bandwidth * machine.switch_efficiency))


def _tree(seat: Seat) -> Curve:
    """All-reduce inside each machine, pipelined with a double binary tree between machines."""
    machine, local, _, machines = seat
    hops = (local - 1) * machine.link_latency + math.ceil(math.log2(machines)) * machine.network_latency
    network = min(machines - 1, 2) / (local * _port_rate(seat) * machine.tree_efficiency)
    return _curve(seat, machine.collective_latency + 2 * hops, overlapped(network, _reduced_inside(seat)))


def _all_to_all(seat: Seat) -> Curve:
    machine, local, ranks, machines = seat
    inside = (local - 1) / ranks / (_link_rate(seat) * machine.all_to_all_efficiency)
    outside = (ranks - local) / ranks / (_port_rate(seat) * machine.network_efficiency * machine.all_to_all_efficiency)
    latency = machine.all_to_all_latency + (machines > 1) * machine.network_latency
    latency += (ranks - local) * machine.relay_latency
    return _curve(seat, latency, overlapped(inside, outside) + _own_chunk(seat))


def _send(seat: Seat) -> Curve:
    machine = seat.machine
    if seat.machines == 1:
        return _curve(seat, machine.all_to_all_latency, 1 / _link_rate(seat))
    latency = machine.all_to_all_latency + machine.network_latency
    return _curve(seat, latency, 1 / (_port_rate(seat) * machine.send_efficiency))
