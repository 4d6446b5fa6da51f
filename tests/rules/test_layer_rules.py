import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from autosolve import CaptureError
from tests.rules.checker import MESHES, check_function, values

# With 4 parts, the sizes here give uneven and empty shards.
CHECKED = MESHES if os.environ.get("AUTOSOLVE_THOROUGH") else ((4,),)
IMAGE, LINE, VOLUME = values(3, 5, 4, 6), values(3, 2, 7), values(2, 3, 4, 3, 4)
INDICES, OFFSETS = torch.tensor([3, 0, 6, 6, 2, 4, 1]), torch.tensor([0, 2, 2, 3, 6])
BAGS = torch.tensor([[0, 6, 2], [4, 4, 4], [2, 4, 1]])
ENDS = torch.tensor([2, 2, 7], dtype=torch.int32)


def constants(*shape, seed=0):
    return values(*shape, seed=seed).detach()


def batch_norm(images, weight, bias, mean, variance, training=True):
    return F.batch_norm(images, mean, variance, weight, bias, training, momentum=0.3)


def norm_operands(images):
    channels = images.shape[1]
    return images, values(channels), values(channels, seed=1), constants(channels, seed=2), constants(channels).exp()


def recurrence(module, *shape):
    module = module.double()
    names = [name for name, _ in module.named_parameters()]

    def run(steps, *weights):
        return torch.func.functional_call(module, dict(zip(names, weights)), (steps,))

    return run, values(*shape), *(values(*weight.shape, seed=seed) for seed, weight in enumerate(module.parameters()))


def ctc(scores, targets, reduction):
    return F.ctc_loss(scores.log_softmax(2), targets, torch.tensor([6, 4, 5]), torch.tensor([2, 0, 1]), 0, reduction)


CASES = {
    "convolution": (partial(F.conv2d, stride=2, padding=1), values(3, 8, 5, 4), values(5, 8, 3, 2), values(5)),
    "grouped convolution": (partial(F.conv1d, groups=3, dilation=2), values(2, 12, 7), values(6, 4, 2), values(6)),
    "depthwise convolution": (partial(F.conv2d, groups=5, padding="same"), IMAGE, values(5, 1, 3, 3)),
    "convolution of a volume": (F.conv3d, VOLUME, values(2, 3, 1, 2, 2)),
    "unbatched convolution": (F.conv1d, values(3, 4), values(2, 3, 4)),
    "channels last": (lambda a, w: F.conv2d(a.permute(0, 3, 1, 2), w), IMAGE, values(3, 6, 2, 2)),
    "transposed convolution": (
        partial(F.conv_transpose2d, stride=2, output_padding=1, groups=2),
        *(values(3, 8, 2, 3), values(8, 3, 3, 2), values(6)),
    ),
    "max pooling": (
        lambda a, b, c: (F.max_pool1d(a, 2), F.max_pool2d(b, 3, 2, 1), F.max_pool3d(c, 2)),
        LINE,
        IMAGE,
        VOLUME,
    ),
    "average pooling": (
        lambda a, b, c: (F.avg_pool1d(a, 2), F.avg_pool2d(b[0], 3, ceil_mode=True), F.avg_pool3d(c, 2)),
        *(LINE, IMAGE, VOLUME),
    ),
    "adaptive pooling": (
        lambda a, b: (
            [f(x, 2) for f, x in [(F.adaptive_avg_pool2d, a), (F.adaptive_max_pool2d, a)]]
            + [f(b, 2) for f in (F.adaptive_avg_pool3d, F.adaptive_max_pool3d)]
        ),
        *(IMAGE, VOLUME),
    ),
    "global pooling": (lambda a: F.adaptive_avg_pool2d(a.permute(0, 3, 1, 2), 1), IMAGE),
    "unpooling": (lambda a: F.max_unpool2d(*F.max_pool2d(a, 2, return_indices=True), 2), IMAGE),
    "interpolation": (
        lambda a: [
            F.interpolate(a, scale_factor=1.5, mode=m) for m in ("nearest", "nearest-exact", "bilinear", "bicubic")
        ],
        IMAGE,
    ),
    "other interpolation": (
        lambda a, b, c: (
            F.interpolate(a, 9, mode="linear", align_corners=True),
            F.interpolate(b, (2, 3), mode="bilinear", antialias=True),
            F.interpolate(c, 5, mode="trilinear"),
        ),
        *(LINE, IMAGE, VOLUME),
    ),
    "pads": (
        lambda *all: [F.pad(a, (1, 2) * (a.dim() - 2), mode) for a in all for mode in ("reflect", "replicate")],
        *(LINE, IMAGE, VOLUME),
    ),
    "pixel shuffle": (lambda a: F.pixel_shuffle(F.pixel_unshuffle(a, 2).exp(), 2), IMAGE),
    "channel shuffle": (lambda a: F.channel_shuffle(a, 2), values(3, 6, 2, 2)),
    "patches": (lambda a: F.fold(F.unfold(a, (2, 3)).sin(), (4, 6), (2, 3)), IMAGE),
    "grid sample": (
        lambda a, theta: F.grid_sample(a, F.affine_grid(theta, [3, 5, 2, 3], False), align_corners=False),
        *(IMAGE, values(3, 2, 3)),
    ),
    "grid sample of a volume": (partial(F.grid_sample, align_corners=True), VOLUME.detach(), values(2, 2, 1, 2, 3)),
    "batch norm": (batch_norm, *norm_operands(IMAGE)),
    "batch norm of vectors": (batch_norm, *norm_operands(values(5, 3))),
    "batch norm in eval": (partial(batch_norm, training=False), *norm_operands(LINE)),
    "bare batch norm": (lambda a: F.batch_norm(a, None, None, training=True), LINE),
    "instance norm": (lambda a, w, b, *running: F.instance_norm(a, *running, w, b), *norm_operands(IMAGE)),
    "instance norm in eval": (
        lambda a, w, b, *running: F.instance_norm(a, *running, w, b, False),
        *norm_operands(LINE),
    ),
    "group norm": (lambda a, w, b: F.group_norm(a, 3, w, b), values(3, 6, 2, 2), values(6), values(6, seed=1)),
    "bare group norm": (lambda a: (F.group_norm(a, 1), F.group_norm(a.transpose(2, 3), 5)), IMAGE),
    "prelu": (lambda a, w, one: (F.prelu(a, w), F.prelu(a, one)), IMAGE, values(5), values(1)),
    "LSTM": recurrence(torch.nn.LSTM(2, 3, 2, bidirectional=True, batch_first=True), 3, 4, 2),
    "projected LSTM": recurrence(torch.nn.LSTM(2, 3, proj_size=2, bias=False), 2, 5, 2),
    "GRU": recurrence(torch.nn.GRU(2, 3, 2), 2, 5, 2),
    "RNN": recurrence(torch.nn.RNN(2, 3, nonlinearity="relu", bidirectional=True), 4, 2),
    "LSTM cell": recurrence(torch.nn.LSTMCell(8, 3), 5, 8),
    "GRU cell": recurrence(torch.nn.GRUCell(8, 3), 5, 8),
    "CTC": (partial(ctc, reduction="mean"), values(6, 3, 4), torch.tensor([[1, 3], [2, 2], [3, 1]])),
    "CTC of joined targets": (partial(ctc, reduction="none"), values(6, 3, 4), torch.tensor([1, 3, 2])),
    "weighted bags": (
        lambda w, s: F.embedding_bag(INDICES, w, OFFSETS, mode="sum", per_sample_weights=s, padding_idx=-1),
        *(values(7, 3), values(7)),
    ),
    "bags with a last offset": (
        lambda w: F.embedding_bag(INDICES, w, torch.tensor([0, 0, 4, 7]), include_last_offset=True),
        values(7, 3),
    ),
}
for mode in ("sum", "mean", "max"):
    CASES[f"ragged bags, {mode}"] = (partial(F.embedding_bag, mode=mode), INDICES, values(7, 3), OFFSETS)
    CASES[f"even bags, {mode}"] = (partial(F.embedding_bag, mode=mode, padding_idx=4), BAGS, values(7, 3))


