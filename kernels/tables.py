"""Small tables of integers that a kernel reads from its device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tshard.kernels import backend

_CHUNK = 64  # Numbers that one launch takes as arguments.

# A CUDA graph holds addresses, not tensors, and may be replayed at any time. So these stay alive
# here, until whoever knows the graph takes them over.
_in_graphs: set[Tensor] = set()


def hand_over() -> list[Tensor]:
    """The tables that the capture now ending reads. The caller must keep them with its graph."""
    found = list(_in_graphs)
    _in_graphs.clear()
    return found


# By stream and by the caller's own key.
Tables = dict[tuple[object, object], Tensor]


def on_device(
    tables: Tables, key: object, values: Callable[[], Sequence[int]], device: torch.device
) -> Tensor:
    """The table for this launch, from `tables` or else made now."""
    if backend.is_capturing(device):
        # A capture comes after its warm-up's work, so any stream's copy has arrived.
        for (_, known), table in tables.items():
            if known == key and table.device == device:
                _in_graphs.add(table)
                return table
        return _written_by_graph(values(), device)
    # An upload is ordered only on the stream that made it, so each stream has its own.
    place = torch.cuda.current_stream(device) if device.type == "cuda" else device, key
    if place not in tables:
        tables[place] = _uploaded(values(), device)
    return tables[place]


def _uploaded(values: Sequence[int], device: torch.device) -> Tensor:
    # From pinned memory, the host need not wait for the work already in the stream.
    host = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


def _written_by_graph(values: Sequence[int], device: torch.device) -> Tensor:
    """Each replay writes the table anew, from arguments that are part of the graph."""
    padded = [*values, *[0] * (-len(values) % _CHUNK)]
    table = torch.empty(len(padded), dtype=torch.int64, device=device)
    for start in range(0, len(padded), _CHUNK):
        numbers = backend.opaque(padded[start : start + _CHUNK])
        backend.launch("move.write_table", 1, table[start:], numbers, num_warps=1)
    return table
