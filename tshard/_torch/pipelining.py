"""torch.distributed.pipelining, which tells a module nothing about the stage that runs it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from tshard import patches
from tshard._torch import compat


class Stage(NamedTuple):
    sends_results: bool  # Those of this very module.
    is_probing: bool  # It wants only the results' shapes, and passes uninitialised tensors.


# The stage that is running its module, and whether it is probing.
_running: ContextVar[tuple[Any, bool] | None] = ContextVar("running_stage", default=None)


def calling_stage(module: nn.Module) -> Stage | None:
    if (running := _running.get()) is None:
        return None
    stage, is_probing = running
    is_whole_stage = getattr(stage.submod, "_orig_mod", stage.submod) is module
    return Stage(is_whole_stage and not stage.is_last, is_probing)


def _run(
    is_probing: bool, usual: Callable[..., object], stage: object, *args: object, **kwargs: object
) -> object:
    token = _running.set((stage, is_probing))
    try:
        return usual(stage, *args, **kwargs)
    finally:
        _running.reset(token)


def install() -> None:
    from torch.distributed.pipelining.stage import PipelineStage, _PipelineStageBase

    patches.wrap(_PipelineStageBase, "forward_maybe_with_nosync", partial(_run, False))
    newer, older = compat.STAGE_PROBES
    probe = newer if hasattr(PipelineStage, newer) else older
    patches.wrap(PipelineStage, probe, partial(_run, True))
