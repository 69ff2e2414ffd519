"""Parameter groups, FSDP's units: the parameters of one block, such as a transformer layer."""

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


class ParamGroup:
    """A module, and the parameters that are gathered while it runs.

    Each parameter is given as all the slots that hold it, since it may be tied. A module that lies
    around or beside the blocks has a root group, with what the blocks leave over or share.
    """

    def __init__(
        self, name: str, module: nn.Module, slots: list[list[Slot]], is_root_group: bool
    ) -> None:
        self.name, self.module, self.slots, self.is_root_group = name, module, slots, is_root_group
        self.runs = 0
        self.writes_weights = False  # Its forward has been seen to change them.
        self.hides_writes = False  # It did so in a way that only a look at the values finds.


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
    """The children of a container, if a class repeats among those that have parameters."""
    if not isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
        return []
    members = [child for child in module.children() if next(child.parameters(), None) is not None]
    kinds = [type(member) for member in members]
    return members if len(set(kinds)) < len(kinds) else []


def _outermost(module: nn.Module, chosen: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        can_run = type(child).forward is not nn.Module.forward
        yield from [child] if child in chosen and can_run else _outermost(child, chosen)


def divide(model: nn.Module, members: Sequence[nn.Module]) -> dict[nn.Module, ParamGroup]:
    """A group for each member, in order, and then a root group for each module outside them."""
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    members = [member for member in members if member in names]
    inside = {module for member in members for module in member.modules()}
    outside = [module for module in names if module not in inside]
    slots = _slots_in(names)

    # A parameter that two blocks share, or that is tied to one outside, belongs to the root.
    of_root = set(_slots_in(outside))
    seen = set(of_root)
    for member in members:
        own = _slots_in(member.modules()).keys()
        of_root |= seen & own
        seen |= own

    groups = {}
    for module in (*members, *outside):
        is_root_group, below = module not in inside, _slots_in(module.modules())
        if below:
            kept = [slots[key] for key in below if (key in of_root) == is_root_group]
            groups[module] = ParamGroup(names[module], module, kept, is_root_group)
    return groups


def _slots_in(modules: Iterable[nn.Module]) -> dict[int, list[Slot]]:
    """By the parameter's id."""
    slots: dict[int, list[Slot]] = {}
    for table in map(parameter_table, modules):
        for name, parameter in table.items():
            if parameter is not None:
                slots.setdefault(id(parameter), []).append(Slot(table, name))
    return slots
