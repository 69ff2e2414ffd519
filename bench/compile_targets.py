"""Compiles the launches that the library makes for a GPU that need not be present."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tshard.kernels import backend

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}


class Resources(NamedTuple):
    """What a compiled kernel uses. The widths are those of its widest global load and store."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bits: int
    store_bits: int


class Binary(NamedTuple):
    """One launch, compiled. Launches that share a binary have the same `key`."""

    name: str
    target: str
    key: str
    assembly: str  # PTX or AMDGCN.
    compiled: Any

    def resources(self) -> Resources:
        if TARGETS[self.target][0] == "hip":
            return _amd_resources(self)
        return _nvidia_resources(self)

    def instructions(self) -> int:
        """How many machine instructions an NVIDIA binary has, counting a loop's body once."""
        found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(\S+)", _dump(self, "--dump-sass"))
        return sum(not name.startswith("NOP") for name in found)


class _AbsentDriver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_device(self) -> str:
        return self.target  # Triton keeps one cache for each device.

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> object:
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*TARGETS[self.target])


@contextmanager
def compile_for(target: str) -> Iterator[list[Binary]]:
    """Compile each launch made inside the block, on CPU or CUDA tensors, and run none.

    The outputs of those calls are therefore left uninitialised.
    """
    if target not in TARGETS:
        raise ValueError(f"unknown target {target!r}: use one of {', '.join(TARGETS)}")
    if backend.interpreting():
        raise RuntimeError("Triton cannot compile while it interprets: unset TRITON_INTERPRET")
    from triton.runtime import driver

    binaries: list[Binary] = []

    def build(kernel: Any, args: tuple[object, ...], constants: dict[str, Any]) -> None:
        compiled = kernel.warmup(*args, grid=(1,), **constants)
        assembly = compiled.asm["amdgcn" if TARGETS[target][0] == "hip" else "ptx"]
        binaries.append(Binary(compiled.name, target, compiled.hash, assembly, compiled))

    try:
        previous = driver.active
    except RuntimeError:  # No GPU.
        previous = None
    driver.set_active(_AbsentDriver(target))
    backend.interceptors.append(build)
    try:
        yield binaries
    finally:
        backend.interceptors.pop()
        driver.set_active(previous)


def _number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise RuntimeError(f"the compiler's report has nothing like {pattern!r}")
    return int(match[1])


def _dump(binary: Binary, option: str) -> str:
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary.compiled.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, option, str(cubin)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _nvidia_resources(binary: Binary) -> Resources:
    usage = _dump(binary, "--dump-resource-usage")

    def widest(instruction: str) -> int:
        pattern = rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s"
        found = re.findall(pattern, binary.assembly)
        return max((int(lanes or 1) * int(bits) for lanes, bits in found), default=0)

    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global [^;]*?\], (0x\w+)", binary.assembly)
    load_bits = max([widest("ld"), *(8 * int(size, 16) for size in copies)])
    registers, stack = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
    return Resources(registers, stack, binary.compiled.metadata.shared, load_bits, widest("st"))


def _amd_resources(binary: Binary) -> Resources:
    def widest(instruction: str) -> int:
        pattern = rf"(?:global|buffer)_{instruction}_[us]?(byte|short|dword)(?:x(\d))?"
        bits = {"byte": 8, "short": 16, "dword": 32}
        found = re.findall(pattern, binary.assembly)
        return max((bits[unit] * int(count or 1) for unit, count in found), default=0)

    return Resources(
        _number(r"\.vgpr_count:\s+(\d+)", binary.assembly),
        _number(r"\.private_segment_fixed_size:\s+(\d+)", binary.assembly),
        binary.compiled.metadata.shared,
        widest("load"),
        widest("store"),
    )
