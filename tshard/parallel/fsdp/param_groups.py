"""Parameter groups, FSDP's units: the parameters of one block, such as a transformer layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from tshard._torch.state_dicts import buffer_table, parameter_table
from tshard.parallel.fsdp.options import Unit, units_by_module
from tshard.parallel.place_params import matches
from tshard.parallel.wrappers import outermost_wrappers, unwrapped

Blocks = Sequence[str | type[nn.Module]]  # Patterns of submodules' names, or their classes.


class Slot(NamedTuple):
    """Where a module finds one of its parameters."""

    table: dict[str, Tensor | None]
    name: str
    module: nn.Module

    def restore(self, weight: Tensor, parameter: Tensor | None) -> None:
        """Put the parameter back in its gathered weight's place, unless that has been given away.

        A parametrization that lasts for one call, as peft's on experts, leaves it as a buffer.
        """
        if self.table.get(self.name) is weight:
            self.table[self.name] = parameter
        elif buffer_table(self.module).get(self.name) is weight:
            del buffer_table(self.module)[self.name]
            self.table[self.name] = parameter


class ParamGroup:
    """A module, and the parameters that are gathered while it runs.

    Each parameter is given as all the slots that hold it, since it may be tied. A module that lies
    around or beside the blocks has a root group, with what the blocks leave over or share.
    """

    def __init__(
        self, name: str, module: nn.Module, slots: list[list[Slot]], is_root_group: bool, unit: Unit
    ) -> None:
        self.name, self.module, self.slots, self.is_root_group = name, module, slots, is_root_group
        self.unit = unit
        self.nested: set[nn.Module] = set()  # The blocks inside this one, from earlier calls.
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
    kinds = [type(unwrapped(member)) for member in members]
    return members if len(set(kinds)) < len(kinds) else []


def _outermost(module: nn.Module, chosen: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if child in chosen and can_run(child) else _outermost(child, chosen)


def can_run(module: nn.Module) -> bool:
    return type(unwrapped(module)).forward is not nn.Module.forward


def divide(
    model: nn.Module, blocks: Sequence[nn.Module], units: dict[nn.Module, Unit]
) -> dict[nn.Module, ParamGroup]:
    """A group for each block, in order, and then a root group for each module outside them.

    A block's group is on the last wrapper around it, so that no hook lies inside a compiled region.
    """
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    wrappers, unit_of = outermost_wrappers(model), units_by_module(model, units)
    chosen = {wrappers[block] for block in blocks if block in wrappers}
    below = {module: set(module.modules()) for module in names if module in chosen}
    inside = {module for modules in below.values() for module in modules}
    outside = [module for module in names if module not in inside]
    slots, owners = _slots_in(names), _owners(below, outside)

    groups = {}
    for module in (*below, *outside):
        is_root_group, keys = module not in inside, _slots_in(module.modules())
        if keys:
            owner, unit = None if is_root_group else module, unit_of[unwrapped(module)]
            kept = [slots[key] for key in keys if owners.get(key) is owner]
            group = groups[module] = ParamGroup(names[module], module, kept, is_root_group, unit)
            group.nested = set() if is_root_group else (below[module] & chosen) - {module}
    return groups


def _owners(
    below: dict[nn.Module, set[nn.Module]], outside: list[nn.Module]
) -> dict[int, nn.Module | None]:
    """By a parameter's id, the innermost block around all of its uses.

    So one that two blocks share, or that is tied to one outside them, belongs to the root.
    """
    holders: dict[int, list[nn.Module]] = {}
    uses = {block: _slots_in(modules) for block, modules in below.items()}
    for block, slots in uses.items():
        for key in slots:
            holders.setdefault(key, []).append(block)
    owners: dict[int, nn.Module | None] = dict.fromkeys(_slots_in(outside))
    for key, blocks in holders.items():
        most = max(len(uses[block][key]) for block in blocks)
        around_all = [
            block
            for block in blocks
            if len(uses[block][key]) == most
            and all(other in below[block] or block in below[other] for other in blocks)
        ]
        owners.setdefault(key, min(around_all, key=lambda block: len(below[block]), default=None))
    return owners


def _slots_in(modules: Iterable[nn.Module]) -> dict[int, list[Slot]]:
    """By the parameter's id."""
    slots: dict[int, list[Slot]] = {}
    for module in modules:
        table = parameter_table(module)
        for name, parameter in table.items():
            if parameter is not None:
                slots.setdefault(id(parameter), []).append(Slot(table, name, module))
    return slots
