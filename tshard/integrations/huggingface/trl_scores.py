"""TRL's per-token scores, from a head that is split by vocabulary and stays so.

TRL's own kernel needs the whole head. Here rows go through each rank's part in pieces, and the
ranks exchange a few numbers for each row. Backward makes a piece's logits again.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tshard.core.tensor import ShardedTensor, spec_of
from tshard.integrations.trainers import plain
from tshard.parallel.loss.fused import linear_cross_entropy

_ROWS = 1024
_EXTRAS = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"  # In TRL's order.


def _scores(
    usual: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *rest: Any
) -> Any:
    is_split = isinstance(weight, ShardedTensor) and spec_of(weight).axes_of(0)
    is_known = len(rest) == 7 and rest[5] is None and rest[6] is None  # No subsets of the classes.
    if not (is_split and is_known and len(hidden)):
        return usual.apply(*plain((hidden, weight, bias, targets, *rest)))
    temperature, _, cap, scale, wanted = rest[:5]
    hidden, options = hidden.to(weight.dtype), {"logit_scale": scale / temperature}
    options |= {"softcap": cap and cap / temperature}
    if not any(name in wanted for name in _EXTRAS):
        losses = linear_cross_entropy(hidden, weight, targets, bias, reduction="none", **options)
        return -plain(losses), *[None] * (len(_EXTRAS) + 1)
    pieces = [
        checkpoint(_of_piece, rows, weight, bias, own, wanted, use_reentrant=False, **options)
        for rows, own in zip(hidden.split(_ROWS), plain(targets).split(_ROWS), strict=True)
    ]
    joined = [None if each[0] is None else torch.cat(each) for each in zip(*pieces, strict=True)]
    return *joined, None


def _of_piece(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    wanted: tuple[str, ...],
    logit_scale: float,
    softcap: float | None,
) -> list[Tensor | None]:
    scores = torch.nn.functional.linear(rows, weight, bias).float() * logit_scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    log_probs = scores.log_softmax(1)
    extras = {
        "entropy": lambda: -(log_probs.exp() * log_probs).sum(1),
        "log_sum_sq_probs": lambda: (2 * log_probs.detach()).logsumexp(1),
        "mean_logits": lambda: scores.detach().mean(1),
        "is_top1": lambda: scores.detach().argmax(1) == targets,
    }
    picked = -torch.nn.functional.nll_loss(log_probs, targets, reduction="none")
    return plain([picked, *(extras[name]() if name in wanted else None for name in _EXTRAS)])


def install() -> None:
    trl: Any = sys.modules["trl.trainer.utils"]
    if (usual := getattr(trl, "_ChunkedLogProbFunction", None)) is not None:
        trl._ChunkedLogProbFunction = SimpleNamespace(apply=lambda *args: _scores(usual, *args))
