"""Torch's fused attention kernels under one signature, which gives each row's log-sum-exp.

`scaled_dot_product_attention` hides the log-sum-exp (lse), which context parallel needs to merge
results over chunks of keys. So this calls the private op of each back end: flash, cuDNN and
memory-efficient, with plain matrix products (math) as the fallback.
"""

from __future__ import annotations

import math
import warnings
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from tshard._torch import dynamo

aten = torch.ops.aten
_ALIGNMENT, _LSE_ALIGNMENT = 16, 32  # In elements: of a mask's rows, and the efficient kernel's.


class AttentionChunk(NamedTuple):
    """The operands of one kernel call: some queries, and some keys with their values."""

    query: Tensor  # [B, H, queries, D]
    key: Tensor  # [B, H_kv, keys, D], where H_kv divides H.
    value: Tensor  # [B, H_kv, keys, D_v]
    mask: Tensor | None = None  # Added to the scores; broadcasts to [B, H, queries, keys].
    is_causal: bool = False


def choose_backend(chunk: AttentionChunk) -> SDPBackend:
    """The back end that torch would pick for training, so that the choice suits backward too."""
    query, key, value, mask, is_causal = chunk
    if min(query.shape[2], key.shape[2]) < 2 or not query.numel():
        return SDPBackend.MATH
    if not query.is_cuda:
        fits = query.is_cpu or query.is_meta  # A dry run counts memory as if it were fused.
        fits = fits and query.shape[3] == value.shape[3] and cuda.flash_sdp_enabled()
        return SDPBackend.FLASH_ATTENTION if fits else SDPBackend.MATH
    with torch.enable_grad():
        query = query.detach().requires_grad_()
        mask = None if mask is None else _aligned(mask, chunk)
        grouped = cuda.SDPAParams(query, key, value, mask, 0.0, is_causal, True)
        # The efficient kernel gets its key/value heads repeated, so it is asked about that shape.
        key, value = (t[:, :1].expand(-1, query.shape[1], -1, -1) for t in (key, value))
        usable = {
            SDPBackend.FLASH_ATTENTION: query.shape[3] % 8 == 0
            and cuda.can_use_flash_attention(grouped),
            SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention(grouped),
            SDPBackend.EFFICIENT_ATTENTION: cuda.can_use_efficient_attention(
                cuda.SDPAParams(query, key, value, mask, 0.0, is_causal, False)
            ),
        }
    _settle_priorities(query.device)
    order = map(SDPBackend, torch._C._get_sdp_priority_order())
    return next((backend for backend in order if usable.get(backend)), SDPBackend.MATH)


@cache
def _settle_priorities(device: torch.device) -> None:
    """Torch puts cuDNN first, on the GPUs that it suits, only when it first chooses a back end."""
    with dynamo.untraced(), warnings.catch_warnings(), suppress(RuntimeError):
        warnings.simplefilter("ignore")  # It explains, and raises, if all back ends are off.
        sample = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
        torch._fused_sdp_choice(sample, sample, sample)


def _aligned(mask: Tensor, chunk: AttentionChunk) -> Tensor:
    """The mask as the CUDA kernels take it: [B, H, queries, keys], with aligned rows."""
    return with_aligned_rows(mask).expand(*chunk.query.shape[:3], chunk.key.shape[2])


def with_aligned_rows(mask: Tensor) -> Tensor:
    """A copy whose rows start at multiples of 16 elements, as the fused kernels need."""
    keys = mask.shape[-1]
    return F.pad(mask, (0, -keys % _ALIGNMENT)).contiguous()[..., :keys]


def as_forward_left(backend: SDPBackend, result: Tensor, query: Tensor) -> Tensor:
    """Attention's result, in the layout that the back end's backward assumes without looking.

    The efficient kernel takes the distance between rows to be `heads * head_dim`, so the result
    must lie as [B, S, H, D]. cuDNN caches its graphs by the strides of the queries, keys and values
    alone, so the result must nest its dims as the queries do. Flash makes its own copy.
    """
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        order = [0, 2, 1, 3]
    elif backend == SDPBackend.CUDNN_ATTENTION:
        order = sorted(range(4), key=lambda dim: -dynamo.example_of(query.stride(dim)))
    else:
        return result
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def _repeat_kv_heads(chunk: AttentionChunk) -> AttentionChunk:
    """Give each query head its own key/value head, for kernels without grouped-query attention."""
    sharing = chunk.query.shape[1] // max(chunk.key.shape[1], 1)
    key, value = (t.repeat_interleave(sharing, 1) if sharing != 1 else t for t in chunk[1:3])
    return chunk._replace(key=key, value=value)


