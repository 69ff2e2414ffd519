"""One graph for many sizes. Where a plan holds only for some, guards must say so."""

import pytest
import torch
import torch.nn.functional as F

from tests.compiling.graphs import Compiled, check
from tests.oracle import assert_same, data, place
from tshard import Partial, Replicate, Shard, ShardedTensor

R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)


def sweep(program, mesh, placements, shapes, **options):
    compiled = Compiled(program, dynamic=True)
    for shape in shapes:
        check(program, mesh, (data(mesh, *shape), placements), compiled=compiled, **options)
    return compiled.compilations


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    "placement", [S1, *(pytest.param(p, marks=pytest.mark.slow) for p in (P, S0, S2))]
)
def test_even_sizes_share_a_graph(mesh, placement):
    def program(x):
        rows = x.reshape(-1, x.shape[2]).relu()
        return (rows.t() @ rows).tanh(), x.cumsum(1)[:, 1:], x.mean(1).sin(), x.flip(0, 2)

    assert sweep(program, mesh, [placement], [(4, 6, 8), (4, 10, 8), (4, 14, 8)]) == 1


@pytest.mark.distributed(2)
def test_a_sequence_moves_between_layouts_at_any_even_length(mesh):
    def program(x):
        if not isinstance(x, ShardedTensor):
            return x * 2, x * 2, x * 2
        y = ShardedTensor.from_local(x.to_local() * 2, mesh, [S1])
        return [y.redistribute(mesh, [to]) for to in (R, S0, Shard(1, groups=2))]

    assert sweep(program, mesh, [S1], [(6, 8), (6, 12), (10, 16)]) == 1


@pytest.mark.distributed(2)
def test_uneven_sizes_compile_again_on_every_rank(mesh):
    def program(x):
        return x.softmax(0), x.mean(0).sin(), x.flip(0)

    compiled = Compiled(program, dynamic=None)
    counts = []
    for length in (5, 6, 8, 7, 10):
        check(program, mesh, (data(mesh, length, 3), [S0]), compiled=compiled)
        counts.append(compiled.compilations)
    assert counts == [1, 2, 2, 3, 3]


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    ("program", "placement", "shapes"),
    [
        (lambda x: x[:8] * 2, S0, [(8, 3), (12, 3)]),
        (lambda x: x.reshape(4, -1) * 2, S1, [(4, 6), (8, 6)]),
        (lambda x: x.reshape(-1) * 2, S1, [(4, 6), (8, 6)]),
        (lambda x: x.reshape(-1) * 2, S0, [(3, 4), (3, 6)]),
        (lambda x: torch.cat([x, x.t()[:4]]) * 2, S0, [(4, 4), (8, 8)]),
        (lambda x: x.var(0) + F.layer_norm(x.t(), x.shape[:1]).sum(1), S0, [(4, 3), (8, 3)]),
        (lambda x: x.argmax(0) + x.sum(0), S0, [(4, 3), (8, 3)]),
    ],
)
def test_what_holds_only_in_the_example_is_guarded(mesh, program, placement, shapes):
    sweep(program, mesh, [placement], shapes, gradients=False)


@pytest.mark.distributed(2)
def test_a_size_that_depends_on_data_says_so(mesh):
    x = place(data(mesh, 4, 3), mesh, [S0])
    with pytest.raises(Exception, match=r"tshard cannot compile .* depends on data"):
        Compiled(lambda x: x.nonzero() + 1)(x)


@pytest.mark.distributed(2)
def test_a_size_that_only_backward_fixes(mesh):
    def program(x, y):
        whole = x * 1
        return whole, whole.chunk(2)[-1] + y

    placed = (data(mesh, 4, 1), [S1]), (data(mesh, 2, 1), [Shard(0, groups=2)])
    check(program, mesh, *placed, compiled=Compiled(program, dynamic=True))


@pytest.mark.distributed((2, 2))
def test_backward_computes_with_the_sizes_of_a_gradient(mesh):
    def program(x, weight, bias):
        y = F.linear(x, weight, bias)
        return y, y.flip(0).permute(1, 0, 2)

    placed = (data(mesh, 2, 4, 5), [S2, S2]), (data(mesh, 2, 5), [S0, R]), (data(mesh, 2), [S0, P])
    check(program, mesh, *placed, compiled=Compiled(program, dynamic=True))


@pytest.mark.distributed(2)
def test_an_input_with_gaps_between_its_sharded_rows(mesh):
    compiled = Compiled(torch.sin, dynamic=True)
    for length in (6, 10, 14):
        x = data(mesh, 4, length, 12)
        assert_same(compiled(place(x, mesh, [S1])[..., :5]), x[..., :5].sin())
    assert compiled.compilations == 1


@pytest.mark.distributed(2)
@pytest.mark.parametrize("placement", [R, S1])
def test_a_write_to_an_input_with_gaps(mesh, placement):
    def program(x, write=lambda column: column.mul_(3)):
        y = x * 1
        write(y[:, :, 0])
        return y

    write = Compiled(lambda column: column.mul_(3), dynamic=True)
    for shape in [(1, 1, 4), (2, 6, 4), (3, 8, 5)]:
        placed = data(mesh, *shape), [placement]
        check(program, mesh, placed, compiled=lambda x: program(x, write))
