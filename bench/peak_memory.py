"""A rank's peak memory: allocated bytes on a GPU, and resident bytes on a Linux CPU."""

import ctypes
import gc
import re
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class PeakMemory:
    """Counts what is used beyond the level at its creation."""

    def __init__(self, device_type):
        self.on_gpu = device_type == "cuda"
        gc.collect()
        if not self.on_gpu:
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 64 << 10)  # So a freed tensor leaves the resident set.
            libc.malloc_trim(0)
        self.base = torch.cuda.memory_allocated() if self.on_gpu else _status("VmRSS")
        self.restart()

    @staticmethod
    def stop():
        """Let the allocator keep freed memory again, which is much quicker."""
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)

    def restart(self):
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def bytes(self):
        return (torch.cuda.max_memory_allocated() if self.on_gpu else _status("VmHWM")) - self.base