@pytest.mark.parametrize("case", CASES)
def test_every_strategy_gives_the_whole_result(case):
    operations = check_function(*CASES[case], meshes=CHECKED)
    assert [operation.name for operation in operations if operation.fallback] == []


@pytest.mark.parametrize("case", ["grouped convolution", "transposed convolution", "group norm", "batch norm"])
def test_two_factors_can_be_cut_at_once(case):
    check_function(*CASES[case], meshes=[(2, 2)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_grouped_products(dtype):
    def products(rows, weights):
        return F.grouped_mm(rows, weights, offs=ENDS) * 2

    operands = (values(*shape).detach().to(dtype).requires_grad_() for shape in ((7, 8), (3, 8, 16)))
    operations = check_function(products, *operands, meshes=CHECKED, tolerance=100 * torch.finfo(dtype).eps)
    assert [operation.name for operation in operations if operation.fallback] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ["batch norm", "batch norm in eval", "instance norm", "group norm"])
def test_norms_take_narrow_inputs_with_float32_state(case, dtype):
    function, *operands = CASES[case]
    dtypes = [dtype] + [torch.float32] * 4
    operands = [operand.detach().to(to).requires_grad_(operand.requires_grad) for operand, to in zip(operands, dtypes)]
    check_function(function, *operands, meshes=[(2,)], tolerance=1e-5 if dtype == torch.float32 else 0.05)


def test_a_recurrence_is_one_operator_in_float32_too():
    function, *operands = recurrence(torch.nn.LSTM(2, 3), 50, 3, 2)
    operands = [operand.detach().float().requires_grad_() for operand in operands]
    names = [operation.name for operation in check_function(function, *operands, meshes=[(2,)], tolerance=1e-4)]
    assert [name for name in names if name != "aten.full"] == ["recurrence", "recurrence_backward"]


def test_packed_sequences_are_refused():
    def pack(steps, lengths):
        return torch.nn.utils.rnn.pack_padded_sequence(steps, lengths).data

    with pytest.raises(CaptureError, match=r"(?s)packed sequence.*test_layer_rules.py"):
        check_function(pack, values(3, 2, 2), torch.tensor([3, 1]))
