"""What `torch.distributed.tensor.debug` offers, on top of `explain`."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack

from tshard.tools.explain import explain
from tshard.tools.report import Report

__all__ = ["CommDebugMode"]

_OPS = {
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
}


class CommDebugMode:
    """A context that counts tshard's collectives. Each entry starts from zero."""

    def __init__(self) -> None:
        self._open, self._report = ExitStack(), Report()

    def __enter__(self) -> CommDebugMode:
        self._report = self._open.enter_context(explain())
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def get_total_counts(self) -> int:
        return len(self._report.collectives)

    def get_comm_counts(self) -> Counter[object]:
        """By the ops of `torch.ops.c10d_functional`."""
        import torch.distributed._functional_collectives  # Defines them.

        names = [_OPS.get(entry.kind, entry.kind) for entry in self._report.collectives]
        return Counter(getattr(torch.ops.c10d_functional, name) for name in names)

    def generate_comm_debug_tracing_table(self, noise_level: int = 3) -> str:
        """The report of `explain`, at any level."""
        return str(self._report)
