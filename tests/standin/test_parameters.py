"""Loss scaling, clipping and edits of parameters on stand-in GPUs, also where the shards lie in host memory."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import Replicate

import autosolve
from autosolve.runtime.replicas import equalize_replicas
from autosolve.torch_internals import local_of
from tests.standin.device import A100
from tests.standin.job import distance, never_waiting, start
from tests.standin.test_steps import RECIPES, Stack


def train(name, fused=None):
    device = start(A100)
    torch.manual_seed(0)
    plain, x = Stack(), torch.randn(8, 8)
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.AdamW(own.parameters(), lr=0.1, fused=fused) for own in (model, plain)]
    for own, optimizer in zip((model, plain), optimizers):
        own(x)["loss"].backward()
        optimizer.step()
    autosolve.parallelize(model, (x,), cluster="2xA100", recipe=RECIPES[name])
    scalers = [torch.amp.GradScaler(kind, init_scale=8.0) for kind in (device.type, "cpu")]
    for overflows in (False, True, False):
        for optimizer in optimizers:
            optimizer.zero_grad()
        autosolve.forward_backward(model, (x.to(device),), scale=scalers[0].scale(torch.ones((), device=device)))
        scalers[1].scale(plain(x)["loss"]).backward()
        norms = []
        for own, optimizer, scaler in zip((model, plain), optimizers, scalers):
            if overflows and (weight := own.blocks[3][0].weight) is not None:
                weight.grad[7, 7] = math.inf
            with never_waiting(may_wait=name == "offload"):
                scaler.unscale_(optimizer)
                norms.append(nn.utils.clip_grad_norm_(own.parameters(), 0.1))
            scaler.step(optimizer)
            scaler.update()
        assert norms[0].item() == pytest.approx(norms[1].item(), rel=1e-4)
    assert scalers[0].get_scale() == 4
    for own in (model, plain):
        if (weight := own.blocks[0][0].weight) is not None:
            weight.data = torch.eye(8)
            weight.data[5:].mul_(0.25)
            assert weight.sum().item() == (weight.full_tensor() if own is model else weight).trace().item() == 5.75
    with autosolve.gathered(model):
        for own in (model, plain):
            own.blocks[1][0].bias.data.add_(1)
    assert {one.device.type for one in model.parameters()} == {"cpu" if name == "offload" else device.type}
    state = get_model_state_dict(copy.deepcopy(model), options=StateDictOptions(full_state_dict=True))
    assert distance(list(state.values()), list(plain.parameters())) < 1e-4


@pytest.mark.parametrize("name", RECIPES)
def test_scaling_clipping_and_edits_keep_to_the_right_devices(gpus, name):
    gpus(2).run(train, name)


def test_a_fused_optimizer_on_the_host_gets_the_scale_there(gpus):
    gpus(2).run(train, "offload", fused=True)


def equalize(offload):
    device, x = start(A100), torch.randn(8, 8)
    options = {"recipe": autosolve.Recipe(tp=2, offload=offload), "pins": {"*.bias": [Replicate()]}}
    model = autosolve.parallelize(Stack(), (x,), cluster="2xA100", **options)
    shard = local_of(model.blocks[0][0].bias).data.fill_(dist.get_rank() + 1)
    equalize_replicas(model.parameters(), device)
    assert shard.tolist() == [1] * 8


@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_replicas_are_compared_and_sent_on_the_device(gpus, offload):
    gpus(2).run(equalize, offload)
