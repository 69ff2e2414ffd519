"""torch.distributed.pipelining, which tells a module nothing about the stage that runs it."""

from __future__ import annotations

import sys
import traceback
from typing import NamedTuple

from torch import nn


class Stage(NamedTuple):
    sends_results: bool  # Those of this very module.
    is_probing: bool  # It wants only the results' shapes, and passes uninitialised tensors.


def calling_stage(module: nn.Module) -> Stage | None:
    library = sys.modules.get("torch.distributed.pipelining.stage")
    frames = [
        frame
        for frame, _ in (traceback.walk_stack(None) if library else ())
        if frame.f_globals is vars(library) and "self" in frame.f_locals
    ]
    if not frames:
        return None
    stage = frames[0].f_locals["self"]
    is_whole_stage = getattr(stage.submod, "_orig_mod", stage.submod) is module
    is_probing = any("inference" in frame.f_code.co_name for frame in frames)
    return Stage(is_whole_stage and not stage.is_last, is_probing)
