"""Runs each Triton kernel against its torch twin, to show that they work on this machine."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tshard.kernels import attention, backend, embedding, loss, matmul, norms, philox, softmax
from tshard.kernels.boxes import Box, Span
from tshard.kernels.move import Copy, Reduce

Sample = Callable[[], object]

TWIN_ONLY = "the torch twin runs; Triton is not in use"


class Result(NamedTuple):
    name: str
    ok: bool
    detail: str


def check_all(device: torch.device | str) -> list[Result]:
    """One result for each kernel, on small inputs. Nothing raises, and no generator advances.

    Where Triton is not in use, each result is that of running the twin alone, and says so.
    """
    details: dict[str, list[tuple[bool, str]]] = {}
    for dtype, width in [(torch.bfloat16, 48), (torch.float32, 37)]:  # Vector and scalar loads.
        try:
            calls = samples(device, dtype, 16, width, tuned=False)
        except Exception as error:
            return [Result("inputs", False, _describe(error))]
        for name, sample in calls.items():
            details.setdefault(name, []).append(_check(sample, dtype))
    return [Result(name, *min(outcomes)) for name, outcomes in details.items()]


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _check(sample: Sample, dtype: torch.dtype) -> tuple[bool, str]:
    try:
        with backend.twins():
            expected = sample()
        with backend.record() as launches:
            actual = sample()
        # Loose enough for a matmul in TF32; a broken kernel is off by far more.
        tolerance = 0.03 if dtype.itemsize == 2 else 0.003
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    except Exception as error:
        return False, _describe(error)
    if all(launch.backend == "triton" for launch in launches):
        return True, "the Triton kernel equals its twin"
    return True, TWIN_ONLY


def samples(
    device: torch.device | str,
    dtype: torch.dtype,
    tokens: int,
    width: int,
    ranks: int = 2,
    features: int = 32,
    tuned: bool = True,
) -> dict[str, Sample]:
    """A call of each kernel, as one of `ranks` makes it for a [tokens, width] shard.

    The matmul's product has `features` columns. Unless `tuned`, it takes a fixed tile, since the
    tuner may pick torch's GEMM and so leave the kernel out. The compile tests and the benchmarks
    use these too.
    """
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    x, grad, weight, bias = (
        normal(tokens, width), normal(tokens, width), normal(width), normal(width)
    )  # fmt: skip
    whole, picked = ranks * width, normal(tokens, dtype=torch.float32)
    columns = [Span(whole, whole - width, width)]
    layout, stream = [[Span(tokens, 0, tokens)], columns], philox.Stream(1, 4, 270336)
    target = torch.randint(whole, (tokens,), generator=generator, device=device)
    rows = [Span(ranks * tokens, 0, tokens)]
    indices = torch.randint(ranks * tokens, (tokens,), generator=generator, device=device)
    with backend.twins():
        stats = torch.stack([softmax.row_stats(x, 1)] * ranks)
        log_probs = softmax.finish(x, 1, stats, True, dtype)
        row_sums = softmax.backward_stats(grad, log_probs, 1, True)
        moments = torch.stack([norms.moments(x, 1)] * ranks)
        _, mean, rstd = norms.normalize(x, 1, moments, weight, bias, 1e-5)
        sums = norms.backward_stats(grad, x, 1, mean, rstd, weight)
    block = width // ranks
    pack = Copy([Box((ranks, tokens, block), 0, (block, width, 1), 0, (tokens * block, block, 1))])
    size = tokens * block
    add = Reduce([Box((size,), 0, (1,), 0, (1,), parts=tuple(range(0, ranks * size, size)))], "sum")
    sequences, matrix = x.view(2, -1, width), (normal(features, width) / width**0.5).T

    def moved(move: Copy | Reduce, size: int) -> Tensor:
        out = x.new_empty(size)
        move([x], [out])
        return out

    def filled(kind: str) -> Tensor:
        out = x.new_empty(x.shape)
        philox.fill(out, layout, (whole, 1), kind, 0.25, 1.0, stream)
        return out

    def turned_into_gradient() -> tuple[Tensor, Tensor]:
        """It works in place, so the copy is timed with it."""
        logits = x.clone()
        return loss.cross_entropy_(logits, target % width, loss.Scoring(), picked), logits

    def multiplied() -> Tensor:
        is_fixed = not tuned and backend.use_triton(x)
        tile = matmul.tiles_for(dtype.itemsize)[-1] if is_fixed else None  # The smallest.
        return matmul.scattered_matmul(sequences, matrix, None, 1, ranks, tile)

    return {
        "move.Copy": lambda: moved(pack, ranks * size),
        "move.Reduce": lambda: moved(add, size),
        "softmax.row_stats": lambda: softmax.row_stats(x, 1),
        "softmax.finish": lambda: softmax.finish(x, 1, stats, True, dtype),
        "softmax.backward_stats": lambda: softmax.backward_stats(grad, x, 1, False),
        "softmax.backward": lambda: softmax.backward(grad, log_probs, 1, row_sums, True, dtype),
        "softmax.cross_entropy_backward": lambda: softmax.cross_entropy_backward(
            log_probs, 1, target, picked, columns, dtype
        ),
        "loss.cross_entropy": turned_into_gradient,
        "norms.moments": lambda: norms.moments(x, 1),
        "norms.normalize": lambda: norms.normalize(x, 1, moments, weight, bias, 1e-5),
        "norms.backward_stats": lambda: norms.backward_stats(grad, x, 1, mean, rstd, weight),
        "norms.backward": lambda: norms.backward(
            grad, x, 1, mean, rstd, weight, sums, whole, (True, True, True)
        ),
        "attention.merge": lambda: attention.merge(x, picked, grad, -picked),
        "embedding.lookup": lambda: embedding.lookup(x, indices, rows),
        "embedding.lookup_backward": lambda: embedding.lookup_backward(grad, indices, rows, None),
        "philox.fill(uniform)": lambda: filled("uniform"),
        "philox.fill(normal)": lambda: filled("normal"),
        "philox.dropout": lambda: philox.dropout(x, layout, (whole, 1), 0.1, stream),
        "matmul.scattered_matmul": multiplied,
    }
