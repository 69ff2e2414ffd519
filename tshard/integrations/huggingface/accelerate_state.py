"""accelerate's `save_state` and `load_state`, with its hooks and registered objects.

While all is replicated, accelerate writes its usual files, and the main process may do so alone.
Otherwise the sharded models go into one checkpoint for each optimizer, `tshard-0` and so on, beside
those files. Hooks see every model either way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from accelerate import PartialState
from torch import Tensor, nn
from torch.optim import Optimizer

from tshard._torch.subclass import pytree
from tshard.checkpoint.training import load_checkpoint, save_checkpoint
from tshard.core.tensor import ShardedTensor
from tshard.integrations.huggingface.model_methods import is_replicated, is_sharded
from tshard.parallel.load_hooks import like_parameter
from tshard.parallel.place_params import names_by_tensor
from tshard.propagation.call import leaves

is_saving_shards = ContextVar("is_saving_shards", default=False)


class StoredApart(dict[str, Any]):
    """The state dict of a model that goes into tshard's checkpoint."""


def has_shards(optimizer: Optimizer) -> bool:
    return next(leaves(optimizer.param_groups, ShardedTensor), None) is not None


def save(accelerator: Any, usual: Callable[[], str]) -> str:
    parameters = [[*model.parameters()] for model in accelerator._models]
    objects = [_WholeObject(each) for each in accelerator._custom_objects]
    if is_replicated(parameters):
        with _replaced(accelerator, _custom_objects=objects):
            return usual()

    def leave_out(models: object, weights: list[object], folder: str) -> None:
        weights[:] = [state for state in weights if not isinstance(state, StoredApart)]

    pairs, token = _pairs(accelerator), is_saving_shards.set(True)
    plain = [optimizer for optimizer in accelerator._optimizers if not has_shards(optimizer)]
    try:
        with (
            _replaced(accelerator, _custom_objects=objects, _optimizers=plain),
            accelerator.register_save_state_pre_hook(leave_out),
        ):
            folder = usual()
    finally:
        is_saving_shards.reset(token)
    for index, pair in enumerate(pairs):
        save_checkpoint(Path(folder, f"tshard-{index}"), *pair)
    return folder


def load(accelerator: Any, usual: Callable[[], None]) -> None:
    pairs, optimizers = _pairs(accelerator), [*accelerator._optimizers]
    hooks = [*accelerator._load_model_state_pre_hook.values()]

    def around_hooks(models: list[Any], folder: str) -> None:
        is_apart = Path(folder, "tshard-0").exists()
        for index, pair in enumerate(pairs if is_apart else ()):
            load_checkpoint(Path(folder, f"tshard-{index}"), *pair)
        for hook in hooks:  # Each takes the models that it has loaded off the list.
            hook(models, folder)
        if is_apart:
            models[:] = [model for model in models if not is_sharded(model)]
            optimizers[:] = [optimizer for optimizer in optimizers if not has_shards(optimizer)]
        else:
            models[:] = [_TakesWhole(model) if is_sharded(model) else model for model in models]

    with _replaced(
        accelerator,
        _custom_objects=[_WholeObject(each) for each in accelerator._custom_objects],
        _load_model_state_pre_hook={0: around_hooks},
        _optimizers=optimizers,
    ):
        usual()


def _pairs(accelerator: Any) -> list[tuple[nn.Module, Optimizer | None]]:
    """All sharded models as one, with each optimizer."""
    sharded = [model for model in accelerator._models if is_sharded(model)]
    theirs = [wrapper.optimizer for wrapper in accelerator._optimizers if has_shards(wrapper)]
    joined = sharded[0] if len(sharded) == 1 else nn.ModuleList(sharded)
    return [(joined, optimizer) for optimizer in theirs or [None]] if sharded else []


@contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


class _WholeObject:
    """A registered object, such as a moving average, whose sharded tensors are stored whole."""

    def __init__(self, registered: Any) -> None:
        self._registered = registered

    def state_dict(self) -> object:
        def whole(tensor: ShardedTensor) -> Tensor:
            gathered = tensor.full_tensor().detach()
            # The first rank of each host may write the file.
            return gathered.cpu() if PartialState().is_local_main_process else gathered.new_empty(0)

        state = self._registered.state_dict()
        has_any = pytree.tree_any_only(ShardedTensor, lambda _: True, state)
        return pytree.tree_map_only(ShardedTensor, whole, state) if has_any else state

    def load_state_dict(self, state: object) -> None:
        current = dict(pytree.tree_leaves_with_path(self._registered.state_dict()))

        def laid_out(path: object, item: object) -> object:
            own = current.get(path)  # type: ignore[call-overload]
            is_pair = isinstance(item, Tensor) and isinstance(own, ShardedTensor)
            return like_parameter(item, own) if is_pair else item  # type: ignore[arg-type]

        if any(isinstance(item, ShardedTensor) for item in current.values()):
            state = pytree.tree_map_with_path(laid_out, state)
        self._registered.load_state_dict(state)


class _TakesWhole:
    """Stands for a sharded model where safetensors would look for tied weights by their memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor], **options: object) -> object:
        missing, unexpected = self._model.load_state_dict(state, strict=False)
        tied = (names for names in names_by_tensor(self._model).values() if state.keys() & names)
        return set(missing).difference(*tied), unexpected
