"""The ILP prices what the program does: any choices cost what their program takes when nothing overlaps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from autosolve import solver
from autosolve.intra_op.ilp import formulate, overlap_model
from autosolve.intra_op.programs import build_plan
from autosolve.space.dataflow import MicroBatching
from autosolve.space.overlap import OverlapPricing
from autosolve.space.recomputation import block_names
from tests.stages import decoder, stack, stage_of

NOTHING_HIDDEN = OverlapPricing(exposed_fraction=1.0, charge=0.0, overlaps={})


def convolutions():
    with torch.device("meta"):
        layers = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(32 * 28 * 28, 10)), (torch.empty(12, 3, 32, 32),)


def device_seconds(simulation):
    return simulation.step_time - simulation.launch_delay


CASES = {
    "uneven products": (lambda: stack(6, 256, 1000, 512, rows=100), {"cluster": "6xH100", "mesh": (2, 3)}, None),
    "decoder": (lambda: decoder(4), {"cluster": "4xH100", "mesh": (2, 2)}, None),
    "recomputed bf16 decoder": (lambda: decoder(4), {"cluster": "4xH100", "mesh": (2, 2), "precision": "bf16"}, "full"),
    "convolutions": (convolutions, {"cluster": "4xH100", "mesh": (4,)}, None),
}


@pytest.mark.parametrize("name", CASES)
def test_the_objective_is_the_time_of_the_emitted_program(name):
    build, options, mode = CASES[name]
    spec, budget = stage_of(build(), accumulation=False, **options)
    recomputed = dict.fromkeys(block_names(spec.dataflow.blocks).values(), mode) if mode else {}
    ilp = formulate(spec, budget, recomputed, NOTHING_HIDDEN)
    problem = ilp.formulation.problem(None)

    best = solver.solve(problem)
    plan = build_plan(ilp, budget, best, 0)
    simulation, program = plan.simulation, plan.program
    assert best.cost == pytest.approx(device_seconds(simulation), rel=1e-4)
    # The ILP gives every result new memory, also the one that overwrites its operand at the peak.
    overwritten = {0, *(program.registers[compute.outputs[0]].bytes for compute in program.overwrites)}
    assert any(best.peak == pytest.approx(simulation.peak_memory + size, rel=0.05) for size in overwritten)

    for seed in range(4):
        picks = solver.sample(problem, np.random.default_rng(seed))
        cost, peak = solver.evaluate(problem, picks)
        seconds = device_seconds(build_plan(ilp, budget, solver.Solution(picks, cost, 0.0, peak), 0).simulation)
        # A program skips the way back to a layout that it still has, and copies a result that is not its own.
        assert 0.94 * cost < seconds < 1.003 * cost
        assert seconds > device_seconds(simulation)


@pytest.mark.parametrize("num_micro_batches, launch_price", [(1, 0.0), (4, 0.0), (4, 1e-4)])
def test_a_repriced_formulation_equals_a_new_one(num_micro_batches, launch_price):
    spec, budget = stage_of(decoder(4), cluster="4xH100", mesh=(2, 2), precision="bf16")
    spec, overlap = replace(spec, micro_batching=MicroBatching(num_micro_batches)), overlap_model(spec)
    first = formulate(spec, budget, {}, overlap.pricing(0.04, charge=1e-5)).formulation
    before = first.problem(None)
    repriced = first.repriced(pricing := overlap.pricing(0.8, launch_price=launch_price)).problem(None)
    fresh = formulate(spec, budget, {}, pricing).formulation.problem(None)
    for seed in range(4):
        picks = solver.sample(fresh, np.random.default_rng(seed))
        assert solver.evaluate(repriced, picks) == solver.evaluate(fresh, picks) != solver.evaluate(before, picks)
        assert solver.evaluate(first.problem(None), picks) == solver.evaluate(before, picks)
