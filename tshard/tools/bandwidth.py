"""Times each Triton kernel on a GPU, as a share of the bandwidth that a plain copy reaches."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from tshard.kernels import backend, selfcheck

_TOKENS, _WIDTH = 8192, 4096  # 64 MiB in 16 bits, so that a launch's fixed cost hardly counts.
_FLUSH_BYTES, _ROUNDS = 1 << 30, 9


def shares_of_a_copy(device: torch.device) -> dict[str, float]:
    """By kernel: the time to copy as many bytes as it must move, over its own time.

    Only Triton's binaries on a GPU are timed. A twin's or the interpreter's time would mislead.
    """
    if device.type != "cuda" or backend.interpreting():
        return {}
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    # The matmul's product is narrow, so that memory limits it too.
    calls = selfcheck.samples(device, torch.bfloat16, _TOKENS, _WIDTH, features=32, tuned=False)
    shares = {}
    for name, call in calls.items():
        with backend.record() as launches:
            call()
        if all(launch.backend == "triton" for launch in launches):
            moved = sum(launch.bytes_read + launch.bytes_written for launch in launches)
            source = flush.new_empty(moved // 2)  # A copy reads it once and writes it once.
            shares[name] = _milliseconds(source.clone, flush) / _milliseconds(call, flush)
    return shares


def _milliseconds(call: Callable[[], object], flush: Tensor) -> float:
    times = []
    for _ in range(_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # This empties the L2 cache, and keeps the GPU busy while the host queues the call.
        flush.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times))
