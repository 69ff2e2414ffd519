"""Context parallel for a transformers model's masks, through its attention and mask interfaces.

Once a model's tokens are split by position, its "sdpa" becomes an implementation of tshard's. That
describes a mask by each query's range of keys, and is otherwise transformers' own.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tshard._torch import dynamo
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.context.ranges import RangeMask, attend_in_pieces, range_mask
from tshard.parallel.hooks import ModelHooks

_NAME = "sdpa_by_position"
_is_split = WeakIdKeyDictionary()  # By a model's config: whether its latest tokens were.


def watch_positions(hooks: ModelHooks, model: nn.Module) -> None:
    """Call after the pins, which may be what splits the tokens."""
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    for module in model.modules() if modeling else ():
        is_base = isinstance(module, modeling.PreTrainedModel) and module.base_model is module
        table = getattr(module, "embed_tokens", None) or getattr(module, "wte", None)
        if is_base and isinstance(table, nn.Module) and module._supports_attention_backend:
            hooks.after(table, partial(_note_tokens, module))
            hooks.before(module, _note_embeddings)


def _note_embeddings(model: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    if kwargs.get("inputs_embeds") is not None:
        _note_tokens(model, model, args, kwargs["inputs_embeds"])


def _note_tokens(model: Any, table: nn.Module, args: object, embedded: object) -> None:
    if torch.compiler.is_compiling():
        return
    config = model.config
    spec = spec_of(embedded) if type(embedded) is ShardedTensor else None
    is_split = spec is not None and spec.ndim == 3 and spec.axes_of(1)
    if config._attn_implementation == _NAME or (is_split and config._attn_implementation == "sdpa"):
        _register()
        _is_split[config], config._attn_implementation = bool(is_split), _NAME


def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)


def _mask(**given: Any) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask

    if torch.compiler.is_compiling() or not _is_split.get(given.get("config", _mask)):
        return sdpa_mask(**given)  # type: ignore[no-any-return]
    padding, length = _whole(given.get("attention_mask")), given["q_length"]
    given["attention_mask"] = padding
    is_square = length == given["kv_length"] and not (given["q_offset"] or given["kv_offset"])
    may_skip = given.get("allow_is_causal_skip") or given.get("allow_is_bidirectional_skip")
    is_local = given.get("local_size") is not None and given["local_size"] <= given["kv_length"]
    if not is_square or (may_skip and not is_local and (padding is None or padding.all())):
        return sdpa_mask(**given)  # type: ignore[no-any-return]

    def rows_of(first: int, count: int) -> Tensor:
        always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        rows: Tensor = _whole(sdpa_mask(**given | always | {"q_offset": first, "q_length": count}))
        return rows

    if torch.device(given["device"]).type == "meta":
        return rows_of(0, length)
    mask = range_mask(rows_of, given["batch_size"], length, given["dtype"])
    return rows_of(0, length) if mask is None else mask


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> object:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if isinstance(attention_mask, RangeMask):
        result = _by_ranges(query, key, value, attention_mask, options)
        if result is not None:
            return result.transpose(1, 2).contiguous(), None
        attention_mask = attention_mask.values()
    return sdpa_attention_forward(module, query, key, value, attention_mask, **options)


def _by_ranges(
    query: Tensor, key: Tensor, value: Tensor, mask: RangeMask, options: dict[str, Any]
) -> Tensor | None:
    extras = [options.get(name) for name in ("position_bias", "softcap")]
    is_plain = not options.get("dropout") and all(each is None for each in extras)
    fits = mask.shape == (query.shape[0], 1, query.shape[2], key.shape[2]) and not mask.is_computed
    if not (is_plain and fits and isinstance(query, ShardedTensor)):
        return None
    return attend_in_pieces(query, key, value, mask, options.get("scaling"))


dynamo.keep_from_dynamo(_by_ranges)
