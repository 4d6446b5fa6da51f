"""The order in which the stages of a pipeline take their turns: 1F1B, interleaved if a stage has several chunks."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from autosolve.space.dataflow import Phase


class Turn(NamedTuple):
    micro_batch: int
    phase: Phase


def dealt(shares: Sequence[int], count: int) -> list[int]:
    """The replica that takes each micro-batch. Any stretch of them is divided in about the ratio of `shares`."""
    due = [(0.5 / share, replica, 0) for replica, share in enumerate(shares) if share]
    heapq.heapify(due)
    replicas = []
    for _ in range(count):
        _, replica, taken = due[0]
        replicas.append(replica)
        heapq.heapreplace(due, ((taken + 1.5) / shares[replica], replica, taken + 1))
    return replicas


def schedule(widths: Sequence[int], interleave: int, count: int, training: bool = True) -> list[Turn]:
    """All turns of all stages, in an order in which they could run one after another.

    Ranks that each keep to that order, in their work and in their messages, cannot wait for each other in a circle.
    A stage's width is how many micro-batches it takes to keep all of its replicas at work.
    """
    stages = len(widths)
    last = stages * interleave - 1
    # Micro-batches go through each chunk in groups, one micro-batch for each stage.
    groups = [range(first, min(first + stages, count)) for first in range(0, count, stages)]
    forward = [(micro, lap) for group in groups for lap in range(interleave) for micro in group]
    backward = [(micro, interleave - 1 - lap) for micro, lap in forward] if training else []
    if interleave == 1:
        depth = [sum(widths[stage:]) for stage in range(stages - 1)] + [1]
    else:
        depth = [(2 * (stages - stage) - 1 + (interleave - 1) * stages) * max(widths) for stage in range(stages)]
    started, ended = [0] * stages, [0] * stages
    done: set[Turn] = set()

    def next_turn(stage: int, is_stuck: bool) -> Turn | None:
        has_room = is_stuck or not training or started[stage] - ended[stage] < depth[stage]
        if started[stage] < len(forward) and has_room:
            micro, lap = forward[started[stage]]
            chunk = lap * stages + stage
            if chunk == 0 or Turn(micro, Phase(chunk - 1, False)) in done:
                return Turn(micro, Phase(chunk, False))
            if not is_stuck:
                return None
        if ended[stage] < len(backward):
            micro, lap = backward[ended[stage]]
            chunk = lap * stages + stage
            if Turn(micro, Phase(min(chunk + 1, last), chunk < last)) in done:
                return Turn(micro, Phase(chunk, True))
        return None

    order: list[Turn] = []
    while len(order) < stages * (len(forward) + len(backward)):
        ready = list(filter(None, (next_turn(stage, False) for stage in range(stages))))
        # A last group that is not full can leave every stage waiting, and then one goes out of turn.
        for turn in ready or [next(filter(None, (next_turn(stage, True) for stage in range(stages))))]:
            (ended if turn.phase.backward else started)[turn.phase.chunk % stages] += 1
            done.add(turn)
            order.append(turn)
    return order


def in_flight(turns: Sequence[Turn]) -> int:
    """The most forward turns that wait for their backward at once."""
    waiting = most = 0
    for turn in (turn for turn in turns if turn.phase.chunk >= 0):
        waiting += -1 if turn.phase.backward else 1
        most = max(most, waiting)
    return most if waiting == 0 else 1
