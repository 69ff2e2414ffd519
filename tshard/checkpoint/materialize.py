"""Giving memory and first values to a model that was built, and sharded, on the meta device."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import TypeVar

import torch
from torch import Tensor, nn

from tshard._torch import state_dicts
from tshard.checkpoint import huggingface, job
from tshard.comm.mesh import mesh_in
from tshard.core.shard_in_place import take_over
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.load_hooks import like_parameter
from tshard.parallel.place_params import names_by_tensor, replace_tensor
from tshard.parallel.wrappers import plain_name, unwrapped

_M = TypeVar("_M", bound=nn.Module)

# New memory is filled with this byte, to find what no initialiser has written.
_UNSET = 0xA5


def init_parameters(model: _M) -> _M:
    """Allocate and initialise whatever is on the meta device. Every rank calls this.

    Values come from transformers' initialiser, or else from each module's `reset_parameters`,
    and do not depend on the layout. Tied weights stay tied.

    Args:
        model: A sharded or plain model. Its tensors that have values are left alone.

    Returns:
        The same model.

    Raises:
        CheckpointError: No initialiser gives values to some tensor.

    Example:
        ```py
        with torch.device("meta"):
            model = build()
        tshard.init_parameters(tshard.shard_module(model, mesh, fully_shard="dp"))
        ```
    """
    materialize(model)
    return model


def meta_names(model: nn.Module) -> list[str]:
    return [names[0] for tensor, names in names_by_tensor(model).items() if tensor.is_meta]


def materialize(model: nn.Module, to_load: Collection[str] = ()) -> None:
    """Allocate all meta tensors, and initialise those that have no plain name in `to_load`."""
    model, loaded = unwrapped(model), set(to_load)
    old = names_by_tensor(model)
    sharded = (mesh_in(spec_of(t)).device for t in old if isinstance(t, ShardedTensor))
    device = next(sharded, None) or next((t.device for t in old if not t.is_meta), "cpu")
    blank = {
        t: names
        for t, names in old.items()
        if t.is_meta and loaded.isdisjoint(map(plain_name, names))
    }
    made: dict[Tensor, Tensor] = {}
    if blank:
        try:
            for tensor, names in old.items():
                # Initialisers work on whole modules, so what they must not touch is left empty.
                new = _like(tensor, device, _UNSET) if tensor in blank else _like(tensor, "meta")
                replace_tensor(model, names, new)
            _initialise(model, [name for names in blank.values() for name in names])
            made = {tensor: attrgetter(names[0])(model) for tensor, names in blank.items()}
        finally:
            for tensor, names in old.items():
                replace_tensor(model, names, tensor)
    for tensor in old:
        if tensor.is_meta:
            new = made.pop(tensor) if tensor in made else _like(tensor, device)
            take_over(tensor, like_parameter(new, tensor))


def _like(old: Tensor, device: torch.device | str, byte: int | None = None) -> Tensor:
    if device == "meta":
        new = torch.empty(old.shape, dtype=old.dtype, device=device)
    else:
        is_offloaded = isinstance(old, ShardedTensor) and old._settings.offload
        new = torch.empty_like(old, device="cpu" if is_offloaded else device)
    if byte is not None:
        _bytes_of(new).fill_(byte)
    new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    for name, attribute in vars(old).items():
        if name != huggingface.INITIALISED and device != "meta":
            vars(new).setdefault(name, attribute)
    return new


def _bytes_of(tensor: Tensor) -> Tensor:
    local = tensor._value.freshen().local if isinstance(tensor, ShardedTensor) else tensor
    return local.new_empty(0, dtype=torch.uint8).set_(local.untyped_storage())


def _initialise(model: nn.Module, names: Iterable[str]) -> None:
    wanted = set(names)
    # A module may initialise anything below it, and has the last word.
    involved = {model}
    for parts in (name.split(".") for name in wanted):
        involved.update(model.get_submodule(".".join(parts[:i])) for i in range(len(parts)))

    def visit(module: nn.Module, pretrained: nn.Module | None) -> None:
        involved.remove(module)
        pretrained = module if huggingface.is_pretrained(module) else pretrained
        for child in module.children():
            if child in involved:
                visit(child, pretrained)
        if unwrapped(module) is not module:
            return  # A wrapper would pass the call on, and its module would be drawn twice.
        if pretrained is not None:
            huggingface.initialise(pretrained, module)
        else:
            state_dicts.reset_parameters(module)

    with torch.no_grad():
        visit(model, None)
    unset = [
        names[0]
        for tensor, names in names_by_tensor(model).items()
        if wanted.intersection(names) and (tensor.is_meta or _is_unset(tensor))
    ]
    if unset := sorted({name for names in job.gathered(unset) for name in names}):
        raise job.CheckpointError(
            f"nothing gives values to {job.some(unset)}; define reset_parameters() on the module "
            "that owns each, or make them on a real device"
        )


def _is_unset(tensor: Tensor) -> bool:
    memory = _bytes_of(tensor)
    return bool(memory.numel()) and all(end.item() == _UNSET for end in memory.aminmax())
