from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autosolve
from tests.parity import check_model
from tests.zoo.grid import bytes_beyond_gradients, data_parallel_plan, grid, stirred

VOCABULARY = 37
# Mixtral computes its loss, its norms and its routing in float32.
FLOAT32 = 5e-5


class RecurrentModel(nn.Module):
    def __init__(self, vocabulary, width, dropout):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, dropout=dropout, batch_first=True)
        self.head = nn.Linear(width, vocabulary)
        self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        self.lstm.flatten_parameters()
        hidden, _ = self.lstm(self.embedding(input_ids))
        return {"loss": F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())}


class Recommender(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode=mode) for mode in ("sum", "mean", "max"))
        self.history = nn.EmbeddingBag(rows, width)
        self.bottom = nn.Sequential(nn.Linear(13, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(25 + width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 1))

    def forward(self, dense, features, clicks, history, offsets=None):
        dense = self.bottom(dense)
        pooled = [table(features[:, index]) for index, table in enumerate(self.tables)]
        vectors = torch.stack([dense, *pooled, self.history(history, offsets)], 1)
        scores = self.top(torch.cat([dense, (vectors @ vectors.mT).flatten(1)], 1))
        return {"loss": F.binary_cross_entropy_with_logits(scores.squeeze(1), clicks)}


def tokens(batch, length):
    ids = torch.randint(VOCABULARY, (batch, length))
    return (ids,), {"labels": ids.masked_fill(ids < 5, -100)}


def mixtral(tiny=True, dtype=torch.float64, padded=True):
    if not tiny:
        return transformers.MixtralForCausalLM(transformers.MixtralConfig()), *tokens(8, 4096)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    # The default, grouped products, does not run in float64 in one process.
    options = {"experts_implementation": "eager"} if dtype == torch.float64 else {}
    config = transformers.MixtralConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, num_local_experts=5, **sizes, **options
    )
    args, kwargs = tokens(3, 6)
    if padded:
        kwargs |= {
            "attention_mask": (torch.arange(6) < torch.tensor([[3], [6], [5]])).long(),
            "output_router_logits": True,
        }
    return stirred(transformers.MixtralForCausalLM(config)).to(dtype), args, kwargs


def lstm(tiny=True):
    if not tiny:
        return RecurrentModel(33278, 1500, dropout=0.5), *tokens(512, 128)
    return stirred(RecurrentModel(VOCABULARY, 6, dropout=0.0)), *tokens(3, 5)


def recommender(tiny=True):
    batch, rows, width = (5, VOCABULARY, 6) if tiny else (65536, 100_000, 128)
    dense, features, clicks = torch.randn(batch, 13), torch.randint(rows, (batch, 3, 4)), torch.rand(batch).round()
    if not tiny:
        return Recommender(rows, width), (dense, features, clicks, torch.randint(rows, (batch, 20))), {}
    history = torch.randint(rows, (11,)), torch.tensor([0, 3, 3, 4, 9])
    return stirred(Recommender(rows, width)), (dense.double(), features, clicks.double(), *history), {}


MODELS = {"mixtral": mixtral, "lstm": lstm, "recommender": recommender}


@pytest.mark.parametrize(("name", "mesh", "seeds"), list(grid(MODELS)))
def test_solved_and_random_plans_match_one_process(ranks, name, mesh, seeds):
    tolerance = FLOAT32 if name == "mixtral" else 1e-9
    ranks(torch.Size(mesh).numel()).run(check_model, MODELS[name], mesh, seeds, tolerance, gap=0.05)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "up", "down"), [(torch.float32, 1e-4, 0, 0), (torch.bfloat16, 0.1, 2, 1)], ids=str
)
def test_experts_in_narrow_dtypes_match_the_grouped_kernel(ranks, dtype, tolerance, up, down):
    pins = {"*.gate_up_proj": [Shard(up)], "*.down_proj": [Shard(down)]}
    build = partial(mixtral, dtype=dtype, padded=False)
    ranks(2).run(check_model, build, (2,), tolerance=tolerance, pins=pins, gap=0.05)


@pytest.mark.parametrize("name", MODELS)
def test_at_full_size_data_parallelism_moves_no_activations(name):
    with torch.device("meta"):
        model, args, kwargs = MODELS[name](tiny=False)
    plan = data_parallel_plan(model, args, kwargs)
    assert plan.fallbacks == []
    assert bytes_beyond_gradients(plan, model) < 2**20


def test_at_full_size_experts_are_sharded_and_their_work_is_counted():
    with torch.device("meta"):
        model, args, kwargs = mixtral(tiny=False)
    plan = autosolve.plan(model, args, kwargs, cluster="8xH100", mesh=(8,), precision="bf16", optimizer=None, gap=0.05)
    assert [
        name for name, placements in plan.placements.items() if "experts" in name and Replicate() in placements
    ] == []
    # Each token meets 12.9 billion of the 46.7 billion parameters (Jiang et al. 2024); attention adds 4%.
    assert plan.flops == pytest.approx(1.04 * 2 * 12.9e9 * args[0].numel(), rel=0.02)
