import math
import re
from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import autosolve
from autosolve.models import Decoder, preset
from autosolve.space import formulation

R = Replicate()


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def decoder(batch=8, seq=1024, **changes):
    sizes = {"layers": 2, "hidden": 1024, "heads": 8, "kv_heads": 8, "ffn": 4096, "vocab": 8192}
    with torch.device("meta"):
        return Decoder(preset("llama3-8b", **sizes | changes)), (meta(batch, seq, dtype=torch.long),) * 2


def kinds(plan):
    return Counter(collective.kind for collective in plan.collectives)


class TwoProducts(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product = product
        self.up, self.down = nn.Parameter(meta(2048, 8192)), nn.Parameter(meta(8192, 2048))

    def forward(self, x):
        return self.product(self.product(x, self.up).relu(), self.down).square().mean()


@pytest.mark.parametrize(
    "pins", [None, {"x": [Shard(0), Shard(1)], "up": [R, R], "down": [R, R]}], ids=["free", "pinned"]
)
def test_view_mm_view_gets_the_plan_of_the_einsum(pins):
    def by_views(x, weight):
        return (x.view(-1, x.shape[-1]) @ weight).view(*x.shape[:-1], -1)

    viewed, summed = (
        autosolve.plan(TwoProducts(product), (meta(2, 2048, 2048),), cluster="16xH100", pins=pins, gap=0)
        for product in (by_views, lambda x, weight: torch.einsum("bsd,df->bsf", x, weight))
    )
    assert viewed.placements == summed.placements
    assert viewed.collectives == summed.collectives
    assert viewed.cost == pytest.approx(summed.cost, rel=1e-9)
    if pins:  # the sequence stays split through the merged dimension, so only the weights' gradients and the loss move
        assert sum(collective.bytes for collective in viewed.collectives) < 2 * 2 * 2048 * 8192 * 4


@pytest.mark.parametrize("efficiency", [0.25, 1.0])
def test_gathering_along_a_later_dimension_costs_one_more_copy(efficiency):
    first, later = (
        autosolve.plan(
            nn.Identity(),
            (meta(4096, 4096),),
            cluster="8xH100",
            mesh=(8,),
            optimizer=None,
            pins={"input": [Shard(dim)], "output": [R]},
            copy_efficiency=efficiency,
        )
        for dim in (0, 1)
    )
    assert kinds(first) == kinds(later) == {"all_gather": 1}
    assert later.cost - first.cost == pytest.approx(2 * 4096 * 4096 * 4 / (3.35e12 * efficiency))


def test_activations_count_against_the_limit():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    inputs = (meta(2**18, 64),)
    alone = autosolve.plan(model, inputs, cluster="1xH100")
    assert alone.peak_memory > 2 * 2**18 * 256 * 4
    assert (
        autosolve.plan(model, inputs, cluster="8xH100", memory=alone.peak_memory // 4).peak_memory
        <= alone.peak_memory // 4
    )
    with pytest.raises(autosolve.InfeasibleError, match=r"(?s)No plan fits in 16.0 MiB.*activations"):
        autosolve.plan(model, inputs, cluster="8xH100", memory="16MiB")


def test_the_smallest_size_that_the_error_gives_is_enough_and_little_less_is_not():
    with torch.device("meta"):
        blocks = (nn.Sequential(nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()) for _ in range(5))
        model = nn.Sequential(nn.Conv2d(3, 128, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))

    def within(memory):
        return autosolve.plan(model, (meta(32, 3, 64, 64),), cluster="4xA100", memory=memory, gap=0.01)

    with pytest.raises(autosolve.InfeasibleError) as caught:
        within(1000)
    smallest = within(re.search(r"smallest needs (.*?),", str(caught.value))[1]).peak_memory
    with pytest.raises(autosolve.InfeasibleError):
        within(int(0.97 * smallest))


def test_a_pin_that_makes_the_limit_impossible_is_named():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8192, 8192, bias=False), nn.Linear(8192, 8, bias=False))
    options = {"cluster": "8xH100", "mesh": (8,), "memory": "512MiB"}
    assert autosolve.plan(model, (meta(8, 8192),), **options).peak_memory <= 2**29
    with pytest.raises(autosolve.InfeasibleError, match=r'(?s)MiB more.*The pin "0.weight" costs 1.\d GiB'):
        autosolve.plan(model, (meta(8, 8192),), pins={"0.weight": [R], "1.weight": [Shard(1)]}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pins": {"0.wieght": [R]}}, 'nearest are "0.weight"'),
        ({"pins": {"0.weight": [R, R]}}, "2 placements, but the mesh has 1"),
        ({"pins": {"0.*": [Shard(1)]}}, r'dimension 1 of "0.bias", whose shape is \[4\]'),
        ({"pins": {"0.weight": [Partial()]}}, "cannot be pinned"),
        ({"pins": {"0.weight": [R], "*.weight": [Shard(0)]}}, "disagree"),
        ({"pins": [R]}, "must map names"),
        ({"mesh": (4, 4)}, "16 devices, but the cluster has 8"),
        ({"mesh": (8, 0)}, "sizes above 0"),
        ({"mesh": (2,) * 6, "cluster": "64xH100"}, "limit is 5"),
        ({"cluster": "8xH101"}, "H100"),
        ({"memory": "lots"}, "memory"),
        ({"precision": "fp8"}, "bf16"),
        ({"optimizer": "lion"}, "adamw"),
        ({"gap": -1}, "gap"),
        ({"time_limit": 0}, "time_limit"),
        ({"copy_efficiency": 2}, "copy_efficiency"),
        ({"solver": "abacus"}, "abacus"),
    ],
)
def test_bad_options_are_explained_and_do_no_harm(options, message):
    model, good = nn.Sequential(nn.Linear(4, 4)), {"cluster": "8xH100", "mesh": (8,)}
    with pytest.raises(autosolve.InputError, match=message):
        autosolve.plan(model, (torch.ones(2, 4),), **good | options)
    model(torch.ones(2, 4)).sum().backward()
    assert autosolve.plan(model, (torch.ones(2, 4),), **good).cost > 0


