"""Cross-entropy for a piece of logits [rows, classes], which it overwrites with their gradient.

With all classes at hand that is one launch. A rank that holds only some first takes its statistics,
and launches again with the log-sum-exp over all ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tshard.kernels import backend, rows

_TWIN_BLOCK = 2**20  # Elements that the twin widens at a time.


class Scoring(NamedTuple):
    """The softmax sees `scale * logits`, or with a cap `cap * tanh(scale * logits)`."""

    scale: float = 1.0
    cap: float | None = None
    on_target: float = 1.0  # The wanted probabilities: this on the target, plus `on_each`.
    on_each: float = 0.0


def cross_entropy_(
    logits: Tensor,
    targets: Tensor,
    scoring: Scoring,
    weights: Tensor | None = None,
    log_total: Tensor | None = None,
) -> Tensor:
    """Returns [3, rows]: the scores' log-sum-exp, the target's score, and the scores' sum.

    Args:
        logits: With `weights`, they become the gradient of the rows' weighted losses.
        targets: Each row's target, as an int64 column of `logits`, or -1 if it is none of them.
        scoring: How logits become scores, and which probabilities are wanted.
        weights: One for each row, in the compute dtype.
        log_total: The log-sum-exp over all ranks, if it is known. Nothing is then returned.
    """
    if logits.dim() != 2 or any(
        each is not None and each.shape != logits.shape[:1]
        for each in (targets, weights, log_total)
    ):
        raise ValueError(f"cross_entropy_ needs one value for each row of {tuple(logits.shape)}")
    count, wide = len(logits) * (log_total is None), backend.compute_dtype(logits.dtype)
    stats = logits.new_empty((3, count), dtype=wide)
    if triton := backend.use_triton(logits) and logits.numel() > 0:
        plan, (scale, cap, on_target, on_each) = rows.tiling([logits], (1,)), scoring
        per_row = [None if t is None else t.contiguous() for t in (targets, weights, log_total)]
        rows.launch(
            "loss.cross_entropy", [logits], plan, plan.row_blocks, plan.column_tiles, *per_row,
            stats, float(scale), float(cap or 1), float(on_target), float(on_each),
            CAPPED=cap is not None,
        )  # fmt: skip
    else:
        step = backend.ceil_div(_TWIN_BLOCK, max(logits.shape[1], 1))
        for some in (slice(start, start + step) for start in range(0, len(logits), step)):
            given = [None if each is None else each[some] for each in (weights, log_total)]
            _twin(logits[some], targets[some, None], scoring, *given, stats=stats[:, some])
    backend.note("loss.cross_entropy", triton, [logits], [None if weights is None else logits])
    return stats


def _twin(
    logits: Tensor,
    targets: Tensor,
    scoring: Scoring,
    weights: Tensor | None = None,
    log_total: Tensor | None = None,
    *,
    stats: Tensor,
) -> None:
    scores = logits.to(stats.dtype) * scoring.scale
    slope: Tensor | float = scoring.scale
    if scoring.cap is not None:
        tanh = scores.tanh()
        scores, slope = scoring.cap * tanh, scoring.cap * scoring.scale * (1 - tanh * tanh)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    if log_total is None:
        log_total = scores.logsumexp(1)
        stats.copy_(torch.stack([log_total, scores.where(is_target, 0).sum(1), scores.sum(1)]))
    if weights is not None:
        gradient = scores.sub_(log_total[:, None]).exp_().sub_(scoring.on_each)
        gradient.sub_(is_target.to(gradient.dtype), alpha=scoring.on_target)
        logits.copy_(gradient.mul_(slope).mul_(weights[:, None]))
