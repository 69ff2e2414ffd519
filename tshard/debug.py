"""What `torch.distributed.tensor.debug` offers, on top of `explain`."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack

from tshard.tools.explain import explain
from tshard.tools.report import Report

__all__ = ["CommDebugMode"]

# The collectives whose op in `torch.ops.c10d_functional` has another name.
_OPS = {
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
}


class CommDebugMode:
    """A context that counts this rank's collectives, as DTensor's class of that name does.

    It counts only those that tshard issues, and starts from zero each time it is entered.
    `tshard.explain` also says why each one ran.

    Example:
        ```python
        with CommDebugMode() as mode:
            model(x).sum().backward()
        print(mode.get_total_counts())
        ```
    """

    def __init__(self) -> None:
        self._open, self._report = ExitStack(), Report()

    def __enter__(self) -> CommDebugMode:
        self._report = self._open.enter_context(explain())
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def get_total_counts(self) -> int:
        """Count the collectives of all kinds.

        Returns:
            How many ran since the context was last entered.
        """
        return len(self._report.collectives)

    def get_comm_counts(self) -> Counter[object]:
        """Count the collectives of each kind.

        Returns:
            The counts by op, such as `torch.ops.c10d_functional.all_reduce`.
        """
        import torch.distributed._functional_collectives  # Defines them.

        names = [_OPS.get(entry.kind, entry.kind) for entry in self._report.collectives]
        return Counter(getattr(torch.ops.c10d_functional, name) for name in names)

    def generate_comm_debug_tracing_table(self, noise_level: int = 3) -> str:
        """Describe each collective and its cause.

        Args:
            noise_level: Ignored; DTensor's method takes it.

        Returns:
            The report of `tshard.explain`, as text.
        """
        return str(self._report)
