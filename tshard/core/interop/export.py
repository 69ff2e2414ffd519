"""An exported program would hold one rank's shards and no collectives, so exporting is refused."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import NoReturn

import torch

from tshard import patches
from tshard._torch import dynamo
from tshard.core.tensor import ShardedTensor


def _refuse(call: str) -> NoReturn:
    raise NotImplementedError(
        f"{call} cannot take a sharded model. Load tshard.full_state_dict(model) into a plain "
        "model, and give it that one"
    )


@dynamo.run_while_tracing
def refuse_export() -> None:
    if torch.compiler.is_exporting():
        _refuse("torch.export")
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        _refuse("torch.jit.trace")


def _make_module(usual: Callable[..., object], module: object, *args: object) -> object:
    parameters = module.parameters() if isinstance(module, torch.nn.Module) else ()
    if any(isinstance(parameter, ShardedTensor) for parameter in parameters):
        _refuse("torch.jit.trace")
    return usual(module, *args)


def install() -> None:
    patches.wrap(importlib.import_module("torch.jit._trace"), "make_module", _make_module)
