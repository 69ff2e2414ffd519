"""Autotuning: chooses among ways to do the same work by timing them once, and remembers that.

The choices lie on disk, in Triton's cache folder. Ranks time for themselves and may choose
differently, so the ways must differ in nothing that another rank could see.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import torch

from tshard.kernels import backend

_FILE = "tshard-choice.txt"
# The choices made lately, oldest first. One that is dropped is read from disk again, not timed.
_chosen: dict[object, str] = {}
_MOST_CHOICES = 1024


def fastest(problem: object, ways: Mapping[str, Callable[[], object]], device: torch.device) -> str:
    """The name of the quickest way; that of the first where timing is impossible or unwanted.

    `problem` must have a `repr` that tells it from other problems.
    """
    first = next(iter(ways))
    if device.type != "cuda" or backend.interceptors or backend.is_deterministic():
        return first
    key = (problem, device, *ways)
    name = _chosen.get(key)
    if name is None:
        from triton.runtime.cache import get_cache_manager

        facts = problem, list(ways), torch.cuda.get_device_name(device), _versions()
        stored = get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())
        path = stored.get_file(_FILE)
        name = Path(path).read_text(errors="replace") if path else ""
        if name not in ways:
            # Timing waits for the device, which a CUDA graph's capture forbids.
            if backend.is_capturing(device):
                return first
            with torch.cuda.device(device):
                name = min(ways, key=lambda name: _milliseconds(ways[name]))
            stored.put(name, _FILE, binary=False)
        if len(_chosen) >= _MOST_CHOICES:
            _chosen.pop(next(iter(_chosen)), None)
        _chosen[key] = name
    return name


def _milliseconds(way: Callable[[], object]) -> float:
    """The median time of one way. Host sync: it waits for the device."""
    from triton import OutOfResources
    from triton.testing import do_bench

    try:
        with backend.unrecorded():
            return float(do_bench(way, warmup=5, rep=20, return_mode="median"))
    except OutOfResources:  # This GPU has too little shared memory for the tile.
        return float("inf")


@cache
def _versions() -> list[str]:
    """What a stored choice depends on: torch, Triton, and the source of these kernels."""
    import triton

    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return [torch.__version__, triton.__version__, hashlib.sha256(sources).hexdigest()]
