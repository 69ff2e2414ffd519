"""A record of what tshard has attached to a model's modules, so that it can all be removed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from tshard._torch import objects, state_dicts

Hook = Callable[..., Any]


class ModelHooks:
    """It is copied and pickled with the model. Hooks before forward take keyword arguments too."""

    def __init__(self) -> None:
        self.handles: list[tuple[nn.Module, RemovableHandle]] = []
        # Each attribute that was set on an instance, and what stood there before.
        self._attributes: list[tuple[nn.Module, str, object, object]] = []

    def __getstate__(self) -> dict[str, object]:
        """Torch does not pickle a module's compiled call, so that is left out here too."""
        kept = [each for each in self._attributes if each[1] != objects.COMPILED_CALL_SLOT]
        return vars(self) | {"_attributes": kept}

    def before(self, module: nn.Module, hook: Hook, first: bool = False) -> None:
        if first:
            handle = state_dicts.run_first(module, hook)
        else:
            handle = module.register_forward_pre_hook(hook, with_kwargs=True)
        self.handles.append((module, handle))

    def after(self, module: nn.Module, hook: Hook) -> None:
        self.handles.append((module, module.register_forward_hook(hook)))

    def set(self, module: nn.Module, name: str, method: object) -> None:
        self._attributes.append((module, name, method, vars(module).get(name)))
        vars(module)[name] = method

    def extend(self, other: ModelHooks) -> None:
        self.handles += other.handles
        self._attributes += other._attributes

    def remove(self) -> None:
        while self.handles:
            self.handles.pop()[1].remove()
        while self._attributes:
            module, name, method, earlier = self._attributes.pop()
            if vars(module).get(name) is not method:  # Another library has wrapped it since.
                continue
            if earlier is None:
                del vars(module)[name]
            else:
                vars(module)[name] = earlier
