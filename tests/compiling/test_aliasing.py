"""Tensors that share memory on one device do so into, out of and between graphs."""

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher

from tests.compiling.graphs import Compiled, check
from tests.oracle import assert_same, data, place
from tshard import Shard, ShardedTensor


def two_inputs(compile, x):
    return compile(lambda base, part: (base.add_(1), part * 2)[1])(x, x[2:])


def detached_input(compile, x):
    return compile(lambda one, other: one * other + one)(x, x.detach())


def returned_view(compile, x):
    return compile(lambda x: x.neg_()[2])(x).fill_(5)


def view_before_a_write(compile, x):
    return compile(lambda x: (x.unbind(0)[1], x.mul_(3))[0])(x)


def write_after_a_break(compile, x):
    def function(x):
        column = x[:, 1]
        torch._dynamo.graph_break()
        return column.add_(1)

    return compile(function)(x)


def merged_windows(compile, x):
    return compile(lambda x: x.unfold(0, 2, 1).reshape(-1) + 0)(x)


def windows_before_a_write(compile, x):
    return compile(lambda x: (x.unfold(0, 2, 1), x.cumsum_(0))[0])(x)


def detached_row(compile, x):
    return compile(lambda row: row.detach())(x[3]).mul_(2)


def detached_mirror_after_a_write(compile, x):
    return compile(lambda base, row: (base.mul_(2), row.detach())[1])(x, x[3]) + 0


def data_of_a_mirror_after_a_write(compile, x):
    return compile(lambda base, row: (base.mul_(2), row.data.add_(1))[1])(x, x[3])


def size_of_a_mirror_after_a_write(compile, x):
    row = x[3]
    torch._dynamo.maybe_mark_dynamic(row, 0)
    return compile(lambda base, row: base.mul_(row.size(0)) + row.new_ones(()))(x, row), row


def pending_view_returned_twice(compile, x):
    def function(x):
        total = x.sum(0)
        view = total.view(2, 2)
        return total, view, view

    total, _, again = compile(function)(x)
    again.mul_(2)
    return total


def write_to_a_transposed_sum(compile, x):
    def function(x):
        product = x @ x.t()
        product.t().masked_fill_(product.t() > 0, 2)
        return product

    return compile(function)(x)


PROGRAMS = [two_inputs, returned_view, view_before_a_write, write_after_a_break, merged_windows]
PROGRAMS += [detached_input, detached_mirror_after_a_write, data_of_a_mirror_after_a_write]
PROGRAMS += [detached_row, size_of_a_mirror_after_a_write]
PROGRAMS += [windows_before_a_write, pending_view_returned_twice, write_to_a_transposed_sum]


@pytest.mark.distributed(2)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("program", PROGRAMS)
def test_aliases(mesh, program, dim):
    x = data(mesh, 5, 4)
    sharded = place(x, mesh, [Shard(dim)])
    actual = program(lambda function: Compiled(function, fullgraph=False), sharded)
    assert_same([actual, sharded], [program(lambda function: function, x), x])


def saved_input(x):
    return Compiled(torch.sin)(x), x


def saved_view(x):
    return Compiled(torch.sin)(x[:, 1:]), x


def saved_output(x):
    y = Compiled(torch.exp)(x)
    return y, y


def saved_shard(x):
    return local(x[:, 1:]).sin(), x


def saved_before_joining(x):
    y = local(x).exp()
    is_sharded = isinstance(x, ShardedTensor)
    return y, ShardedTensor.from_local(y, x.device_mesh, x.placements) if is_sharded else y


def local(x):
    return x.to_local() if isinstance(x, ShardedTensor) else x


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    "program", [saved_input, saved_view, saved_output, saved_shard, saved_before_joining]
)
def test_a_write_to_a_shard_that_backward_needs_raises(mesh, program):
    for x in (data(mesh, 4, 4), place(data(mesh, 4, 4), mesh, [Shard(0)])):
        result, saved = program(x.requires_grad_() * 1)
        with torch.no_grad():
            saved.clamp_(0, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.backward(torch.ones_like(result))


@pytest.mark.distributed(2)
@pytest.mark.parametrize("program", [saved_input, saved_shard])
def test_a_write_through_data_goes_unseen_as_on_one_device(mesh, program):
    leaves = data(mesh, 4, 4), place(data(mesh, 4, 4), mesh, [Shard(0)])
    for x in leaves:
        result, saved = program(x.requires_grad_() * 1)
        saved.data.clamp_(0, 1).add_(1)
        result.backward(torch.ones_like(result))
    assert_same(*(x.grad for x in leaves))


@pytest.mark.distributed(2, timeout=60)
def test_dynamo_may_communicate_while_it_looks_at_an_input(mesh):
    """Asking for a stale view's `grad_fn` replays the view, under the Python dispatcher."""
    x = data(mesh, 4)
    sharded = place(x, mesh, [Shard(0)])
    with enable_python_dispatcher():
        wholes = [sharded.full_tensor() for _ in range(2000)]
    assert torch.equal(wholes[-1], x)


@pytest.mark.distributed(2)
def test_a_rank_with_an_empty_shard_differentiates_a_write_too(mesh):
    def program(x, write=lambda y: y.cumsum_(0)):
        y = x * 1
        write(y)
        return y @ y.t()

    write = Compiled(lambda y: y.cumsum_(0))
    check(program, mesh, (data(mesh, 6, 1), [Shard(1)]), compiled=lambda x: program(x, write))
    assert len(write.graphs) == 2  # Forward and backward.
