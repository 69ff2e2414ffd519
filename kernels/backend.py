"""Chooses between a Triton kernel and its torch twin, launches kernels and records launches.

Each kernel has a *twin*: the same computation in plain torch ops. The twin serves CPUs, dtypes that
the kernel lacks, and machines without Triton, and is what the kernel is checked against.
`TSHARD_KERNELS` forces either one.
"""

import importlib
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

TRITON_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
_DETERMINISTIC = os.environ.get("TSHARD_DETERMINISTIC", "0") != "0"


class Launch(NamedTuple):
    """One pass over memory. The bytes are those the kernel needs; a twin may move more."""

    name: str
    backend: str  # "triton" or "torch"
    bytes_read: int
    bytes_written: int


recordings: list[list[Launch]] = []
# While bench/compile_targets.py's `compile_for` is open, kernels go here and do not run.
interceptors: list[Callable[[Any, tuple[Any, ...], dict[str, Any]], None]] = []
# While a graph is traced, this function may name an op to call in place of a kernel.
stand_ins: list[Callable[[Any, Tensor], Callable[..., Any] | None]] = []

_F = TypeVar("_F", bound=Callable[..., Any])


def traceable(function: _F) -> _F:
    """Mark a kernel that a graph may hold as one op."""

    @wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        stand_in = stand_ins[-1](kernel, args[0]) if stand_ins else None
        return (stand_in or function)(*args, **kwargs)

    return cast(_F, kernel)


@contextmanager
def record() -> Iterator[list[Launch]]:
    """Collect the launches that this process makes inside the block."""
    launches: list[Launch] = []
    recordings.append(launches)
    try:
        yield launches
    finally:
        recordings[:] = [other for other in recordings if other is not launches]


@contextmanager
def unrecorded() -> Iterator[None]:
    """Hide the launches inside the block from `record`, as for timing runs."""
    paused, recordings[:] = recordings[:], []
    try:
        yield
    finally:
        recordings[:] = paused


def note_bytes(name: str, triton: bool, read: int, written: int) -> None:
    for launches in recordings:
        launches.append(Launch(name, "triton" if triton else "torch", read, written))


def note(
    name: str, triton: bool, reads: Sequence[Tensor | None], writes: Sequence[Tensor | None]
) -> None:
    """Record a launch that reads and writes each of these tensors once."""
    if recordings:
        read, written = (
            sum(t.numel() * t.element_size() for t in tensors if t is not None)
            for tensors in (reads, writes)
        )
        note_bytes(name, triton, read, written)


def is_deterministic() -> bool:
    """Whether results must be the same, bit for bit, in every run."""
    return _DETERMINISTIC or torch.are_deterministic_algorithms_enabled()


def interpreting() -> bool:
    """Whether Triton runs its kernels in Python, which it can do on a CPU."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


_overrides: list[str] = []


@contextmanager
def twins() -> Iterator[None]:
    """Use the torch twins inside the block, whatever TSHARD_KERNELS says."""
    _overrides.append("torch")
    try:
        yield
    finally:
        _overrides.pop()


def use_triton(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the Triton kernel serves these floating-point operands."""
    choice = _overrides[-1] if _overrides else os.environ.get("TSHARD_KERNELS")
    if not choice:
        if not (interceptors or (first.is_cuda and has_triton())):
            return False
    elif choice == "torch":
        return False
    elif choice != "triton":
        raise ValueError(
            f"TSHARD_KERNELS is {choice!r}: set it to 'triton' or 'torch', or unset it"
        )
    if not all(t is None or _has_plain_floats(t) for t in (first, *others)):
        return False
    if not has_triton():
        raise RuntimeError("TSHARD_KERNELS=triton needs Triton: install it, or unset the variable")
    if not (first.is_cuda or interceptors or interpreting()):
        raise RuntimeError(
            f"TSHARD_KERNELS=triton cannot run on a {first.device.type} tensor: "
            "set TRITON_INTERPRET=1 as well, or unset TSHARD_KERNELS"
        )
    return True


def _has_plain_floats(tensor: Tensor) -> bool:
    # Subclasses, such as the fake tensors of tracing, have no memory for a kernel to read.
    return (
        tensor.dtype in TRITON_DTYPES
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not (tensor.is_meta or tensor.is_neg())
    )


def is_capturing(device: torch.device) -> bool:
    """Whether launches go into a CUDA graph, and so run only when that is replayed."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` runs in: fp32 for narrower floats, else its own."""
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


@cache
def _kernel(name: str) -> Any:
    """Import a Triton kernel at its first use, so that tshard loads without Triton."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"tshard.kernels.triton_{module}"), function)


def launch(name: str, programs: int, first: Tensor, *args: object, **constants: object) -> Any:
    """Run the kernel "file.function" of kernels/triton_<file>.py on the device of `first`.

    Returns the binary, if one ran on the current GPU.
    """
    if programs == 0:
        return None
    kernel = _kernel(name)
    if interceptors:
        interceptors[-1](kernel, (first, *args), constants)
    elif first.is_cuda and first.get_device() == torch.cuda.current_device():
        return kernel[(programs,)](first, *args, **constants)
    elif first.is_cuda:
        with torch.cuda.device(first.device):
            kernel[(programs,)](first, *args, **constants)
    else:
        import numpy

        with numpy.errstate(all="ignore"):  # The interpreter would warn of each inf and NaN.
            kernel[(programs,)](first, *args, **constants)
    return None


class Launcher:
    """As `launch`, for one grid. Triton's choice of a binary, half of its time, is made once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._ready: dict[object, tuple[Callable[..., None], list[object]]] = {}

    def __call__(
        self, variant: object, programs: int, first: Tensor, *args: object, **constants: object
    ) -> None:
        """Calls of one `variant` need the same constants, dtypes and 16-byte alignments."""
        device = first.get_device()
        ready = self._ready.get((variant, device))
        if ready and not interceptors and device == torch.cuda.current_device():
            ready[0](first, *args, *ready[1])
        elif (binary := launch(self._name, programs, first, *args, **constants)) is not None:
            rest = [constants[name] for name in _kernel(self._name).arg_names[1 + len(args) :]]
            self._ready[variant, device] = binary[programs, 1, 1], rest


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def opaque(values: Iterable[int]) -> tuple[int, ...]:
    """Sizes or strides as a tuple argument whose values never cause a recompile.

    Triton specialises a tuple's items on being 1, a multiple of 16 or 32 bits wide, whatever
    it is told. These codes are none of that; triton_common.reveal undoes them.
    """
    return tuple(2 * value + 1 + 2**62 for value in values)
