import copy
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tshard
from tests.planning.support import Program, assert_close, check_lowered, mlp, whole
from tshard import Replicate, Shard, complete_plan
from tshard.comm.mesh import mesh_of
from tshard.core.dispatch import eager
from tshard.planning.capture import capture
from tshard.planning.plan import Entry
from tshard.planning.solving import summarise
from tshard.propagation.graph.graph import Role
from tshard.propagation.graph.space import Space


def attention(m, x):
    q, k, v = (part.view(2, 3, 2, 3).transpose(1, 2) for part in (x @ m.qkv).split(6, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def classifier(m, x):
    tokens = x[..., 0].argsort(-1)
    hidden = F.layer_norm(F.embedding(tokens, m.table) + x, [6], m.scale, m.shift)
    return F.cross_entropy((hidden @ m.table.t()).flatten(0, 1), tokens.flatten())


def statistics(m, x):
    y = x * m.scale
    spread = y.var(-1, keepdim=True) + y.logsumexp(-1, keepdim=True) + y.max(-1, keepdim=True)[0]
    return y.softmax(-1) * spread + y.amax(1, keepdim=True) + y.norm(dim=0) + y.mean()


def writes(m, x):
    y = x * m.scale
    row = y[:, 1]
    y.transpose(0, 1)[1:].mul_(2)
    y.view(6, 6)[0] = m.shift
    return y.relu_() + row.unsqueeze(1)


def lists(m, x):
    with torch.no_grad():
        parts = torch._foreach_mul([x[0], x[1, 0]], 2.0)
        torch._foreach_add_(parts, [x[1], x[0, 0]])
    scaled = torch._foreach_mul([m.scale, m.shift], 3.0)
    return torch.cat([torch.stack(scaled), parts[0]]) * parts[1]


def dropout(m, x):
    return F.dropout(x @ m.qkv, 0.5)


def without_a_rule(m, x):
    return (x * m.scale).take(torch.tensor([0, 7, 35])) * m.shift[:3]


def recomputed(m, x):
    return checkpoint(lambda y: (y @ m.qkv).tanh(), x * m.scale, use_reentrant=False)


def shared_gradient(m, x):
    return x * (m.scale + m.shift)


PROGRAMS = [attention, classifier, statistics, writes, lists, dropout, without_a_rule, recomputed]


def program(function):
    return Program(function, qkv=(6, 18), table=(5, 6), scale=6, shift=6)


def random_plan(model, mesh, inputs, seed):
    """A strategy for every op drawn from all that the search may pick."""
    live, draw = mesh_of(mesh), random.Random(seed)
    captured = capture(model, live, inputs, {}, live.device)
    graph = captured.graph
    plain = graph.with_role(Role.BUFFER, Role.CONSTANT)
    space = Space(graph, dict.fromkeys(plain, [Replicate()] * mesh.ndim), 2)
    options = space.options([space.completed()], tuple((axis,) for axis in live.axes))
    strategies = space.expand([draw.choice(each) for each in options])
    parameters, given = (
        {node.name: Entry.of(strategies[node].output_specs[0]) for node in graph.with_role(role)}
        for role in (Role.PARAMETER, Role.INPUT)
    )
    solution = summarise(captured, strategies, "drawn", 2)
    return tshard.Plan(live.shape, parameters, given, {}, {}, None, 2, solution, mesh)


@pytest.mark.distributed(3, (2, 2))
@pytest.mark.parametrize("function", PROGRAMS)
@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 12), marks=pytest.mark.slow)])
def test_any_strategies_give_one_devices_answer(mesh, function, seeds):
    model, inputs = program(function), (torch.randn(2, 3, 6),)
    for seed in seeds:
        lowered = check_lowered(random_plan(model, mesh, inputs, seed), model, inputs)
        assert lowered.plan.status == "drawn"


@pytest.mark.distributed(3)
@pytest.mark.parametrize("window", [(0, 2, 1), (1, 3, 2), (2, 2, 2)], ids=str)
def test_a_write_through_windows_that_tile_the_tensor(mesh, window):
    def write(m, x):
        y = x * m.scale
        y.unfold(*window).cumsum_(-1)
        return y

    model, inputs = program(write), (torch.randn(2, 3, 6),)
    check_lowered(random_plan(model, mesh, inputs, 0), model, inputs)


@pytest.mark.distributed(3)
@pytest.mark.parametrize("name", ["view", "_unsafe_view"])
def test_a_view_merges_dims_of_overlapping_windows_that_moved(mesh, name):
    view = getattr(torch.ops.aten, name)
    model = program(lambda m, x: view((x[0] * m.scale).unfold(0, 2, 1), [12, 2]) * 2)
    inputs = (torch.randn(2, 3, 6),)
    for seed in range(12):
        check_lowered(random_plan(model, mesh, inputs, seed), model, inputs)


@pytest.mark.distributed(2)
def test_out_keeps_the_strides_of_its_destination(mesh):
    def write(m, x):
        y = x * 1
        flat, turned = y.view(36), y.transpose(0, 2).clone()
        source = x.transpose(0, 2).contiguous()
        torch.add(source, 1, out=y.transpose(0, 2))
        torch.add(source, 2, out=turned)
        return (flat[:6] + turned.as_strided([6], [1])) * m.scale

    model, inputs = program(write), (torch.randn(2, 3, 6),)
    check_lowered(random_plan(model, mesh, inputs, 0), model, inputs)


