"""A configurable decoder in the sizes of GPT-2, GPT-3 and Llama 3, so that planning needs no download."""

from autosolve.models.config import PRESETS, DecoderConfig, preset
from autosolve.models.decoder import Decoder

__all__ = ["PRESETS", "Decoder", "DecoderConfig", "preset"]