def test_too_many_strategies_are_refused_before_they_are_listed():
    with pytest.raises(autosolve.InputError, match=r"can be split in [\d,]+ ways.*pin"):
        autosolve.plan(nn.Tanh(), (meta(*[4] * 8),), cluster="32xH100", mesh=(2,) * 5)


@pytest.mark.parametrize(("limit", "message"), [("MAX_PAIRS", "pairs of choices"), ("MAX_GROUPS", "not repeats")])
def test_too_large_a_problem_is_refused_before_its_tables_are_made(monkeypatch, limit, message):
    monkeypatch.setattr(formulation, limit, 10)
    monkeypatch.delattr(formulation.Router, "table")
    with pytest.raises(autosolve.InputError, match=message):
        autosolve.plan(*decoder(), cluster="16xH100")


def test_data_parallelism_sends_only_gradients_and_in_the_dtype_asked_for():
    model, inputs = decoder(batch=32)
    plan = autosolve.plan(model, inputs, cluster="8xH100", precision="bf16", recipe=autosolve.Recipe(zero=0))
    assert set(kinds(plan)) == {"all_reduce"}
    assert sum(c.bytes for c in plan.collectives) == pytest.approx(
        4 * sum(p.numel() for p in model.parameters()), abs=16
    )
    assert plan.stages[0].samples == (4,) * 8


def test_tensor_parallelism_with_a_split_vocabulary_moves_no_weight_and_no_logits():
    model, inputs = decoder(batch=1, seq=256, hidden=4096, ffn=16384, vocab=65536)
    cluster = '[[nodes]]\ndevice = "H100"\neager_latency = 0'  # gathered logits would save a usual host some launches
    plan = autosolve.plan(model, inputs, cluster=cluster, mesh=(8,), precision="bf16")
    columns = ["embedding", "lm_head", "layers.0.attention.q", "layers.0.mlp.up"]
    assert {plan.placements[f"{name}.weight"] for name in columns[1:]} == {(Shard(0),)}
    assert (
        plan.placements["layers.0.mlp.down.weight"] == plan.placements["layers.0.attention.out.weight"] == (Shard(1),)
    )
    assert max(collective.bytes for collective in plan.collectives) <= 256 * 4096 * 2


def test_blocks_share_choices_unless_their_pins_differ():
    def variables(layers, **options):
        return autosolve.plan(*decoder(layers=layers), cluster="2xH100", **options)._details.solver["nodes"]

    assert variables(3) == variables(9) < variables(3, pins={"layers.1.mlp.up.weight": [R, Shard(1)]})


def test_a_plan_describes_itself_on_one_screen():
    model, inputs = decoder(layers=12)
    plan = autosolve.plan(model, inputs, cluster="16xH100", mesh={"dp": 2, "tp": 8}, precision="bf16")
    matrices = sum(p.numel() for name, p in model.named_parameters() if p.dim() == 2 and "embedding" not in name)
    assert plan.flops == pytest.approx(6 * 8192 * matrices + 12 * 6 * 8 * 1024**3)
    assert 0 < plan.bound <= plan.cost and plan.gap <= 1e-3 and not plan.fallbacks
    assert plan.mesh == {"dp": 2, "tp": 8} and math.isfinite(plan.step_time)
    lines = str(plan).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 110
    assert sum("mlp.up.weight (x12)" in line for line in lines) == 1
    assert autosolve.plan(model, inputs, cluster="16xH100", mesh={"dp": 2, "tp": 8}, precision="bf16") == plan


def test_inference_has_no_backward_and_no_optimizer():
    training, inference = (autosolve.plan(*decoder(), cluster="1xH100", optimizer=name) for name in ("adamw", None))
    assert training.flops == pytest.approx(3 * inference.flops)
    assert inference._details.bytes["optimizer"] == inference._details.bytes["gradients"] == 0


def test_training_16_bit_weights_warns():
    with pytest.warns(UserWarning, match="16 bits"):
        autosolve.plan(nn.Linear(4, 4).bfloat16(), (torch.ones(4).bfloat16(),), cluster="1xH100")
