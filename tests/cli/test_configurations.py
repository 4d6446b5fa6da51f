"""Hugging Face's config.json on the command line: nested sections, `--set`, images, and diffusers' transformers."""

import json
import math

import pytest
import torch

import autosolve
from autosolve import InputError
from autosolve.cli.configurations import configuration, read_fields
from autosolve.cli.model_spec import ModelSpec
from tests.rules.checker import only_when_thorough
from tests.zoo.grid import stirred
from tests.zoo.images import CONFIGS, IMAGE, TEXT


def with_tower(name):
    text, vision, settings = CONFIGS[name]
    return {"model_type": name, "text_config": text, "vision_config": vision, "image_token_id": IMAGE, **settings}


@pytest.fixture
def saved(tmp_path):
    def save(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return str(tmp_path)

    return save


def test_plain_fields_reach_the_text_model_and_dotted_ones_any_section():
    changes = {"layers": 4, "hidden": 32, "vision_config.depth": 3, "experts": 5, "top_k": 1, "image_token_id": 9}
    config = configuration("model", with_tower("qwen3_vl_moe"), changes)
    text, vision = config.text_config, config.vision_config
    assert (text.num_hidden_layers, text.hidden_size, text.num_experts, text.num_experts_per_tok) == (4, 32, 5, 1)
    assert (vision.depth, vision.hidden_size, vision.out_hidden_size, config.image_token_id) == (3, 16, 32, 9)


def test_a_section_that_the_file_leaves_out_or_has_flat_can_be_changed():
    assert configuration("model", {"model_type": "llava"}, {"layers": 2}).text_config.num_hidden_layers == 2
    text = configuration("model", {"model_type": "qwen2_vl", "vocab_size": 99}, {"layers": 2}).text_config
    assert (text.num_hidden_layers, text.vocab_size) == (2, 99)


def test_plain_fields_reach_an_encoder_beside_the_decoder():
    config = configuration("model", {"model_type": "t5gemma"}, {"layers": 2})
    assert (config.encoder.num_hidden_layers, config.decoder.num_hidden_layers) == (2, 2)


def test_lists_for_each_layer_follow_the_number_of_layers():
    text = TEXT | {"num_hidden_layers": 2, "moe_layers": [0, 1], "no_rope_layers": [0, 1], "eos_token_id": [1, 2]}
    config = configuration("model", {"model_type": "llama4", "text_config": text}, {"layers": 5}).text_config
    assert (config.moe_layers, config.no_rope_layers, config.eos_token_id) == ([0, 1, 2, 3, 4], [0, 1, 0, 1, 0], [1, 2])
    fields = {"model_type": "gpt_oss", "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    assert configuration("model", fields, {"layers": 3}).layer_types == ["full_attention"] * 3
    given = {"layer_types": ["sliding_attention"], "layers": 1}
    assert configuration("model", fields, given).layer_types == ["sliding_attention"]


@only_when_thorough
def test_tables_for_each_layer_follow_it_whatever_their_name():
    text = configuration(
        "model", {"model_type": "gemma3n_text", "intermediate_size": list(range(1, 36))}, {"layers": 3}
    )
    assert text.intermediate_size == [1, 2, 3]
    fields = configuration("model", {"model_type": "gemma4_text"}, {}).to_dict()
    assert configuration("model", fields, {"layers": 7}).num_hidden_layers == 7


@only_when_thorough
def test_a_hybrid_runs_without_an_attention_layer(saved):
    fields = TEXT | {"model_type": "qwen3_5_text", "num_hidden_layers": 4}
    model, _, inputs = ModelSpec(saved(fields), {"layers": 1}, 1, 4, 1).build("cpu")
    assert model(**inputs).loss.isfinite()


@pytest.mark.parametrize(
    ("name", "vision"), [("qwen3_vl", {"out_hidden_size": 24}), ("gemma3", {"image_size": 4})], ids=["width", "pooling"]
)
def test_a_model_whose_tower_cannot_run_is_planned_for_text_unless_images_are_asked_for(saved, name, vision):
    fields = with_tower(name)
    folder = saved(fields | {"vision_config": fields["vision_config"] | vision})
    with pytest.warns(UserWarning, match="text alone, since its vision tower fails"):
        assert list(ModelSpec(folder, {}, 2, 16, 1).build("meta").kwargs) == ["input_ids", "labels"]
    with pytest.raises(InputError, match="Example images cannot be made"):
        ModelSpec(folder, {"images": 1}, 2, 16, 1).build("meta")


def test_quantization_is_left_out_and_infinity_is_read(saved):
    fields = {"model_type": "mamba2", "time_step_limit": [0.0, {"__float__": "Infinity"}]}
    with pytest.warns(UserWarning, match="not quantized"):
        read = read_fields(saved(fields | {"quantization_config": {"quant_method": "fp8"}}))
    assert read == {"model_type": "mamba2", "time_step_limit": [0.0, math.inf]}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("llava", "qwen3_vl") else only_when_thorough) for name in CONFIGS],
)
def test_example_images_run_in_the_plain_model_and_train_the_tower(saved, name):
    changes = {"images": 2} | ({"image": 8} if name.startswith(("qwen", "mistral")) else {})
    spec = ModelSpec(saved(with_tower(name)), changes, 2, 32, 1)
    model, _, inputs = spec.build("cpu")
    stirred(model).float()(**inputs).loss.backward()  # Gemma's projector starts at zero
    patches = next(weight for key, weight in model.named_parameters() if "patch" in key and weight.ndim > 1)
    assert patches.grad.abs().sum() > 0
    on_meta = spec.build("meta").kwargs
    assert {key: value.shape for key, value in on_meta.items()} == {key: value.shape for key, value in inputs.items()}
    assert torch.equal(on_meta["input_ids"] == IMAGE, inputs["input_ids"] == IMAGE)


