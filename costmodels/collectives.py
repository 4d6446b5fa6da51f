"""Seconds of a collective as a function of its size, for each algorithm that could run it."""

import math
from typing import NamedTuple

from costmodels.hardware import Machine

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
        ring = _ring(seat, passes=2)
        return ring, _tree(seat) if seat.machines > 1 else _in_switch(seat) or ring
    only = _all_to_all(seat) if kind == "all_to_all" else _send(seat) if kind == "send" else _ring(seat, passes=1)
    return only, only


def _curve(latency: float, ramp: float, slope: float) -> Curve:
    return Curve(latency, math.sqrt(ramp * slope), slope)


def _link_rate(machine: Machine, local: int) -> float:
    if local < 2:
        return math.inf
    efficiency = (
        machine.pair_efficiency if local < 3 else machine.quad_efficiency if local < 6 else machine.link_efficiency
    )
    return machine.link_bandwidth * efficiency


def _network_rate(seat: Seat) -> float:
    if seat.machines == 1:
        return math.inf
    return seat.machine.network_bandwidth * seat.local / seat.machine.devices


def _ring(seat: Seat, passes: int) -> Curve:
    machine, local, ranks, machines = seat
    latency = (ranks - machines) * machine.link_latency + (machines - 1) * machine.network_latency
    rate = min(_link_rate(machine, local), _network_rate(seat) * machine.network_efficiency)
    return _curve(machine.collective_latency + passes * latency, machine.link_ramp, passes * (ranks - 1) / ranks / rate)


def _in_switch(seat: Seat) -> Curve | None:
    return None


def _tree(seat: Seat) -> Curve:
    return _ring(seat, 2)


def _all_to_all(seat: Seat) -> Curve:
    machine, local, ranks, machines = seat
    slope = max((local - 1) / ranks / _link_rate(machine, local), (ranks - local) / ranks * local / _network_rate(seat))
    return _curve(machine.all_to_all_latency + (machines > 1) * machine.network_latency, machine.link_ramp, slope)


def _send(seat: Seat) -> Curve:
    machine = seat.machine
    rate = min(_link_rate(machine, seat.local), _network_rate(seat) / seat.local * machine.send_efficiency)
    return _curve(machine.all_to_all_latency, machine.link_ramp, 1 / rate)
