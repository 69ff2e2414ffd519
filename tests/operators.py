"""Which of PyTorch's operator samples stay sharded. sharded_operators.txt lists those that must.

`python -m tests.operators` writes that list anew.
"""

import itertools
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tshard
from tshard import Replicate, Shard, events

LIST = Path(__file__).with_name("sharded_operators.txt")


def operators(dtype=torch.float32):
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if dtype in op.supported_dtypes("cpu") and "sparse" not in op.name]


def run(op, sample, make):
    def copy(tensor):
        return make(tensor.detach()).requires_grad_(tensor.requires_grad)

    first, args, kwargs = tree_map_only(
        torch.Tensor, copy, (sample.input, sample.args, sample.kwargs)
    )
    results = [x for x in tree_leaves(op(first, *args, **kwargs)) if torch.is_tensor(x)]
    layouts = [p for x in results for p in getattr(x, "placements", ())]
    for result in [x for x in results if x.requires_grad][:1]:
        result.backward(torch.ones_like(result))
    return layouts


def outcome(op, mesh, dtype=torch.float32):
    """Whether a result stayed sharded, and the ATen ops that gathered. None if torch itself fails.

    Each tensor of the first few samples is cut along its first dim.
    """

    def shard(tensor):
        layout = [Shard(0) if tensor.ndim else Replicate()]
        return tshard.distribute_tensor(tensor.contiguous(), mesh, layout, src_data_rank=None)

    def note(kind, call):
        if kind == "gather" and any(spec.shard_axes for spec in call.operands):
            gathered.add(call.schema.name)

    trained = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    layouts, gathered = [], set()
    torch.manual_seed(0)
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=trained), 4):
        try:
            run(op, sample, lambda tensor: tensor.to(mesh.device_type, copy=True).contiguous())
        except Exception:
            return None
        with mock.patch.object(events, "fallback_observers", [note]):
            layouts += run(op, sample, shard)
    return any(layout != Replicate() for layout in layouts), gathered


def lost(mesh, dtype=torch.float32, part="", without=()):
    """The listed operators that no longer stay sharded, and how many were tried."""
    listed = {name for name in LIST.read_text().split() if part in name and name not in without}
    found = {
        op.full_name: outcome(op, mesh, dtype) for op in operators(dtype) if op.full_name in listed
    }
    tried = {name: result for name, result in found.items() if result}
    return {name: result for name, result in tried.items() if result != (True, set())}, len(tried)


def staying_sharded(mesh):
    plain = [op for op in operators() if "as_strided" not in op.name and "resize" not in op.name]
    return sorted(op.full_name for op in plain if outcome(op, mesh) == (True, set()))


if __name__ == "__main__":
    LIST.write_text("\n".join(tshard.simulate(staying_sharded, 2)[0]) + "\n")
