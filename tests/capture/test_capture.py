import contextlib
import functools
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import autosolve
from autosolve import torch_internals
from autosolve.capture import Precision, capture
from tests.rules.checker import Function, check_function, values
from tests.zoo.test_decoders import llama


def graph_of(model, *args, **kwargs):
    return capture(model, args, kwargs, Precision(), training=True)


def calls_of(graph):
    return [node for node in graph.graph.nodes if "call" in node.meta]


def test_the_graph_is_joint_and_every_node_has_its_module():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
        graph = graph_of(model, torch.empty(3, 4))
    assert isinstance(graph.graph, fx.Graph)
    graph.graph.lint()
    assert {source.name for source in graph.gradients} == {"0.weight", "0.bias", "2.weight", "2.bias"}
    modules = {node.meta["call"].name: node.meta["scope"].path for node in calls_of(graph)}
    assert modules["aten.gelu"] == modules["aten.gelu_backward"] == "1"


def test_changes_in_place_and_through_views_become_pure():
    def function(x):
        y = x * 2
        y[1:, 0] += x[0, 1]
        y.t()[2].mul_(3)
        return y.unsqueeze_(0).relu_()

    check_function(function, values(4, 3), meshes=[(3,)])


def test_a_custom_autograd_function_keeps_its_own_backward():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -2 * gradient

    def function(x):
        with torch.no_grad():
            scale = x.exp()
        return Reverse.apply(x) * scale

    check_function(function, values(4, 3), meshes=[])


@pytest.mark.parametrize(
    "read",
    [lambda t: t.sum().item(), lambda t: t.tolist()[2], lambda t: t.numpy()[1], lambda t: len(t.nonzero())],
    ids=["item", "tolist", "numpy", "nonzero"],
)
def test_a_constant_may_be_read_but_data_may_not(read):
    check_function(lambda x: x * float(read(torch.arange(len(x)))), values(4), meshes=[])
    with pytest.raises(autosolve.CaptureError, match=r"(?s)reads the values.*test_capture\.py:\d+"):
        graph_of(Function(lambda x: x * float(read(x.detach()))), values(4))


def test_a_branch_on_data_names_the_module_and_the_line():
    class Branch(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with pytest.raises(autosolve.CaptureError, match=r'(?s)module "1".*return x if x.sum\(\) > 0'):
        graph_of(nn.Sequential(nn.Linear(3, 3), Branch()), torch.ones(3))


def test_layer_drop_is_captured_only_at_a_rate_that_leaves_no_doubt():
    check_function(lambda x: x if torch.rand([]) < 0.0 else 2 * x, values(3), meshes=[])
    with pytest.raises(autosolve.CaptureError, match="reads the values"):
        graph_of(Function(lambda x: x if torch.rand([]) < 0.1 else 2 * x), values(3))


def test_a_draw_from_python_is_refused_and_undone():
    state = random.getstate()
    with pytest.raises(autosolve.CaptureError, match="random generator"):
        graph_of(Function(lambda x: x * random.random()), values(3))
    assert random.getstate() == state


def test_a_padding_mask_takes_the_general_path_and_says_so():
    model, args, kwargs = llama()
    assert not graph_of(model, *args, **kwargs).notes
    model, args, kwargs = llama(padded=True)
    assert "general path" in graph_of(model, *args, **kwargs).notes[0]
    assert not torch.compiler.is_compiling()


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_users_checkpoint_draws_one_mask(reentrant, monkeypatch):
    def function(x):
        return torch.utils.checkpoint.checkpoint(lambda y: F.dropout(y.sin(), 0.5), x, use_reentrant=reentrant)

    assert sum(node.meta["call"].random for node in calls_of(graph_of(Function(function), values(3)))) == 1
    monkeypatch.setattr(torch_internals, "checkpoint_only_calls", lambda _: contextlib.nullcontext())
    with pytest.raises(autosolve.CaptureError, match="checkpoint"):
        graph_of(Function(function), values(3))


def test_capture_leaves_the_model_and_torch_as_they_were():
    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.history, self.calls = nn.Linear(3, 3), [], 0
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, fail):
            self.last = y = F.dropout(self.linear(x))
            self.history.append(y)
            self.calls += 1
            self.total += y.detach()
            return y.no_such_method() if fail else y

    model = Busy()
    weight, attributes, state = model.linear.weight, set(vars(model)), torch.get_rng_state()
    with pytest.raises(autosolve.CaptureError, match="no_such_method"):
        graph_of(model, torch.ones(3), True)
    assert [source.name for source in graph_of(model, torch.ones(3), False).updates] == ["total"]
    assert model.linear.weight is weight and set(vars(model)) == attributes and not model.linear._forward_hooks
    assert (model.history, model.calls, model.total.tolist()) == ([], 0, [0, 0, 0])
    assert torch.equal(torch.get_rng_state(), state)
    model(torch.ones(3), False).sum().backward()
    assert weight.grad is not None


