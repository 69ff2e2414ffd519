"""Collectives on CPU ranks that take every liberty that NCCL may take.

Gloo is forgiving: it has usually finished before anyone looks, so a missing `wait()` passes. Here
it still carries the values, but on copies. A collective's output holds NaN until its own `wait()`.
It reads its input as `late` as it may, which is at that wait or when a later collective of its
group must run; or else `early`, when it starts, and a write to that input in flight is reported.

`with unkind("late")` does this for one block, and `pytest --collectives late` for every
distributed test. Streams are not modelled: tests/cuda has those.
"""

import contextlib
import graphlib
from collections import Counter, defaultdict, deque
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tshard.comm.mesh import current_world

MODES = "late", "early"
_IN_PLACE = "allreduce_", "broadcast_"  # The others take their output, and then their input.
_OPS = *_IN_PLACE, "_allgather_base_", "_reduce_scatter_base_", "alltoall_base_"
_TO_GLOO = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _bytes_of(tensor):
    """An alias that autograd's version counters and inference mode do not know."""
    start = tensor.storage_offset() * tensor.itemsize
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), start, (tensor.nbytes,))


class _Collective(dist.Work):
    def __init__(self, network, op, keys, args, group):
        super().__init__()
        self.network, self.name = network, op.overloadpacket.__name__
        (self.output,) = tree_leaves(args[0])
        self.input = self.output if self.name in _IN_PLACE else args[1]
        self.call, self.queue, self.work = (op, keys, args), network.queues[group], None
        network.require(
            self.input.is_contiguous() and self.output.is_contiguous(), self, "is strided"
        )
        reads_now = network.mode == "early" or self.input is self.output
        self.read = _bytes_of(self.input).clone() if reads_now else None
        self.poison = 0xFF if self.output.is_floating_point() else 0x7F
        _bytes_of(self.output).fill_(self.poison)
        self.queue.append(self)

    def send(self):
        """Hand gloo this collective, after all that its group started earlier."""
        while self.work is None:
            self.queue.popleft()._start()

    def _start(self):
        op, keys, args = self.call
        copies = {id(t): torch.empty(t.shape, dtype=t.dtype) for t in (self.input, self.output)}
        self.result = copies[id(self.output)]
        read = _bytes_of(self.input) if self.read is None else self.read
        _bytes_of(copies[id(self.input)]).copy_(read)
        args = tree_map_only(torch.Tensor, lambda tensor: copies.get(id(tensor), tensor), args)
        started = op.redispatch(keys & _TO_GLOO, *args)
        self.work = dist.Work.unbox(started[1] if isinstance(started, tuple) else started)

    def wait(self, timeout=None):
        if self.network.in_flight.pop(id(self), None) is None:
            return True
        with torch._C._DisableTorchDispatch():
            self.send()
            self.work.wait()
            is_untouched = (_bytes_of(self.output) == self.poison).all()
            self.network.require(is_untouched, self, "had its output written in flight")
            if self.read is not None and self.input is not self.output:
                is_unchanged = torch.equal(self.read, _bytes_of(self.input))
                self.network.require(is_unchanged, self, "had its input written in flight")
            _bytes_of(self.output).copy_(_bytes_of(self.result))
        self.input = self.output = self.result = self.read = self.call = None
        return True

    def get_future(self):
        """For DDP and FSDP2 as peers. Nothing tells when they wait for a future."""
        future, output = torch.futures.Future(), self.output
        self.wait()
        future.set_result([output])
        return future


class _Network:
    def __init__(self, mode):
        assert mode in MODES
        self.mode, self.faults = mode, []
        self.queues = defaultdict(deque)  # By group: what gloo has not been given yet.
        self.in_flight = {}
        self.started = []  # Each with its group. C++ would not keep a Work's Python half alive.

    def require(self, condition, collective, fault):
        if not condition:
            self.faults.append(f"{collective.name} {fault}")

    def kernel_for(self, op):
        names = [argument.name for argument in op._schema.arguments]

        def kernel(keys, *args):
            given = dict(zip(names, args, strict=False))
            if not all(type(t) is torch.Tensor and t.is_cpu for t in tree_leaves(args[0])):
                return op.redispatch(keys & _TO_GLOO, *args)
            group = dist.ProcessGroup.unbox(given["process_group"])
            group = group.group_name, *dist.get_process_group_ranks(group)
            with torch._C._DisableTorchDispatch():
                collective = _Collective(self, op, keys, args, group)
                self.in_flight[id(collective)] = collective
                self.started.append((group, collective))
                if self.mode == "early":
                    collective.send()
                if not given.get("async_op", True):
                    collective.wait()
            work = collective.boxed()
            return (args[0], work) if len(op._schema.returns) == 2 else work

        return kernel


def _require_one_order(logs):
    """NCCL's kernels block each other, so one order over all groups must suit every rank."""
    order = graphlib.TopologicalSorter()
    for log in logs:
        counts, earlier = Counter(), []
        for group in log:
            counts[group] += 1
            order.add((group, counts[group]), *earlier)
            earlier = [(group, counts[group])]
    try:
        order.prepare()
    except graphlib.CycleError:
        raise AssertionError("the ranks start their groups' collectives in other orders") from None


@contextlib.contextmanager
def unkind(mode):
    """Every rank of the job must enter it. Meshes inside take the paths that they do on NCCL."""
    network = _Network(mode)
    with (
        torch.library._scoped_library("c10d", "IMPL") as library,
        mock.patch.object(dist, "get_backend_config", lambda group=None: "cpu:unkind"),
        mock.patch.object(current_world(), "meshes", {}),
    ):
        for name in _OPS:
            kernel = network.kernel_for(getattr(torch.ops.c10d, name).default)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
        try:
            yield network
        finally:
            forgotten = [*network.in_flight.values()]
            for collective in forgotten:
                network.require(False, collective, "was never awaited")
                collective.wait()
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, (network.faults, [group for group, _ in network.started]))
    assert not any(faults for faults, _ in found), [faults for faults, _ in found]
    _require_one_order(log for _, log in found)


def run_unkindly(mode, test, mesh):
    with unkind(mode):
        return test(mesh)
