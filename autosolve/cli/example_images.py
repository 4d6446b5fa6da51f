"""Makes up images for a Hugging Face model with a vision tower, in the form that the model's processor would give."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autosolve.errors import InputError

DEFAULT_SIDE = 448  # pixels, for a tower that takes any size
_OTHER_WIDTH = "its image features have another width than the text model"


class UnusableTower(InputError):
    """The vision tower's sizes do not fit each other or the text model, as in some of transformers' own defaults."""


class Images(NamedTuple):
    """The inputs that describe one sample's images, and the tokens that each image takes in its text."""

    inputs: dict[str, Tensor]
    number: int
    tokens: int


def images_of_sample(name: str, model: Any, count: int, side: int | None) -> Images:
    """Inputs whose values the model reads are real tensors, also for a model on the meta device."""
    try:
        model = model if hasattr(model, "get_image_features") else model.base_model
        if getattr(model.config, "image_token_id", None) is None or not hasattr(model, "get_image_features"):
            raise ValueError("its text has no tokens that stand for an image's features")
        takes = inspect.signature(model.get_image_features).parameters
        if "image_grid_thw" in takes:
            return _patches(model, count, side or DEFAULT_SIDE)
        is_tiled = bool(getattr(model.config, "image_grid_pinpoints", None))
        if "image_sizes" in takes and not is_tiled:
            return _of_any_size(model, count, side or min(DEFAULT_SIDE, model.config.vision_config.image_size))
        if side:
            raise InputError(f"{name} takes images of one size. In place of image, set vision_config.image_size.")
        return _padded(model, count) if "pixel_attention_mask" in takes else _of_one_size(model, count, is_tiled)
    except InputError:
        raise
    except Exception as error:
        raise (UnusableTower if isinstance(error, RuntimeError) else InputError)(
            f"Example images cannot be made for {name}: {str(error).rstrip('.')}. Build it and its inputs in "
            "file.py:function, or leave the vision tower out with --set images=0."
        ) from error


def _pixels(model: Any, counts: list[int], size: Any, device: Any = None) -> Tensor:
    sides, channels = (
        [size] * 2 if isinstance(size, int) else size,
        getattr(model.config.vision_config, "num_channels", 3),
    )
    return torch.randn(*counts, channels, *sides, dtype=model.dtype, device=device or model.device)


def _of_one_size(model: Any, count: int, is_tiled: bool) -> Images:
    """Runs the tower to count its features."""
    size = model.config.vision_config.image_size
    inputs = {"pixel_values": _pixels(model, [count], size)}
    if is_tiled:  # the whole image, and its tiles in the first of the model's grids
        height, width = model.config.image_grid_pinpoints[0]
        pixels = _pixels(model, [count, 1 + height * width // size**2], size)
        inputs = {"pixel_values": pixels, "image_sizes": torch.tensor([[height, width]] * count)}
    with torch.no_grad():
        result = model.get_image_features(**inputs)
    features = result.last_hidden_state if getattr(result, "pooler_output", None) is None else result.pooler_output
    if features[0].shape[-1] != model.config.get_text_config().hidden_size:
        raise RuntimeError(_OTHER_WIDTH)
    return Images(inputs, count, sum(part.shape[:-1].numel() for part in features) // count)


def _of_any_size(model: Any, count: int, side: int) -> Images:
    unit = model.config.vision_config.patch_size * getattr(model.config, "spatial_merge_size", 1)
    merged = max(1, round(side / unit))
    sizes = torch.full((count, 2), merged * unit)
    return Images({"pixel_values": _pixels(model, [count], merged * unit), "image_sizes": sizes}, count, merged**2)


def _padded(model: Any, count: int) -> Images:
    """Each sample has its own images, and the model looks for the black ones, which are padding."""
    vision = model.config.vision_config
    tokens = (vision.image_size // vision.patch_size // model.config.scale_factor) ** 2
    return Images({"pixel_values": _pixels(model, [1, count], vision.image_size, "cpu")}, count, tokens)


def _patches(model: Any, count: int, side: int) -> Images:
    """Qwen's towers, and those like them, take the patches of all images in one list, and each image's grid."""
    vision, text_width = model.config.vision_config, model.config.get_text_config().hidden_size
    tower_width = getattr(vision, "out_hidden_size", text_width)
    linears = {(layer.in_features, layer.out_features) for layer in model.modules() if isinstance(layer, nn.Linear)}
    if tower_width != text_width and (tower_width, text_width) not in linears:
        raise RuntimeError(_OTHER_WIDTH)
    merged = max(1, round(side / (vision.patch_size * vision.spatial_merge_size)))
    patches = merged * vision.spatial_merge_size
    width = getattr(vision, "in_channels", 3) * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    pixels = torch.randn(count * patches**2, width, dtype=model.dtype, device=model.device)
    grids = torch.tensor([[1, patches, patches]] * count)
    return Images({"pixel_values": pixels, "image_grid_thw": grids}, count, merged**2)


def with_images(name: str, model: Any, images: Images, batch: int, length: int) -> dict[str, Tensor]:
    """Returns a batch in which every sample begins with its images, each after one token of text."""
    if length < shortest_sequence(images):
        raise InputError(
            f"A sample's {images.number} x {images.tokens} image tokens leave no room for text in a sequence of "
            f"{length}. Give --seq {shortest_sequence(images)} or more, or plan {name} with --set images=0."
        )
    config, place = model.config, torch.arange(length).repeat(batch, 1)
    is_image = (place < images.number * (images.tokens + 1)) & (place % (images.tokens + 1) > 0)
    special = torch.tensor([token for key, token in vars(config).items() if "_token_i" in key and type(token) is int])
    words = torch.arange(config.get_text_config().vocab_size)
    words = words[~torch.isin(words, special)]
    ids = words[torch.randint(len(words), (batch, length))].masked_fill(is_image, config.image_token_id)
    inputs = {"input_ids": ids, "labels": ids.masked_fill(is_image, -100)}
    takes = inspect.signature(model.forward).parameters
    inputs |= {key: is_image.long() for key in ("token_type_ids", "mm_token_type_ids") if key in takes}
    return inputs | {key: part.repeat(batch, *[1] * (part.ndim - 1)) for key, part in images.inputs.items()}


def shortest_sequence(images: Images) -> int:
    return images.number * (images.tokens + 1) + 1