def test_what_would_be_silently_wrong_is_refused():
    with pytest.raises(autosolve.CaptureError, match="seeds torch"):
        graph_of(Function(lambda x: torch.manual_seed(3) and x * torch.rand(3)), values(3))
    model = nn.Sequential(Function(lambda x: x @ model.turned), nn.Linear(3, 3))
    model.turned = model[1].weight.t()
    with pytest.raises(autosolve.CaptureError, match='"turned" is a view of a parameter'):
        graph_of(model, torch.ones(2, 3))
    model.turned = torch.ones(3, 3)
    with pytest.raises(autosolve.CaptureError, match="not buffers"):
        capture(model, (torch.ones(2, 3),), {}, Precision(torch.bfloat16), training=True)


def test_a_cache_outside_the_module_ends_up_with_real_values():
    mask = functools.cache(lambda size: torch.ones(size, size).tril())
    model = Function(lambda x: x * mask(len(x)))
    model.log = {"means": []}
    model.register_forward_hook(lambda module, args, output: module.log["means"].append(output.mean()))
    assert graph_of(model, values(3, 3)).functions == graph_of(model, values(3, 3)).functions
    assert model.log == {"means": []}
    assert model(torch.ones(3, 3)).tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]


def test_a_full_cache_keeps_giving_the_right_results():
    scale = functools.lru_cache(maxsize=1)(lambda size: float(size))
    scale(7)
    graph_of(Function(lambda x: x * scale(len(x))), values(3))
    assert (scale(7), scale(3)) == (7.0, 3.0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_is_refused_by_name():
    with pytest.raises(autosolve.CaptureError, match='"0" is compiled by TorchScript'):
        graph_of(nn.Sequential(torch.jit.script(nn.Tanh())), values(3))


def test_other_threads_run_torch_as_usual_during_a_capture():
    logits, results = torch.randn(3, 4, requires_grad=True), []

    def elsewhere():
        loss = F.cross_entropy(logits, torch.tensor([0, 1, 2]))
        results.append(torch.autograd.grad(loss, logits)[0])

    def function(x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return x * 2

    graph_of(Function(function), values(3))
    elsewhere()
    assert torch.equal(*results)


def test_a_wrong_argument_is_named():
    with pytest.raises(autosolve.InputError, match="lables"):
        graph_of(nn.Linear(3, 3), torch.ones(3), lables=1)


@pytest.mark.parametrize(
    ("first", "second", "is_joined"),
    [
        (slice(2), slice(2, None), True),
        (slice(4, 9), slice(4), True),
        (slice(3), slice(2, 5), False),
        (slice(2), slice(3, None), False),
        (slice(3), slice(3, None, 2), False),
        (slice(3), slice(0, None, 2), False),
    ],
)
def test_only_slices_that_fill_a_dimension_have_their_gradients_concatenated(first, second, is_joined):
    operations = check_function(lambda x: (x[:, first].sin(), x[:, second].cos()), values(4, 6), meshes=[(2,)])
    assert ("aten.slice_backward" not in {op.call.name for op in operations if op.call}) == is_joined


def test_the_slope_of_a_mean_square_takes_two_passes():
    operations = check_function(lambda x: x.pow(2).mean(-1), values(4, 6), meshes=[(3,)])
    calls = [op.call for op in operations if op.call and op.backward and not op.call.is_view]
    assert [call.name for call in calls if call.outputs[0].shape == (4, 6)] == ["aten.mul.Scalar", "aten.mul.Tensor"]
