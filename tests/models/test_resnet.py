import pytest
import torch

from autosolve import InputError
from autosolve.models import RESNETS, ResNetConfig, WideResNet


def parameters_of(config):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in WideResNet(config).parameters())


def test_the_default_is_torchvisions_wide_resnet50_2():
    assert parameters_of(ResNetConfig()) == 68_883_240


@pytest.mark.parametrize(("size", "parameters"), [("250m", 250e6), ("1.3b", 1.3e9), ("2.4b", 2.4e9)])
def test_presets_are_as_large_as_their_names(size, parameters):
    assert parameters_of(RESNETS[f"wideresnet-{size}"]) == pytest.approx(parameters, rel=0.04)


def test_the_loss_is_the_cross_entropy_of_the_logits():
    model = WideResNet(ResNetConfig(depths=(1, 2), width=3, stem=2, classes=5))
    images, labels = torch.randn(2, 3, 17, 9), torch.tensor([4, 0])
    expected = torch.nn.functional.cross_entropy(model(images)["logits"], labels)
    torch.testing.assert_close(model(images, labels)["loss"], expected)


@pytest.mark.parametrize("change", [{"depths": ()}, {"depths": 3}, {"depths": (2, 0)}, {"width": 1.5}], ids=str)
def test_bad_sizes_are_refused(change):
    with pytest.raises(InputError, match=f"{next(iter(change))} must be"):
        ResNetConfig(**change)
