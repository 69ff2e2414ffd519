"""The ways to parallelise a model. `__all__` has the public styles, and DDP's wrapper."""

from tshard.parallel.ddp_wrapper import DistributedDataParallel
from tshard.parallel.expert.style import ExpertParallel
from tshard.parallel.tensor.styles import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

__all__ = [
    "ColwiseParallel",
    "DistributedDataParallel",
    "ExpertParallel",
    "ParallelStyle",
    "PrepareModuleInput",
    "PrepareModuleInputOutput",
    "PrepareModuleOutput",
    "RowwiseParallel",
    "SequenceParallel",
    "loss_parallel",
    "parallelize_module",
]
