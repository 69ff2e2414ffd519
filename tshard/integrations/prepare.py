"""`prepare`, which imports a trainer's library only when it is used."""

from __future__ import annotations

import sys
from typing import TypeVar

from torch import nn

_T = TypeVar("_T")


def prepare(front_end: _T, model: nn.Module | None = None) -> _T:
    """Make a transformers `Trainer`, or an `Accelerator` with its model, fit the sharding.

    Batches are then split over the model's `local_batch` axes only. Every rank calls this.

    Args:
        front_end: A `Trainer` of transformers or TRL whose model is sharded, or an `Accelerator`.
        model: The sharded model, for an `Accelerator`.

    Returns:
        The same `front_end`.

    Raises:
        TypeError: `front_end` is neither, or is an `Accelerator` without its model.

    Example:
        ```py
        trainer = tshard.prepare(transformers.Trainer(model, arguments, train_dataset=dataset))
        trainer.train()
        ```
    """
    kinds = {kind.__name__ for kind in type(front_end).__mro__}
    if "Trainer" in kinds and "transformers.trainer" in sys.modules and hasattr(front_end, "args"):
        from tshard.integrations.huggingface.trainer import prepare_trainer

        prepare_trainer(front_end)
    elif "Accelerator" in kinds and model is not None:
        from tshard.integrations.huggingface.accelerator import prepare_accelerator

        prepare_accelerator(front_end, model)
    else:
        raise TypeError(
            f"tshard.prepare takes a transformers Trainer, or an Accelerator and the model, not a "
            f"{type(front_end).__name__} alone. For Lightning, see tshard.lightning"
        )
    return front_end
