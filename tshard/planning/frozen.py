"""The Python state that a captured model may have read, so that a change to it can be noticed.

That is the attributes of its modules and of the objects that they hold, and the globals and closure
variables of the user's own functions. Tensors count by identity, since a plan reads them afresh.
"""

from __future__ import annotations

import inspect
import operator
import os
import random
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from tshard import events
from tshard.parallel.input_check import InputCheck
from tshard.parallel.state import ModelState
from tshard.planning.naming import PLAIN

_OURS = InputCheck, ModelState  # Their counters change with each call, and no model reads them.
_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib")),
    *events.LIBRARIES,
)
_DEPTH = 4  # How far to follow objects that are not modules.
_LONGEST = 1000  # A longer container holds data, not settings.


class FrozenState:
    def __init__(self, model: nn.Module) -> None:
        self._seen: dict[int, object] = {}
        self._empty: list[Any] = []  # Most are a module's tables of hooks.
        self._containers: list[tuple[Any, list[object]]] = []
        self._variables: list[tuple[Callable[[], object], object]] = []
        self.names: set[str] = set()  # That the user's own code mentions.
        self._random = random.getstate()
        for module in model.modules():
            self._seen[id(module)] = module
        for module in model.modules():
            self._visit(vars(module), _DEPTH)
            for kind in type(module).__mro__:
                self._visit(kind, _DEPTH)

    def holds(self) -> bool:
        if any(self._empty):
            return False
        for container, old in self._containers:
            if not _are_same(_contents(container), old):
                return False
        return _are_same(
            [read() for read, _ in self._variables], [old for _, old in self._variables]
        )

    def restore(self) -> bool:
        """Undo all changes to attributes and containers. Say whether anything had changed."""
        is_unchanged = self.holds() and random.getstate() == self._random
        random.setstate(self._random)
        for container, old in (*self._containers, *((each, []) for each in self._empty)):
            if not _are_same(_contents(container), old):
                container.clear()
                if isinstance(container, dict):
                    half = len(old) // 2
                    container.update(zip(old[:half], old[half:], strict=True))
                else:
                    (container.extend if isinstance(container, list) else container.update)(old)
        return not is_unchanged

    def _visit(self, item: object, depth: int) -> None:
        if isinstance(item, (*PLAIN, Tensor, *_OURS)) or depth < 0 or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        for child in self._children(item):
            self._visit(child, depth - 1)

    def _children(self, item: object) -> Iterable[object]:
        if isinstance(item, (dict, list, set)) and len(item) <= _LONGEST:
            contents = _contents(item)
            self._containers.append((item, contents)) if contents else self._empty.append(item)
            return contents
        if isinstance(item, tuple):
            return item[:_LONGEST]
        if isinstance(item, partial):
            return item.func, item.args, item.keywords
        if isinstance(item, (MethodType, staticmethod, classmethod)):
            return item.__func__, getattr(item, "__self__", None)
        if isinstance(item, (FunctionType, type, ModuleType)):
            return list(self._watch_variables(item)) if _is_users_own(item) else ()
        return (vars(item), type(item)) if hasattr(item, "__dict__") else ()

    def _watch_variables(self, item: FunctionType | type | ModuleType) -> Iterator[object]:
        readers: list[Callable[[], object]]
        if isinstance(item, FunctionType):
            names = set(_names_in(item.__code__))
            self.names |= names
            readers = [partial(item.__globals__.get, n) for n in names if n in item.__globals__]
            readers += [partial(_cell_contents, cell) for cell in item.__closure__ or ()]
        else:
            names = {name for name in vars(item) if isinstance(item, type) or name in self.names}
            readers = [partial(vars(item).get, name) for name in names if not name.startswith("__")]
        for read in readers:
            self._variables.append((read, read()))
            yield read()


def _contents(container: Any) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _are_same(new: list[object], old: list[object]) -> bool:
    return len(new) == len(old) and (
        all(map(operator.is_, new, old)) or all(map(_is_same, new, old))
    )


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, PLAIN) and new == old)


def _cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_users_own(item: FunctionType | type | ModuleType) -> bool:
    if isinstance(item, FunctionType):
        return not item.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    module = inspect.getmodule(item)
    is_main = module is None or module.__name__ == "__main__"
    return is_main or not (getattr(module, "__file__", None) or _LIBRARIES[0]).startswith(
        _LIBRARIES
    )
