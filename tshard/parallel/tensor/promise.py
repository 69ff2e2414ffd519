"""The promise that a block's code is right on plain shards, and whether it still holds.

transformers makes it for its own classes, with a `tp_plan`. Users make it by name. It is about the
block as it was then, so every call checks that nothing has been hooked or replaced since.
"""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from tshard._torch import state_dicts
from tshard.parallel.tensor import pins
from tshard.parallel.tensor.regions import COLUMN, ROW
from tshard.parallel.wrappers import plain_name

_forward_of = attrgetter("forward")


def vouched_by_transformers(model: nn.Module, split_dims: Mapping[Tensor, int]) -> set[nn.Module]:
    """The modules that are wholly its own, and split only as their model's `tp_plan` says."""
    styled: dict[Tensor, int | None] = {}
    for owner in filter(_is_transformers, model.modules()):
        plan = getattr(owner, "tp_plan", None) or {}
        for path, module in owner.named_modules() if plan else ():
            style = next((s for p, s in plan.items() if fnmatchcase(plain_name(path), p)), "")
            if "colwise" in style or "rowwise" in style:
                dim = COLUMN if "colwise" in style else ROW
                styled.update(dict.fromkeys(module.parameters(recurse=False), dim))
    return {
        block
        for block in filter(_is_transformers, model.modules())
        if all(map(_is_stock, block.modules()))
        and all(styled.get(p) == split_dims[p] for p in block.parameters() if p in split_dims)
    }


def _is_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def _is_stock(module: nn.Module) -> bool:
    origins = type(module).__module__, type(module).forward.__module__
    is_theirs = all(name.startswith(("transformers.", "torch.nn.")) for name in origins)
    return is_theirs and "forward" not in vars(module)


class Promise:
    """`state()` is quick while nothing changes."""

    def __init__(self, block: nn.Module) -> None:
        self.modules = [*block.modules()]
        self._classes = [*dict.fromkeys(map(type, self.modules))]
        self._promised = self._code()
        self._seen: list[object] = []
        self._state: tuple[str | None, object] = None, None
        configs = {id(c): c for m in self.modules if (c := vars(m).get("config")) is not None}
        self._configs = [vars(config) for config in configs.values() if hasattr(config, "__dict__")]
        # The block's own hooks are outside it.
        self._hooks = [t for module in self.modules[1:] for t in state_dicts.all_hooks(module)]
        self._hooks += state_dicts.global_hooks()
        tables: list[Any] = [*map(vars, self.modules), *map(state_dicts.child_table, self.modules)]
        self._views = [table.values() for table in (*tables, *self._hooks, *self._configs)]

    def state(self) -> tuple[str | None, object]:
        """Why it is broken, if it is, and the settings that may steer the block's code."""
        now = [*chain(*self._views), *map(type, self.modules), *map(_forward_of, self._classes)]
        try:
            is_same = now == self._seen
        except (RuntimeError, ValueError):  # An attribute is now another tensor or array.
            is_same = False
        if not is_same:
            self._seen, self._state = now, (self._breach(), self._settings())
        return self._state

    def _code(self) -> list[object]:
        inner = [vars(module).get("forward") for module in self.modules[1:]]
        return [*self.modules[0].modules(), *(type(m).forward for m in self.modules), *inner]

    def _breach(self) -> str | None:
        if self._code() != self._promised:
            return "a submodule or a method has been replaced"
        hooks = (hook for table in self._hooks for hook in table.values())
        if not all(pins.is_pin(hook) or state_dicts.only_tracks_modules(hook) for hook in hooks):
            return "a hook would see inside it"
        return None

    def _settings(self) -> object:
        """Modes, probabilities and back ends. One rank alone may set the rest, as when it saves."""

        def is_setting(name: str, value: Any) -> bool:
            is_public = not name.startswith("_") and type(value) in (bool, float)
            return is_public or (name.startswith("_attn_implementation") and type(value) is str)

        own = [item for module in self.modules for item in vars(module).items()]
        shared = [i for each in self._configs for i in each.items() if type(i[1]) is not bool]
        return hash(tuple(item for item in (*own, *shared) if is_setting(*item)))
