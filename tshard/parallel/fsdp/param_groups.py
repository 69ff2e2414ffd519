"""Which parameters travel together: those of one member of a stack of repeated modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from tshard._torch.state_dicts import parameter_table
from tshard.parallel.place_params import matches

Blocks = Sequence[str | type[nn.Module]]  # Patterns of submodules' names, or their classes.


class Slot(NamedTuple):
    """Where a module finds one of its parameters."""

    table: dict[str, Tensor | None]
    name: str


class Block:
    """A module, and for each parameter that is gathered while it runs, all the slots that hold it.

    A block that `is_frame` lies around or beside the others. It has what they leave over.
    """

    def __init__(
        self, name: str, module: nn.Module, slots: list[list[Slot]], is_frame: bool
    ) -> None:
        self.name, self.module, self.slots, self.is_frame = name, module, slots, is_frame
        self.runs = 0
        self.changes_weights = False  # Its forward writes to them behind autograd's back.


def choose_blocks(model: nn.Module, given: Blocks | None) -> list[nn.Module]:
    """The outermost modules that are named, or by default that belong to a stack."""
    named = dict(model.named_modules())
    if given is None:
        chosen = {member for module in named.values() for member in _stack_in(module)}
    else:
        chosen = set()
        for each in [given] if isinstance(given, (str, type)) else given:
            if isinstance(each, type):
                found = [module for module in named.values() if isinstance(module, each)]
                if not found:
                    raise ValueError(f"shard_module: the model has no {each.__name__} for `blocks`")
            else:
                found = [named[name] for name in matches(each, named, "submodule")]
            chosen.update(found)
    return list(dict.fromkeys(_outermost(model, chosen)))


def _stack_in(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
        return []
    members = [child for child in module.children() if next(child.parameters(), None) is not None]
    kinds = [type(member) for member in members]
    return members if len(set(kinds)) < len(kinds) else []


def _outermost(module: nn.Module, chosen: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        can_run = type(child).forward is not nn.Module.forward
        yield from [child] if child in chosen and can_run else _outermost(child, chosen)


def divide(model: nn.Module, members: Sequence[nn.Module]) -> dict[nn.Module, Block]:
    """A block for each member, in order, and a frame for each module outside them."""
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    members = [member for member in members if member in names]
    inside = {module for member in members for module in member.modules()}
    outside = [module for module in names if module not in inside]
    slots = _slots_in(names)
    seen, shared = set(_slots_in(outside)), set()
    for member in members:
        own = _slots_in(member.modules())
        shared |= seen & own.keys()
        seen |= own.keys()
    left_over = shared | _slots_in(outside).keys()
    blocks = {}
    for module in (*members, *outside):
        is_frame, own = module not in inside, _slots_in(module.modules())
        if own:
            kept = [slots[key] for key in own if (key in left_over) == is_frame]
            blocks[module] = Block(names[module], module, kept, is_frame)
    return blocks


def _slots_in(modules: Iterable[nn.Module]) -> dict[int, list[Slot]]:
    """By the parameter's id."""
    slots: dict[int, list[Slot]] = {}
    for table in map(parameter_table, modules):
        for name, parameter in table.items():
            if parameter is not None:
                slots.setdefault(id(parameter), []).append(Slot(table, name))
    return slots
