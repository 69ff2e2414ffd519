"""Which line and module of the user's program is running. During backward, the forward's."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tshard import events
from tshard._torch import autograd


class Line(NamedTuple):
    file: str
    number: int
    source: str

    def __str__(self) -> str:
        inside_package = self.file.rpartition(f"-packages{os.sep}")[2]
        return f"{inside_package.removeprefix(os.getcwd() + os.sep)}:{self.number}"


class Origin(NamedTuple):
    line: Line | None = None  # The innermost one outside torch and tshard.
    caller: Line | None = None  # If that is in an installed package, the user's own.
    module: str | None = None


class _Stack(list[str]):
    """What an autograd node remembers of its making. Torch prints the strings after an error."""

    origin: Origin


_names = WeakIdKeyDictionary()  # Of modules, as seen from the outermost one that was called.
_owners = WeakIdKeyDictionary()  # Parameter -> its module's name.
_latest: dict[str | None, Origin] = {}  # By module name.
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TYPED_CODE = ("<stdin>", "<string>", "<doctest")


@contextmanager
def tracing() -> Iterator[None]:
    """Have the autograd nodes that are made in the block remember their origin."""
    try:
        with autograd.nodes_remembering(_remember):
            yield
    finally:
        _latest.clear()


def _remember() -> list[str]:
    stack = _Stack()
    stack.origin = origin = current()
    _latest[origin.module] = origin
    for line in filter(None, (origin.caller, origin.line)):
        stack.append(f'  File "{line.file}", line {line.number}\n    {line.source}\n')
    return stack


def current() -> Origin:
    """Where the running op comes from: its line, the user's line, and its module."""
    frames = list(_frames(sys._getframe(1)))
    node = autograd.running_node()
    if node is None:
        return _origin_of(frames)
    # Recomputation, hooks and the user's own backward functions have lines of their own.
    codes = [frame.f_code for frame in frames]
    inner = (
        frames[: codes.index(autograd.BACKWARD_CODE)] if autograd.BACKWARD_CODE in codes else frames
    )
    live, forward = _origin_of(inner), _forward_origin(node)
    if live.line is not None:
        return live._replace(caller=live.caller or (forward and forward.caller))
    return forward or _origin_of(frames)


def _forward_origin(node: object) -> Origin | None:
    """Where forward was when it made this autograd node."""
    # A parameter's node can outlive a step, and so be older than the block.
    parameter = getattr(node, "variable", None)
    owner = None if parameter is None else _owners.get(parameter)
    origin: Origin | None = getattr(autograd.remembered_by(node), "origin", None)
    return origin or (_latest.get(owner) if owner else None)


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _origin_of(frames: list[FrameType]) -> Origin:
    shown = [frame for frame in frames if not _is_plumbing(frame)]
    own = next((frame for frame in shown if not _is_installed(frame.f_code.co_filename)), None)
    calls = [frame for frame in frames if frame.f_code is autograd.MODULE_CALL_CODE]
    return Origin(
        _line(shown[0]) if shown else None,
        _line(own) if own and own is not shown[0] else None,
        _name(calls[0].f_locals["self"], calls[-1].f_locals["self"]) if calls else None,
    )


def _is_installed(file: str) -> bool:
    return f"site-packages{os.sep}" in file or f"dist-packages{os.sep}" in file


def _is_plumbing(frame: FrameType) -> bool:
    """Python's, torch's and our own code, and what the compiler generates."""
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    if file.startswith("<"):
        return module != "__main__" and not file.startswith(_TYPED_CODE)
    is_standard = file.startswith(_STANDARD_LIBRARY) and not _is_installed(file)
    return is_standard or file.startswith(events.LIBRARIES) or module.startswith("torch._")


def _line(frame: FrameType) -> Line:
    file, number = frame.f_code.co_filename, frame.f_lineno or 0
    return Line(file, number, linecache.getline(file, number).strip())


def _name(module: nn.Module, outermost: nn.Module) -> str:
    if module not in _names or outermost not in _names:
        for name, child in outermost.named_modules():
            _names[child] = name or type(child).__name__
            for parameter in child.parameters(recurse=False):
                _owners[parameter] = _names[child]
    return str(_names.setdefault(module, type(module).__name__))