def _sum_repeated_heads(gradient: Tensor, like: Tensor) -> Tensor:
    """The backward of `_repeat_kv_heads`: from [B, H, keys, D] to `like`'s [B, H_kv, keys, D]."""
    if gradient.shape == like.shape or not gradient.numel():
        return gradient if gradient.shape == like.shape else torch.zeros_like(like)
    return torch.unflatten(gradient, 1, (like.shape[1], -1)).sum(2)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scores(chunk: AttentionChunk, scale: float) -> Tensor:
    """The scaled and masked scores, [B, H, queries, keys], in fp32 or wider."""
    scores = _widened(chunk.query) @ _widened(chunk.key).mT * scale
    if chunk.is_causal:
        later = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
        return scores.masked_fill(later, -math.inf)
    return scores if chunk.mask is None else scores + chunk.mask


def forward(chunk: AttentionChunk, scale: float) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp. Neither is defined for a row that sees no key."""
    backend, rows = choose_backend(chunk), chunk.query.shape[:3]
    if backend in (SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION):
        chunk = _repeat_kv_heads(chunk)
    tensors, is_causal = chunk[:3], chunk.is_causal
    if backend == SDPBackend.MATH:
        scores = _scores(chunk, scale)
        result = scores.softmax(-1) @ _widened(chunk.value)
        return result.to(chunk.query.dtype), scores.logsumexp(-1)
    if not chunk.query.is_cuda:
        found = aten._scaled_dot_product_flash_attention_for_cpu(
            *tensors, 0.0, is_causal, attn_mask=chunk.mask, scale=scale
        )
    elif backend == SDPBackend.FLASH_ATTENTION:
        found = aten._scaled_dot_product_flash_attention(*tensors, 0.0, is_causal, scale=scale)
    else:
        is_cudnn = backend == SDPBackend.CUDNN_ATTENTION
        op = getattr(aten, f"_scaled_dot_product_{'cudnn' if is_cudnn else 'efficient'}_attention")
        mask = None if chunk.mask is None else _aligned(chunk.mask, chunk)
        found = op(*tensors, mask, True, 0.0, is_causal, scale=scale)
    # The efficient kernel pads the lse's rows, and cuDNN gives it a last dim of 1.
    return found[0], found[1][:, :, : rows[2]].reshape(rows)


def backward(
    chunk: AttentionChunk, scale: float, gradient: Tensor, result: Tensor, lse: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """This chunk's terms of the three gradients. `result` and `lse` are those over all keys."""
    backend, given = choose_backend(chunk), chunk
    if backend in (SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION):
        chunk = _repeat_kv_heads(chunk)
    found = _gradients(backend, chunk, scale, gradient, result, lse.contiguous())
    return (
        found[0],
        _sum_repeated_heads(found[1], given.key),
        _sum_repeated_heads(found[2], given.value),
    )


def _gradients(
    backend: SDPBackend,
    chunk: AttentionChunk,
    scale: float,
    gradient: Tensor,
    result: Tensor,
    lse: Tensor,
) -> Any:
    """dQ, dK and dV from one back end. Each wants its saved tensors in a form of its own."""
    query, key, value, mask, is_causal = chunk
    if backend == SDPBackend.MATH:
        # With P = softmax(S): dS = P * (dP - rowsum(dO * O)). Since `lse` and `result` cover all
        # keys, these are exactly the chunk's columns of the whole P and dS.
        weights, gradient = (_scores(chunk, scale) - lse.unsqueeze(-1)).exp(), _widened(gradient)
        centred = gradient @ _widened(value).mT - (gradient * result).sum(-1, keepdim=True)
        scores = weights * centred * scale
        return scores @ _widened(key), scores.mT @ _widened(query), weights.mT @ gradient
    if not query.is_cuda:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, query, key, value, result, lse, 0.0, is_causal, attn_mask=mask, scale=scale
        )
    mask = None if mask is None else _aligned(mask, chunk)
    result = as_forward_left(backend, result, query)
    tensors, lengths = (gradient, query, key, value), (query.shape[2], key.shape[2])
    unused = query.new_empty((), dtype=torch.int64)  # The seeds, which only dropout reads.
    if backend == SDPBackend.FLASH_ATTENTION:
        state = query.new_empty(2, dtype=torch.uint64)
        return aten._scaled_dot_product_flash_attention_backward(
            *tensors, result, lse, None, None, *lengths, 0.0, is_causal, state, unused, scale=scale
        )
    if backend == SDPBackend.CUDNN_ATTENTION:
        saved = result, lse.unsqueeze(-1), unused, unused, mask, None, None
        return aten._scaled_dot_product_cudnn_attention_backward(
            *tensors, *saved, *lengths, 0.0, is_causal, scale=scale
        )
    lse = (
        lse if torch.version.hip else F.pad(lse, (0, -lengths[0] % _LSE_ALIGNMENT), value=math.inf)
    )
    wanted = [True, True, True, False]  # dQ, dK and dV, but no gradient for the mask.
    return aten._scaled_dot_product_efficient_attention_backward(
        *tensors, mask, result, lse, unused, unused, 0.0, wanted, is_causal, scale=scale
    )