def test_the_tower_is_priced_unless_there_are_no_images(saved):
    folder = saved(with_tower("llava"))
    flops = [
        autosolve.plan(*ModelSpec(folder, {"images": count}, 2, 16, 1).build("meta"), cluster="1xH100").flops
        for count in (0, 1)
    ]
    assert flops[0] < flops[1]


@pytest.mark.parametrize(
    ("fields", "changes", "message"),
    [
        (with_tower("llava"), {"images": 4}, "Give --seq 21 or more"),
        (with_tower("llava"), {"images": -1}, "at least 0, not -1"),
        (with_tower("llava"), {"image": 16}, "images of one size"),
        (with_tower("llava"), {"vision_config.patch": 2}, "Try vision_config.patch_size"),
        (with_tower("llava"), {"audio_config.layers": 2}, "has no field"),
        (with_tower("llava"), {"layers": "many"}, "--set makes the configuration"),
        (with_tower("llava") | {"text_config": {"model_type": "mine"}}, {}, "No Hugging Face configuration"),
        ({"model_type": "git", "num_hidden_layers": 1}, {}, "--set images=0"),
    ],
)
def test_mistakes_are_named(saved, fields, changes, message):
    with pytest.raises(InputError, match=message):
        ModelSpec(saved(fields), changes, 2, 16, 1).build("meta")


HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 4, "num_layers": 2}
PROMPT = {"joint_attention_dim": 10, "pooled_projection_dim": 6}
DIFFUSION = {
    "DiTTransformer2DModel": {"sample_size": 4},
    "PixArtTransformer2DModel": {"cross_attention_dim": 24, "caption_channels": 10},
    "SD3Transformer2DModel": PROMPT | {"caption_projection_dim": 24},
    "FluxTransformer2DModel": PROMPT | {"axes_dims_rope": [4, 4, 4], "num_single_layers": 1, "guidance_embeds": True},
    "WanTransformer3DModel": {"text_dim": 10, "ffn_dim": 16},
}


@only_when_thorough  # importing diffusers takes seconds
@pytest.mark.parametrize("kind", DIFFUSION)
def test_a_diffusion_transformer_runs_on_its_examples_and_is_planned(saved, kind):
    pytest.importorskip("diffusers")
    spec = ModelSpec(saved({"_class_name": kind} | HEADS | DIFFUSION[kind]), {"layers": 1, "image": 4}, 2, 5, 1)
    model, _, inputs = spec.build("cpu")
    assert model.config.num_layers == 1 and len(model(**inputs).sample) == 2
    assert autosolve.plan(*spec.build("meta"), cluster="2xH100").flops > 0


@only_when_thorough
@pytest.mark.parametrize(
    ("kind", "message"), [("AutoencoderKL", "is no transformer"), ("CogVideoXTransformer3DModel", "hidden_states")]
)
def test_other_models_of_diffusers_are_refused(saved, kind, message):
    pytest.importorskip("diffusers")
    with pytest.raises(InputError, match=message):
        ModelSpec(saved({"_class_name": kind, "num_layers": 1}), {}, 2, 5, 1).build("meta")
