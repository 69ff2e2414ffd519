"""Our kernels as `torch.library` ops, so that a graph can hold them.

A kernel becomes an op where eager mode would launch it with Triton. Elsewhere its torch twin is
traced, which lets the compiler fuse it.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tshard.kernels import attention, backend, embedding, norms, softmax
from tshard.kernels.boxes import Box, Span
from tshard.kernels.move import Reduce

_NORM = "Tensor grad, Tensor x, int ndims, Tensor? mean, Tensor rstd, Tensor? weight"
_SIGNATURES: dict[Callable[..., Any], str] = {
    attention.merge: "(Tensor total, Tensor total_lse, Tensor part, Tensor part_lse) "
    "-> (Tensor, Tensor)",
    embedding.lookup: "(Tensor table, Tensor indices, int[] spans) -> Tensor",
    embedding.lookup_backward: "(Tensor grad, Tensor indices, int[] spans, int? padding) -> Tensor",
    norms.moments: "(Tensor x, int[] dims, bool centred=True) -> Tensor",
    norms.normalize: "(Tensor x, int ndims, Tensor gathered, Tensor? weight, Tensor? bias, "
    "float eps) -> (Tensor, Tensor, Tensor)",
    norms.backward_stats: f"({_NORM}) -> Tensor",
    norms.backward: f"({_NORM}, Tensor? sums, int count, bool[] mask) -> (Tensor, Tensor, Tensor)",
    softmax.row_stats: "(Tensor x, int[] dims) -> Tensor",
    softmax.finish: "(Tensor x, int dim, Tensor gathered, bool log, ScalarType dtype) -> Tensor",
    softmax.backward_stats: "(Tensor grad, Tensor output, int dim, bool log) -> Tensor",
    softmax.backward: "(Tensor grad, Tensor output, int dim, Tensor sums, bool log, "
    "ScalarType dtype) -> Tensor",
    softmax.cross_entropy_backward: "(Tensor log_probs, int dim, Tensor target, Tensor picked, "
    "int[] spans, ScalarType dtype, Tensor? uniform=None) -> Tensor",
}

_library = torch.library.Library("tshard", "DEF")


def _define(
    name: str, signature: str, real: Callable[..., object], fake: Callable[..., object]
) -> Any:
    _library.define(name + signature)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tshard::{name}", fake, lib=_library)
    return getattr(torch.ops.tshard, name).default


def _register(kernel: Callable[..., Any], signature: str) -> Callable[..., Any]:
    """On fake tensors the kernel's twin runs, and so gives the shapes of the results."""
    function = inspect.unwrap(kernel)
    names = [part.split()[-1] for part in signature.split(") ->")[0].split(",")]

    def run(*args: Any) -> Any:
        given = [
            [Span(*item[i : i + 3]) for i in range(0, len(item), 3)] if name == "spans" else item
            for name, item in zip(names, args, strict=False)
        ]
        results = function(*given)
        if isinstance(results, Tensor):
            return results.contiguous()
        return tuple(None if result is None else result.contiguous() for result in results)

    op = _define(f"{kernel.__module__.rpartition('.')[2]}_{kernel.__name__}", signature, run, run)

    # An op's schema has no type for a list of spans, so they go in flat, and `run` regroups them.
    def call(*args: Any) -> Any:
        return op(
            *(
                [n for span in item for n in span] if name == "spans"
                else [item] if name == "dims" and isinstance(item, int)
                else item
                for name, item in zip(names, args, strict=False)
            )
        )  # fmt: skip

    return call


_ops = {kernel: _register(kernel, signature) for kernel, signature in _SIGNATURES.items()}


def _stand_in(kernel: Callable[..., object], first: Tensor) -> Callable[..., object] | None:
    """The kernel's op if eager mode would use Triton here, and else None, to trace its twin."""
    choice = os.environ.get("TSHARD_KERNELS") or (first.is_cuda and backend.has_triton())
    return (
        _ops[kernel]
        if choice in ("triton", True) and first.dtype in backend.TRITON_DTYPES
        else None
    )


@contextmanager
def registered_kernels() -> Iterator[None]:
    """Inside the block, calling a kernel puts its op in the graph."""
    backend.stand_ins.append(_stand_in)
    try:
        yield
    finally:
        backend.stand_ins.pop()


def _reduce(terms: Tensor, kind: str, p: float, dtype: torch.dtype) -> Tensor:
    """Combine the rows of a matrix in order, in at least fp32."""
    result, (count, size) = terms.new_empty(terms.shape[1], dtype=dtype), terms.shape
    parts = tuple(i * size for i in range(count))
    Reduce([Box((size,), 0, (1,), 0, (1,), parts=parts)], kind, p)([terms.contiguous()], [result])
    return result


def _after(tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
    """A copy that depends on `others`, as it does on the ranks whose shards are not empty."""
    return tensor.clone()


reduce: Callable[[Tensor, str, float, torch.dtype], Tensor] = _define(
    "reduce",
    "(Tensor terms, str kind, float p, ScalarType dtype) -> Tensor",
    _reduce,
    lambda terms, kind, p, dtype: terms.new_empty(terms.shape[1], dtype=dtype),
)
after: Callable[[Tensor, Sequence[Tensor]], Tensor] = _define(
    "after", "(Tensor tensor, Tensor[] others) -> Tensor", _after, _after
)
