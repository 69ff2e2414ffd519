"""Saving and resizing sharded models of transformers, peft and diffusers.

Their classes are wrapped once a parameter is sharded, and other models pass straight through.
Wrapping the instance would miss a model that was sharded layer by layer, or by hand.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from tshard import patches
from tshard.checkpoint import job
from tshard.checkpoint.export import whole_state
from tshard.core.redistribution import resized_like
from tshard.core.shard_in_place import take_over
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.wrappers import by_plain_name
from tshard.propagation.call import leaves, map_leaves

Method = Callable[..., Any]
Arguments = dict[str, Any]


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(parameter, ShardedTensor) for parameter in model.parameters())


def _wrap(kind: type, name: str, own: Callable[[Method, Any, Arguments], object]) -> None:
    """`own` gets the library's bound method, the model, and all arguments by name."""
    usual = getattr(kind, name)

    @wraps(usual)
    def method(model: nn.Module, *args: object, **kwargs: object) -> object:
        if not is_sharded(model):
            return usual(model, *args, **kwargs)
        names = list(inspect.signature(usual).parameters)[1:]
        return own(partial(usual, model), model, dict(zip(names, args, strict=False)) | kwargs)

    setattr(kind, name, method)


def _has_shards(state: Arguments) -> bool:
    return any(isinstance(item, ShardedTensor) for item in state.values())


def is_replicated(state: object) -> bool:
    return all(spec_of(tensor).is_replicated for tensor in leaves(state, ShardedTensor))


def as_plain(state: Arguments) -> Arguments:
    """Of a replicated state, with no copy. Tied tensors stay tied."""
    plain = {tensor: tensor.to_local().detach() for tensor in leaves(state, ShardedTensor)}
    found: Arguments = map_leaves(plain.__getitem__, state, ShardedTensor)
    return found


def _save_model(save: Method, model: Any, given: Arguments) -> None:
    state = by_plain_name(given.get("state_dict") or model.state_dict(keep_vars=True))
    if is_replicated(state):  # Or the caller has gathered it. Either way it may be alone here.
        save(**given | {"state_dict": as_plain(state)})
        return
    given["state_dict"] = whole_state(state, rank=0)
    job.on_first_rank(f"write {given.get('save_directory')}", lambda: save(**given))


def _save_adapters(save: Method, model: Any, given: Arguments) -> None:
    """Only what peft will store is gathered."""
    state = given.get("state_dict") or model.state_dict()
    if not _has_shards(state):
        save(**given)
        return
    given.setdefault("is_main_process", job.rank() == 0)
    if is_replicated(state):
        save(**given | {"state_dict": as_plain(state)})
        return
    given["state_dict"] = adapter_state(model, state, given.get("save_embedding_layers", "auto"))
    job.on_every_rank(f"write {given.get('save_directory')}", lambda: save(**given))


def _save_diffusers(save: Method, model: nn.Module, given: Arguments) -> None:
    """It takes no state dict, so a hook hands it the whole one."""
    state = model.state_dict(keep_vars=True)
    is_whole = is_replicated(state)
    whole = by_plain_name(as_plain(state) if is_whole else whole_state(state, rank=0))

    def replace(module: nn.Module, found: Arguments, *_: object) -> None:
        found.clear()
        found.update(whole)

    with model.register_state_dict_post_hook(replace):
        if is_whole:
            save(**given)
        else:
            job.on_first_rank(f"write {given.get('save_directory')}", lambda: save(**given))


def adapter_state(model: Any, state: Arguments, embeddings: object = "auto") -> Arguments:
    """A peft model's state dict in which all that peft stores is whole, and the rest is meta."""
    select = sys.modules["peft"].get_peft_model_state_dict
    blank = {k: _blank(item) if isinstance(item, Tensor) else item for k, item in state.items()}
    stored = {
        id(item)
        for name in model.peft_config
        for item in select(model, dict(blank), name, save_embedding_layers=embeddings).values()
    }
    # An adapter that is cut down before it is stored is no longer the same object.
    own = {
        name for name, _ in model.named_parameters() if set(name.split(".")) & {*model.peft_config}
    }
    wanted = {k: item for k, item in state.items() if k in own or id(blank[k]) in stored}
    return blank | whole_state(wanted, rank=None)


def _blank(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _resize(resize: Method, model: nn.Module, given: Arguments) -> object:
    """The new head is a new module, with whole parameters."""
    named = model.named_parameters(remove_duplicate=False)
    specs = {name: spec_of(old) for name, old in named if isinstance(old, ShardedTensor)}
    embedding = resize(**given)
    for name, parameter in model.named_parameters():
        if name in specs and not isinstance(parameter, ShardedTensor):
            take_over(parameter, resized_like(parameter.detach(), specs[name]))
            model.get_submodule(name.rpartition(".")[0]).register_parameter(
                name.rpartition(".")[2], parameter
            )
    return embedding


def adapt_transformers() -> None:
    kind = sys.modules["transformers.modeling_utils"].PreTrainedModel
    _wrap(kind, "save_pretrained", _save_model)
    _wrap(kind, "resize_token_embeddings", _resize)


def adapt_peft() -> None:
    _wrap(sys.modules["peft.peft_model"].PeftModel, "save_pretrained", _save_adapters)


def adapt_diffusers() -> None:
    kind = sys.modules["diffusers.models.modeling_utils"].ModelMixin
    _wrap(kind, "save_pretrained", _save_diffusers)

    def is_swapped(usual: Method, tensor: Tensor) -> bool:
        return not isinstance(tensor, ShardedTensor) and bool(usual(tensor))

    offloading = importlib.import_module("diffusers.hooks.group_offloading")
    if hasattr(offloading, "is_traceable_wrapper_subclass"):  # Older releases swap nothing.
        patches.wrap(offloading, "is_traceable_wrapper_subclass", is_swapped)
