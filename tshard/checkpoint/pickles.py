"""Reading a checkpoint's pickles without running code from them."""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import serialization

from tshard.checkpoint.job import CheckpointError

_TRUST = "pass weights_only=False to load_checkpoint if you trust the checkpoint"

# All that torch.distributed.checkpoint puts in an index, besides dtypes.
_INDEX_CLASSES = {
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
    "torch": {"Size"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.serialization": {"_get_layout"},
}


class Refused(CheckpointError):
    """A pickle needs a class or a function that could run code."""


class _IndexUnpickler(pickle.Unpickler):
    """An index has a newer pickle protocol than `torch.load` reads with `weights_only`."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in _INDEX_CLASSES.get(module, ())):
            raise Refused(f"its index needs {module}.{name}, which could run code; {_TRUST}")
        return super().find_class(module, name)


def load_index(content: bytes, weights_only: bool) -> Any:
    return _IndexUnpickler(io.BytesIO(content)).load() if weights_only else pickle.loads(content)


def dump_item(item: object) -> bytes:
    stream = io.BytesIO()
    torch.save(item, stream)
    return stream.getvalue()


def load_item(name: str, content: bytes, weights_only: bool, device: str | None = None) -> Any:
    """As `torch.load`. With `weights_only` it also reads NumPy's arrays of numbers."""
    if not weights_only:
        return torch.load(io.BytesIO(content), device, weights_only=False)
    with suppress(pickle.UnpicklingError):
        return torch.load(io.BytesIO(content), device, weights_only=True)
    with _numpy_stand_ins():
        try:
            item = torch.load(io.BytesIO(content), device, weights_only=True)
        except pickle.UnpicklingError as error:
            raise Refused(
                f"{name} holds {_refused_in(content, error)}, which torch.load refuses by default. "
                f"Store plain values instead, allow the class with "
                f"torch.serialization.add_safe_globals, or {_TRUST}"
            ) from None
    return copy.deepcopy(item)  # This turns each stand-in into what it stands for, at any depth.


def _refused_in(content: bytes, error: pickle.UnpicklingError) -> str:
    with suppress(pickle.UnpicklingError, ValueError):
        if names := serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content)):
            return ", ".join(sorted(names))
    return f"something ({error.__context__ or error})"  # Torch wraps the cause in long advice.


class _Dtype:
    """Stands in for NumPy's dtype, whose own unpickling lets a file pass bytes off as objects."""

    def __init__(self, code: str, *flags: object) -> None:
        self._dtype = np.dtype(code)
        if self._dtype.kind not in "biufcSU":
            raise pickle.UnpicklingError(f"a NumPy array of {self._dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._dtype = self._dtype.newbyteorder(state[1])

    def __deepcopy__(self, memo: object) -> np.dtype[Any]:
        return self._dtype


class _Array:
    """Stands in for NumPy's array, and builds it from its bytes."""

    def __init__(self, *placeholders: object) -> None:
        self._array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, content = state
        values = np.frombuffer(bytearray(content), copy.deepcopy(dtype))
        self._array = values.reshape(shape, order="F" if is_fortran else "C")

    def __deepcopy__(self, memo: object) -> np.ndarray[Any, Any]:
        return self._array


def _scalar(dtype: Any, content: bytes) -> object:
    return np.frombuffer(content, copy.deepcopy(dtype))[0]


_STAND_INS: dict[str, Any] = {
    "builtins.bytes": bytes,  # An empty array's content is pickled as a call of it.
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.core.multiarray._reconstruct": _Array,  # As NumPy 1 names them.
    "numpy.core.multiarray.scalar": _scalar,
}


@contextmanager
def _numpy_stand_ins() -> Iterator[None]:
    """Put the stand-ins on torch's list of allowed classes for a while.

    The user's own entries of those names come off it, since torch would pick either at random.
    """

    def name_of(entry: Any) -> str:
        return entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"

    users = serialization.get_safe_globals()
    try:
        serialization.clear_safe_globals()
        serialization.add_safe_globals([e for e in users if name_of(e) not in _STAND_INS])
        serialization.add_safe_globals([(kind, name) for name, kind in _STAND_INS.items()])
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(users)
