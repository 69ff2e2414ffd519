"""Small programs, compiled, against plain torch on the whole tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tshard
from tests.compiling.graphs import Compiled, check, eager_collectives
from tests.oracle import assert_same, data, everywhere, layouts, place
from tshard import Partial, Replicate, Shard, ShardedTensor, shard_module

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)


@pytest.mark.distributed(3, (2, 2))
def test_every_transfer_gives_the_shards_of_eager_mode(mesh):
    whole = data(mesh, 6, 2)
    every = [*layouts(mesh, 2), everywhere(mesh, Shard(0, groups=2))]
    sources = every if mesh.ndim == 1 else every[1::3]
    targets = every if mesh.ndim == 1 else every[::4]

    def program(*tensors):
        return [x.redistribute(mesh, target) for x in tensors for target in targets]

    tensors = [place(whole, mesh, source) for source in sources]
    compiled = Compiled(program)
    for actual, expected in zip(compiled(*tensors), program(*tensors), strict=True):
        assert actual.placements == expected.placements
        assert_same([actual, actual.to_local()], [whole, expected.to_local()])
    assert len(compiled.collectives) <= eager_collectives(program, *tensors)


@pytest.mark.distributed(3)
def test_other_reductions_and_dtypes_travel(mesh):
    def program(x, flags, small):
        return x.amax(0) + 1, x.prod(0) + 1, x.norm(dim=0) + 1, flags.flip(0), small.flip(0)

    x = data(mesh, 5, 4)
    check(program, mesh, (x, [S0]), (x > 0, [S0]), (x.to(torch.int16), [S0]), gradients=False)


@pytest.mark.distributed(2)
def test_a_pending_sum_is_reduced_once_and_inputs_keep_their_layout(mesh):
    def program(x):
        row = x[0]
        return x.relu(), row.exp(), x.t().tanh()

    whole = data(mesh, 3, 4)
    x, compiled = place(whole, mesh, [P]), Compiled(program)
    terms = x.to_local().clone()
    assert_same(compiled(x), program(whole))
    assert compiled.collectives == ["all_reduce"]
    assert x.placements == (P,) and torch.equal(x.to_local(), terms)


@pytest.mark.distributed(2)
def test_a_pending_result_takes_any_gradient(mesh):
    a, b = data(mesh, 4, 6), data(mesh, 6, 2, seed=1)
    compiled = check(torch.mm, mesh, (a, [S1]), (b, [S0]))
    assert compiled.collectives == []
    gradient = data(mesh, 4, 2, seed=2)
    for given in (gradient, *(place(gradient, mesh, [p]) for p in (P, S0, S1))):
        x, y = place(a, mesh, [S1]).requires_grad_(), place(b, mesh, [S0]).requires_grad_()
        product = compiled(x, y)
        assert product.placements == (P,)
        product.backward(given)
        assert_same([x.grad, y.grad], [gradient @ b.T, a.T @ gradient])
    assert compiled.compilations == 1


@pytest.mark.distributed(2)
def test_a_result_that_backward_settles_keeps_its_layout(mesh):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].cos()

    def program(a, b):
        product = a @ b
        return product, Square.apply(product)

    check(program, mesh, (data(mesh, 4, 6), [S1]), (data(mesh, 6, 2), [S0]))


@pytest.mark.distributed(3, timeout=90)
def test_statistics_along_a_sharded_dim_with_an_empty_shard(mesh):
    def program(x, weight, target):
        loss = F.cross_entropy(x, target)
        rest = x.softmax(1), x.logsumexp(1), x.var(1), x.mean(1), x.argmax(1), x.topk(2)[0]
        return loss, F.layer_norm(x, [4], weight), F.embedding(target, x.t()), *rest

    target = torch.tensor([0, 3, 1, 2, 3], device=mesh.device_type)
    check(program, mesh, (data(mesh, 5, 4), [S1]), (data(mesh, 4), None), (target, None))


@pytest.mark.distributed(2)
def test_a_smoothed_loss_needs_no_collective_in_backward(mesh):
    def program(x, target):
        return F.cross_entropy(x, target, label_smoothing=0.1)

    target = torch.tensor([0, 3, -100], device=mesh.device_type)
    _, backward = check(program, mesh, (data(mesh, 3, 5), [S1]), (target, None)).graphs
    assert "c10d" not in backward.code


@pytest.mark.distributed(3)
def test_activation_checkpointing(mesh):
    def block(x, up, down):
        return ((x @ up).relu() @ down).tanh()

    def program(x, up, down):
        return checkpoint(
            block,
            checkpoint(block, x, up, down, use_reentrant=False),
            up,
            down,
            use_reentrant=False,
        )

    check(
        program, mesh, (data(mesh, 2, 3), None), (data(mesh, 3, 4), [S1]), (data(mesh, 4, 3), [S0])
    )


@pytest.mark.distributed(2, env={"TRITON_INTERPRET": "1", "TSHARD_KERNELS": "triton"})
def test_triton_kernels_are_ops_of_the_graph(mesh):
    def program(table, weight, ids):
        x = F.layer_norm(F.embedding(ids, table) @ table.t(), [6], weight)
        return F.cross_entropy(x, ids), x.softmax(1)

    table, weight = (data(mesh, *shape, dtype=torch.float32) for shape in [(6, 4), (6,)])
    ids = torch.tensor([5, 0, 3], device=mesh.device_type)
    compiled = check(program, mesh, (table, [S0]), (weight, [S0]), (ids, None))
    assert set(compiled.ops("tshard")) == {
        *("embedding_lookup", "embedding_lookup_backward", "softmax_cross_entropy_backward"),
        *("norms_moments", "norms_normalize", "norms_backward_stats", "norms_backward"),
        *("softmax_row_stats", "softmax_finish", "softmax_backward_stats", "softmax_backward"),
    }


@pytest.mark.distributed(2)
@pytest.mark.parametrize("placement", [S0, S1, P])
def test_writes_reach_every_alias(mesh, placement):
    def program(x):
        row, flat = x[1], x.view(-1)
        row.mul_(3)
        x.clamp_(min=-1)
        flat[2:7] += 1
        torch.add(x, 1, out=x)
        return row + 0, flat + 0

    check(program, mesh, (data(mesh, 3, 4), [placement]), gradients=False)


@pytest.mark.distributed(2)
def test_gradients_pass_through_writes_decompositions_and_gathers(mesh):
    def program(x, vector):
        y = x * 2
        y[1] = x[2] * vector
        y[y > 1] = 0.5
        return y.cumsum(0), F.linear(vector, y), F.glu(y, 0), y.flip(0).as_strided([2, 2], [1, 3])

    check(program, mesh, (data(mesh, 4, 3), [S0]), (data(mesh, 3), [S0]))


@pytest.mark.distributed(2)
def test_random_values_are_those_of_one_device(mesh):
    def program(x):
        return F.dropout(x, 0.5) + torch.rand_like(x)

    check(
        program, mesh, (data(mesh, 5, 4), [S1]), plain=torch.compile(program, backend="aot_eager")
    )


@pytest.mark.distributed(2)
def test_conversions_and_their_gradients(mesh):
    def program(x, plain):
        local = x.redistribute(x.device_mesh, [Shard(1)]).to_local() * 2
        y = ShardedTensor.from_local(local, mesh, [Shard(1)], shape=x.shape)
        z = tshard.matmul(y, ShardedTensor.from_local(plain, mesh), [S0])
        assert z.placements[0].is_shard(0) and isinstance(z, ShardedTensor)
        return z.full_tensor(), y.redistribute(placements=[R], async_op=True)

    def plain(x, weight):
        return x * 2 @ weight, x * 2

    check(program, mesh, (data(mesh, 4, 5), [S0]), (data(mesh, 5, 3), None), plain=plain)


@pytest.mark.distributed(2)
def test_pins_hold_in_a_graph(mesh):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.ReLU(), torch.nn.Linear(6, 4))
    x = data(mesh, 4, 4, dtype=torch.float32)
    expected = model.to(x.device)(x)
    plan = {"0.*": [S0], "2.weight": [S1]}
    shard_module(model, mesh, plan, inputs={"0": [R]}, outputs={"2": [S0]})
    compiled = Compiled(model)
    actual = compiled(x)
    assert actual.placements == (S0,) and len(compiled.collectives) == 1
    assert_same(actual, expected)


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
def test_slices_of_one_mesh_meet(mesh):
    x, weight = data(mesh, 4, 6), data(mesh, 6, 2, seed=1).requires_grad_()
    (x @ weight).sin().sum().backward()
    sharded = place(weight, mesh["tp"], [S0]).requires_grad_()
    Compiled(lambda x, w: (x @ w).sin().sum())(place(x, mesh["dp"], [S0]), sharded).backward()
    assert_same(sharded.grad, weight.grad)


@pytest.mark.distributed(2)
def test_another_layout_compiles_again(mesh):
    def program(x):
        return x.sum(0).relu()

    compiled = Compiled(program)
    for placement in (R, P, R, S0):  # The first two have shards of one shape.
        check(program, mesh, (data(mesh, 4, 4), [placement]), compiled=compiled, gradients=False)
    assert compiled.compilations == 3


@pytest.mark.distributed(2)
def test_graph_breaks_leave_eager_mode_alone(mesh):
    def program(x):
        y = (x.t() @ x)[1:]
        if y.sum() != 0:
            y = y[y > 0].sum() + y
        return y.sin()

    compiled = Compiled(program, fullgraph=False)
    check(program, mesh, (data(mesh, 4, 3), [S0]), compiled=compiled)
    assert compiled.compilations >= 2


@pytest.mark.distributed(2)
def test_an_optimizer_step_compiles(mesh):
    plain = [data(mesh, 4, 3, seed=i).requires_grad_() for i in range(2)]
    sharded = [
        place(p.clone(), mesh, [at]).requires_grad_() for p, at in zip(plain, (S0, R), strict=True)
    ]
    for parameters in (plain, sharded):
        optimizer = torch.optim.AdamW(parameters, lr=0.1, foreach=True)
        step = optimizer.step if parameters is plain else Compiled(optimizer.step, fullgraph=False)
        for _ in range(2):
            (parameters[0] @ parameters[1].t()).sin().sum().backward()
            step()
            optimizer.zero_grad()
    assert step.compilations >= 1
    assert_same(sharded, plain, rtol=1e-5, atol=1e-5)


@pytest.mark.distributed(2)
def test_what_cannot_be_compiled_says_so(mesh):
    x = place(data(mesh, 4, 3), mesh, [S0])
    with pytest.raises(Exception, match=r"tshard cannot compile indexing .* by a mask"):
        Compiled(lambda x: x[x > 0])(x)
    with pytest.raises(Exception, match=r"tshard cannot compile from_local\(run_check"):
        Compiled(lambda t: ShardedTensor.from_local(t, mesh, run_check=True))(x.to_local())
    row = x[0]  # This needed communication, and a graph could not write it back.
    with pytest.raises(Exception, match="a view that needed communication"):
        Compiled(lambda row: row.add_(1))(row)
    with pytest.raises(Exception, match="one of its aliases is an input too"):
        Compiled(lambda x, row: x.add_(1) + row)(x, row)
    Compiled(lambda x: x.add_(1))(x)
    assert_same([x, row], [data(mesh, 4, 3) + 1, data(mesh, 4, 3)[0] + 1])
    with pytest.raises(RuntimeError, match="index out of range"):
        Compiled(F.embedding)(torch.tensor([4]), x.cpu())


@pytest.mark.distributed(2)
def test_module_to_keeps_hooks_and_live_graphs(mesh):
    model = shard_module(torch.nn.Linear(4, 2), mesh, {"weight": [S0]})
    seen = []
    model.weight.register_hook(seen.append)
    loss = model(torch.ones(4, device=mesh.device_type)).sum()
    model.to(mesh.device_type)
    loss.backward()
    assert len(seen) == 1


@pytest.mark.distributed(2)
def test_operators_stay_apart_in_a_frame_that_dynamo_skips(mesh):
    def program(a, b):
        for _ in range(1):  # A break in a loop makes Dynamo give up on the frame.
            torch._dynamo.graph_break()
        c = a.clone()
        c += b
        c *= b
        return a - b, a + b, a * b, a / b, a.add(b), a.sub(b), -a, a.abs().sqrt(), c

    a, b = data(mesh, 5), data(mesh, 5, seed=1)
    compiled = torch.compile(program, backend="aot_eager")
    assert_same(compiled(*(place(x, mesh, [Shard(0)]) for x in (a, b))), program(a, b))
