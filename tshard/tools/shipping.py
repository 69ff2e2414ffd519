"""Pickling for other processes."""

import io
import linecache
import marshal
import operator
import os
from types import CodeType
from typing import Any

import cloudpickle
import torch
from torch.distributed.device_mesh import DeviceMesh

from tshard.core.tensor import ShardedTensor, spec_of


def dumps(value: object, what: str) -> bytes:
    """Pickle for another process: lambdas and tensors by value, `torch.ops` operators by name."""
    with io.BytesIO() as file:
        try:
            _Pickler(file).dump(value)
        except _OnlyOnRanks as error:
            raise TypeError(f"Cannot send {what} to another process: {error}") from None
        except Exception as error:
            raise TypeError(
                f"Cannot send {what} to another process: {error}. Create and use that object "
                "inside the function that runs on the ranks."
            ) from error
        return file.getvalue()


class _OnlyOnRanks(Exception):
    pass


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> object:
        if isinstance(value, ShardedTensor):
            raise _OnlyOnRanks(
                f"it holds the sharded tensor {spec_of(value)}, which means nothing away from its "
                "ranks. Use its full_tensor(), to_local() or placements, or tshard.draw of it."
            )
        if isinstance(value, DeviceMesh):
            raise _OnlyOnRanks(
                "it holds a DeviceMesh, which means nothing away from its ranks. Use its shape."
            )
        if isinstance(value, type(torch.ops.aten.add) | type(torch.ops.aten.add.Tensor)):
            return _find_operator, (str(value),)
        if isinstance(value, CodeType):  # cloudpickle would drop the file name from tracebacks.
            file = value.co_filename
            cell = None if os.path.exists(file) else linecache.cache.get(file)
            return _load_code, (marshal.dumps(value), cell if cell and len(cell) > 1 else None)
        return super().reducer_override(value)


def _load_code(marshalled: bytes, notebook_cell: Any) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if notebook_cell:
        linecache.cache[code.co_filename] = notebook_cell
    return code


def _find_operator(name: str) -> object:
    return operator.attrgetter(name)(torch.ops)
