import itertools

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard

import autosolve
from autosolve import Recipe
from autosolve.models import Decoder, preset
from autosolve.report.comparison import comparison_text
from autosolve.suites.live_memory import peak_of_a_step
from tests.parity import check_model
from tests.planner.test_planning import decoder, kinds
from tests.zoo.test_decoders import FLOAT32, gpt2, llama


def by(recipe, **options):
    return autosolve.plan(*decoder(layers=4), cluster="8xH100", precision="bf16", recipe=recipe, **options)


def sent(plan, kind):
    return sum(collective.bytes for collective in plan.collectives if collective.kind == kind)


def test_zero_stages_hold_and_gather_parameters_as_named():
    plain, kept, regathered = (by(Recipe(zero=zero)) for zero in (0, 2, 3))
    weight = "layers.1.mlp.up.weight"
    assert plain.placements[weight] == (Replicate(),) and isinstance(kept.placements[weight][0], Shard)
    assert set(kinds(kept)) == {"all_gather", "reduce_scatter", "all_reduce"}
    assert sent(regathered, "all_gather") > 1.8 * sent(kept, "all_gather")
    assert plain.peak_memory > kept.peak_memory > regathered.peak_memory
    assert regathered.recipe == Recipe(dp=8, tp=1, pp=1, cp=1, zero=3, sequence_parallel=False, recompute="none")
    assert "ZeRO-3 over dp" in str(regathered) and regathered.stages[0].samples == (1,) * 8


def test_each_axis_splits_what_its_name_says():
    plan = by(Recipe(cp=2, tp=2, zero=0), gap=0.01)
    assert plan.mesh == {"dp": 2, "cp": 2, "tp": 2}
    assert {op.shapes[0] for op in plan.operators if op.name == "attention"} == {(4, 4, 512, 128)}
    assert all(isinstance(plan.placements[name][2], Shard) for name in plan.placements if "mlp." in name)
    assert "data parallel over dp, context parallel over cp, tensor parallel over tp" in " ".join(str(plan).split())


def test_sequence_parallelism_can_be_forbidden():
    def norm_rows(allowed):
        plan = autosolve.plan(
            *decoder(batch=1, seq=65536), cluster="8xA100", recipe=Recipe(tp=8, sequence_parallel=allowed)
        )
        return {op.shapes[0][:2] for op in plan.operators if op.name == "rms_norm"}

    assert norm_rows(False) == {(1, 65536)} and (1, 8192) in norm_rows(True)


def test_recomputing_more_takes_longer_and_holds_less():
    plans = [by(Recipe(zero=3, recompute=how)) for how in ("none", 0.5, "full")]
    assert all(a.step_time < b.step_time and a.peak_memory > b.peak_memory for a, b in itertools.pairwise(plans))
    assert len({plan.flops for plan in plans}) == 1 and "2 of 4 blocks recomputed" in str(plans[1])
    solved = by(Recipe(zero=3), memory=plans[1].peak_memory, accumulation=False)
    assert solved.recipe.recompute in (0.25, 0.5) and solved.step_time <= 1.01 * plans[1].step_time
    selective = by(Recipe(zero=3, recompute="selective"))
    assert [sum(op.name == name for op in selective.operators) for name in ("attention", "aten.mm")] == [8, 3 * 29]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tp": 3}, "makes 6 devices, but the cluster has 8"),
        ({"dp": 2, "tp": 2}, "makes 4 devices"),
        ({"tp": 0}, "tp is 0"),
        ({"zero": 4}, "0 to 3"),
        ({"recompute": "most"}, "selective"),
        ({"interleave": 2}, "needs a pipeline"),
    ],
)
def test_a_bad_recipe_is_explained(fields, message):
    with pytest.raises(autosolve.InputError, match=message):
        by(Recipe(**fields))


def test_a_recipe_needs_a_batch_to_split():
    with pytest.raises(autosolve.InputError, match=r"dp=8.*batch is 4"):
        autosolve.plan(*decoder(batch=4), cluster="8xH100", recipe=Recipe())


def test_the_solved_plan_is_no_slower_than_the_recipes():
    model, inputs = decoder(batch=4)
    options = {"cluster": "4xH100", "precision": "bf16"}
    solved = autosolve.plan(model, inputs, mesh=(2, 2), time_limit=600, **options)
    others = solved._origin.comparison()
    assert len(others.fitting) == 7 and solved.step_time <= 1.01 * others.fitting[0].step_time
    assert "--dp 2 --tp 2 --zero 3" in comparison_text(solved, others)
    assert "A real step is likely to take 0." in comparison_text(solved, others)


def test_plans_get_slower_as_the_limit_falls_until_none_fits():
    def within(limit):
        return autosolve.plan(*decoder(layers=6, batch=32), cluster="4xH100", precision="bf16", memory=limit, gap=0.003)

    plans = [within(None)]
    with pytest.raises(autosolve.InfeasibleError, match="the smallest needs"):
        while True:
            plans.append(within(limit := int(0.65 * plans[-1].peak_memory)))
            assert plans[-1].peak_memory <= limit and plans[-1].step_time > 0.995 * plans[-2].step_time
    assert len(plans) >= 3 and "recomputed" in str(plans[-1])


@pytest.mark.parametrize(
    ("build", "recipe"),
    [(llama, Recipe(tp=2, zero=3, recompute="full")), (gpt2, Recipe(cp=2, zero=1, recompute="selective"))],
    ids=["llama", "gpt2"],
)
def test_recipes_train_to_the_same_gradients(ranks, build, recipe):
    ranks(4).run(check_model, build, None, tolerance=FLOAT32, recipe=recipe, gap=0.05)


def _predicted_and_measured(share):
    torch.manual_seed(0)
    model = Decoder(preset("tiny-llama", layers=4, hidden=128))
    inputs = (torch.randint(0, 257, (8, 128)),) * 2
    limit = int(share * autosolve.plan(model, inputs, gap=0.01).peak_memory)
    autosolve.parallelize(model, inputs, memory=limit, gap=0.01)
    return limit, autosolve.plan_of(model).peak_memory, peak_of_a_step(model, inputs, {})


@pytest.mark.parametrize("share", [1.0, 0.5])
def test_the_predicted_peak_is_the_peak_of_live_tensors(ranks, share):
    limit, predicted, measured = map(max, zip(*ranks(2).run(_predicted_and_measured, share)))
    assert predicted <= limit and measured == pytest.approx(predicted, rel=0.05)
