from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from autosolve.models import RESNETS, ResNetConfig, WideResNet
from tests.parity import check_model
from tests.zoo.grid import bytes_beyond_gradients, data_parallel_plan, grid, stirred

TINY = {
    "vit": {
        "hidden_size": 12,
        "num_attention_heads": 3,
        "num_hidden_layers": 2,
        "intermediate_size": 14,
        "patch_size": 8,
    },
    "resnet": {"embedding_size": 5, "hidden_sizes": [12], "depths": [3]},
    "convnext": {"num_stages": 2, "hidden_sizes": [5, 6], "depths": [2, 1], "patch_size": 2},
    "swin": {"embed_dim": 6, "depths": [2, 1], "num_heads": [2, 3], "window_size": 2, "drop_path_rate": 0.0},
}


class UNet(nn.Module):
    def __init__(self, widths, classes):
        super().__init__()

        def block(source, target):
            first = nn.Conv2d(source, target, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, target), nn.SiLU()
            return nn.Sequential(*first, nn.Conv2d(target, target, 3, padding=1), nn.BatchNorm2d(target), nn.ReLU(True))

        self.down = nn.ModuleList(map(block, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(deep, wide, 2, 2) for wide, deep in pairwise(widths))
        self.up = nn.ModuleList(block(2 * width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, images, labels):
        skips = [self.down[0](F.avg_pool2d(images, 2))]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow[::-1], self.up[::-1]):
            x = block(torch.cat([skips.pop(), grow(x)], 1))
        return {"loss": F.cross_entropy(F.interpolate(self.head(x), scale_factor=2, mode="bilinear"), labels)}


def model_of(name, tiny):
    if name == "wide resnet":
        return WideResNet(ResNetConfig(depths=(3,), width=5, stem=2, classes=7) if tiny else RESNETS["wideresnet-250m"])
    if name == "u-net":
        return UNet([4, 6, 8] if tiny else [64, 128, 256, 512, 1024], 7)
    sizes = TINY[name] | {"image_size": 16} if tiny else {}
    config = transformers.AutoConfig.for_model(name, num_labels=7, **sizes)
    return transformers.AutoModelForImageClassification.from_config(config)


def example(name, tiny=True):
    model, (batch, side) = model_of(name, tiny).train(), (3, 16) if tiny else (256, 224)
    images, labels = (
        torch.randn(batch, 3, side, side),
        torch.randint(7, (batch, side, side) if name == "u-net" else (batch,)),
    )
    labels[1] = -100
    return stirred(model) if tiny else model, (images.double() if tiny else images,), {"labels": labels}


MODELS = [*TINY, "wide resnet", "u-net"]


@pytest.mark.parametrize(("name", "mesh", "seeds"), list(grid(MODELS)))
def test_solved_and_random_plans_match_one_process(ranks, name, mesh, seeds):
    ranks(torch.Size(mesh).numel()).run(check_model, partial(example, name), mesh, seeds, gap=0.05)


@pytest.mark.parametrize("name", MODELS)
def test_at_full_size_data_parallelism_moves_no_activations(name):
    with torch.device("meta"):
        model, args, kwargs = example(name, tiny=False)
    plan = data_parallel_plan(model, args, kwargs)
    assert plan.fallbacks == []
    assert bytes_beyond_gradients(plan, model) < args[0].nbytes / 10