@pytest.mark.distributed(2)
def test_a_write_through_windows_that_overlap_is_refused(mesh):
    model = program(lambda m, x: (x * m.scale).unfold(2, 3, 2).zero_())
    with pytest.raises(NotImplementedError, match=r"cannot follow a write through aten\.unfold"):
        complete_plan(model, mesh, (torch.randn(2, 3, 6),), {}).lower(model)


@pytest.mark.distributed(2)
def test_batch_norm_updates_its_buffers(mesh):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    inputs = (torch.randn(5, 3, 6, 6),)
    lowered = check_lowered(
        complete_plan(model, mesh, inputs, {"input:*": Shard(0)}), model, inputs
    )
    assert lowered.module[1].num_batches_tracked == 2
    model.load_state_dict({name: whole(t) for name, t in lowered.module.state_dict().items()})
    assert_close(whole(lowered.eval()(*inputs)), model.eval()(*inputs))


@pytest.mark.distributed(2)
def test_no_op_is_dispatched(mesh, monkeypatch):
    model, x = mlp(), torch.randn(8, 16)
    lowered = complete_plan(model, mesh, (x,), {"0.weight": Shard(0)}).lower(model)
    lowered(x)
    seen, run = [], eager.run
    monkeypatch.setattr(eager, "run", lambda op, *rest: seen.append(op) or run(op, *rest))
    lowered(x).backward(torch.ones(8, 16))
    assert set(seen) <= {torch.ops.aten.detach.default}  # Autograd's, to store each gradient.


@pytest.mark.distributed(2)
@pytest.mark.parametrize("placement", [None, Shard(1)])
def test_inputs_get_gradients_and_micro_batches_add_up(mesh, placement):
    model, x = mlp(), torch.randn(8, 16, requires_grad=True)
    reference = copy.deepcopy(model)
    own = x.detach().clone().requires_grad_()
    own = tshard.distribute_tensor(own, mesh, placement) if placement else own
    lowered = complete_plan(model, mesh, (x,), {"input:input": Shard(0)}).lower(model)
    sum(reference(x).square().sum() for _ in range(2)).backward()
    for output in [lowered(own), lowered(input=own)]:
        output.square().sum().backward()
    assert type(own.grad) is type(own)
    assert_close(whole(own.grad), x.grad)
    assert_close(whole(model[0].weight.grad), reference[0].weight.grad)


@pytest.mark.distributed(2)
def test_gradients_share_no_memory(mesh):
    model, x = program(shared_gradient), torch.ones(6)
    complete_plan(model, mesh, (x,), {"scale": Shard(0)}).lower(model)(x).sum().backward()
    model.scale.grad.zero_()
    assert model.shift.grad.tolist() == [1] * 6


@pytest.mark.distributed(2)
def test_autocast_and_frozen_parameters_are_followed(mesh):
    model, x = mlp(), torch.randn(8, 16)
    reference = copy.deepcopy(model)
    lowered = complete_plan(model, mesh, (x,), {"0.weight": Shard(0)}).lower(model)
    lowered(x)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        assert_close(whole(lowered(x)), reference(x), rtol=0.02, atol=0.02)
    model[0].requires_grad_(False)
    lowered(x).sum().backward()
    assert [p.grad is None for p in model.parameters()] == [True, True, False, False]
    with torch.no_grad():
        assert not lowered(x).requires_grad


@pytest.mark.distributed(2)
def test_an_optimizer_made_after_shard_module_still_holds(mesh):
    model, x = mlp(), torch.randn(8, 16)
    plan = complete_plan(model, 2, (x,), {"input:*": Shard(0), "0.weight": Shard(0)})
    expected = model(x)
    with pytest.raises(ValueError, match=r"plan.lower\(model, mesh\)"):
        plan.lower(model)
    before = list(tshard.shard_module(model, mesh, plan).parameters())
    lowered = plan.lower(model)
    assert all(a is b for a, b in zip(before, lowered.parameters(), strict=True))
    assert_close(whole(lowered(x)), expected)
    assert model(x).placements == (Shard(0),)


@pytest.mark.distributed(2)
def test_misuse_gets_clear_errors(mesh):
    model = Program(lambda m, x: {"loss": (x @ m.w).sum(), "logits": x @ m.w}, w=(4, 4))
    x = torch.randn(8, 4)
    plan = complete_plan(model, mesh, (x,), {"w": Shard(1)})
    with pytest.raises(ValueError, match=r"another model: 0.bias is missing in the plan"):
        plan.lower(mlp())
    with pytest.raises(ValueError, match=r"for a mesh of shape \(4,\)"):
        replace(plan, mesh_shape=(4,)).lower(model)
    lowered = plan.lower(model)
    with pytest.raises(ValueError, match=r"made for input:0 float32\[8, 4\], but got .*\[7, 4\]"):
        lowered(x[:7])
    with pytest.raises(RuntimeError, match=r"starts from output:loss alone.*output:logits"):
        lowered(x)["logits"].sum().backward()
    loss = lowered(x)["loss"]
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="call it again"):
        loss.backward()
    loss = lowered(x)["loss"]
    with torch.no_grad():
        model.w.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.distributed(2)
def test_ranks_with_different_plans_all_raise(mesh):
    model, x = mlp(), torch.randn(8, 16)
    plan = complete_plan(
        model,
        2,
        (x,),
        {
            "*.weight": Replicate(),
            "*.bias": Replicate(),
            "input:*": [Shard(0), Replicate()][mesh.get_rank()],
        },
    )
    with pytest.raises(tshard.RanksDisagree, match="same model and plan"):
        plan.lower(model, mesh)(x)
