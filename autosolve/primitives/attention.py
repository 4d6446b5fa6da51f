"""Attention on `[batch, heads, sequence, width]`, for all of the queries or for a stretch of them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autosolve.primitives.tape import Tape


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    *,
    dropout: float,
    causal: bool,
    scale: float | None,
    first_query: int,
) -> tuple[Tensor]:
    if causal and first_query:
        seen = first_query + query.shape[2]
        if query.is_cuda and seen <= key.shape[2]:
            from torch.nn.attention.bias import causal_lower_right

            key, value, mask = key[:, :, :seen], value[:, :, :seen], causal_lower_right(query.shape[2], seen)
        else:
            mask = query.new_full((query.shape[2], key.shape[2]), -torch.inf).triu_(first_query + 1)
        causal = False
    grouped = key.shape[1] != query.shape[1]
    return (F.scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=grouped),)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    gradients: int,
    first_query: int = 0,
) -> tuple[Tensor, Any]:
    """The result and a tape. `mask` is added to the scores. The first `gradients` operands are differentiated."""
    if query.is_meta:
        batch, heads, length, _ = query.shape
        if key.shape[3] != query.shape[3] or key.shape[2] != value.shape[2] or heads % key.shape[1]:
            raise ValueError(f"attention cannot take queries {query.shape}, keys {key.shape}, values {value.shape}")
        # The tape has the shape of what fused kernels save: one statistic for each query.
        statistics = query.new_empty((batch, heads, length), dtype=torch.promote_types(query.dtype, torch.float32))
        return query.new_empty((batch, length, heads, value.shape[3])).transpose(1, 2), statistics
    attend = partial(_attend, dropout=dropout, causal=causal, scale=scale, first_query=first_query)
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    if not gradients:
        return attend(*operands)[0], None
    tape = Tape()
    return tape.forward(attend, operands[:gradients], operands[gradients:])[0], tape


def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    result: Tensor,
    tape: Any,
    dropout: float,
    causal: bool,
    gradients: int,
) -> tuple[Tensor, ...]:
    """The tape knows the options; they are here for the rule."""
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    if query.is_meta:
        return tuple(torch.empty_like(operand) for operand in operands[:gradients])
    return tuple(tape.backward([gradient], [*operands, result]))
