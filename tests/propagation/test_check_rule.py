"""`register_rule`, and `check_rule`: it passes right rules and names the flaw of wrong ones."""

from dataclasses import replace

import pytest
import torch
from torch import Tensor

import tshard
from tshard import Partial, Replicate, Rule, Shard, distribute_tensor, events
from tshard.propagation import Linear, Spec, Topology, registry
from tshard.testing import check_rule
from tshard.tools.shards import settled, shard_of

aten = torch.ops.aten


@torch.library.custom_op("tshard_rules::gate", mutates_args=())
def gate(x: Tensor, up: Tensor, scale: float) -> Tensor:
    return torch.tanh(x) @ up * scale


@gate.register_fake
def _(x, up, scale):
    return x.new_empty(x.shape[0], up.shape[1])


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])
    ctx.scale = inputs[2]


def _backward(ctx, gradient):
    x, up = ctx.saved_tensors
    gradient, squashed = gradient * ctx.scale, torch.tanh(x)
    return gradient @ up.T * (1 - squashed**2), squashed.T @ gradient, None


gate.register_autograd(_backward, setup_context=_save)


@tshard.register_rule(gate)
def gate_rule(call):
    return Rule.einsum("mk,kn->mn")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def use_rule(monkeypatch, op, rule):
    """Like `register_rule`, for the length of one test."""
    local = (lambda exchange, *args: op(*args)) if rule.exchanged else None
    monkeypatch.setitem(registry.user_rules, op, registry.UserRule(lambda call: rule, local, ""))


def test_a_right_rule_passes_with_no_process_group():
    strategies = check_rule(gate, (randn(5, 4), randn(4, 6)), {"scale": 0.5})
    assert not torch.distributed.is_initialized()
    specs = [spec for strategy in strategies for spec in strategy.input_specs]
    assert {spec.mesh.shape for spec in specs} == {(2,), (3,), (4,), (2, 2)}
    seen = {spec.placements[0] for spec in specs}
    assert {Replicate(), Shard(0), Shard(1), Shard(1, groups=2), Shard(1, unit=2)} <= seen


@pytest.mark.parametrize("size", [1, 2, 7, 12, 18, 64])
def test_the_default_meshes_give_uneven_and_empty_shards(size):
    specs = [s.input_specs[0] for s in check_rule(aten.relu.default, (randn(size),))]
    lengths = [
        {spec.local_shape((rank,))[0] for rank in range(spec.mesh.size)}
        for spec in specs
        if spec.placements == (Shard(0),)
    ]
    assert any(0 in own for own in lengths)
    can_be_uneven = any(len({len(c) for c in randn(size).chunk(n)}) > 1 for n in range(1, size))
    assert any(len(own - {0}) > 1 for own in lengths) == can_be_uneven


def test_arguments_and_generator_are_left_alone():
    x = randn(4, 5)
    state = torch.get_rng_state()
    check_rule(aten.normal_.default, (x,), mesh=3)
    assert torch.equal(x, randn(4, 5))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["sum", "avg", "max", "min", "product", "norm"])
def test_terms_differ_and_stand_for_the_whole(kind):
    whole = randn(6, 5)
    whole[0, :3] = torch.tensor([torch.inf, 0, 3e38])
    spec = Spec(Topology(3), whole.shape, [Partial(kind)])
    terms = [shard_of(whole, spec, (rank,)) for rank in range(3)]
    torch.testing.assert_close(settled({(i,): t for i, t in enumerate(terms)}, spec)[0,], whole)
    assert not any(
        torch.allclose(term, other) for term in terms for other in terms if other is not term
    )
    assert all(term.count_nonzero() and not torch.equal(term, whole) for term in terms)


def linear_in(equation, *operands, kinds=("sum",)):
    return replace(Rule.einsum(equation), linear=[Linear(operands, kinds)])


X, Y, BIAS = randn(4, 6), randn(6, 5), randn(5)
WRONG = {
    "shards a dim that the op needs whole": (
        aten.cumsum.default, (X, 1), Rule.einsum("ab->ab"), "[S(1)] -> [S(1)]", "differs"),
    "names the wrong dims": (
        aten.mm.default, (X, Y), Rule.einsum("km,kn->mn"), "[S(0)], [S(0)] -> [P(sum)]", "raised"),
    "misplaces the result": (
        aten.t.default, (X,), Rule.einsum("ab->ab"), "[S(0)] -> [S(0)]", "has shape"),
    "sums where it should take the largest": (
        aten.amax.default, (X, [1]), Rule.einsum("ab->a"), "[S(1)] -> [P(sum)]", "differs"),
    "adds a bias on every rank": (
        aten.addmm.default, (BIAS, X, Y), Rule.einsum("n,mk,kn->mn"),
        "[R], [S(1)], [S(0)] -> [P(sum)]", "differs"),
    "takes relu to be linear": (
        aten.relu.default, (X,), linear_in("ab->ab", 0), "[P(sum)] -> [P(sum)]", "differs"),
    "multiplies two pending sums": (
        aten.mul.Tensor, (X, X), linear_in("ab,ab->ab", 0, 1),
        "[P(sum)], [P(sum)] -> [P(sum)]", "differs"),
    "adds a replica to each term": (
        aten.add.Tensor, (X, X), linear_in("ab,ab->ab", 0), "[P(sum)], [R] -> [P(sum)]", "differs"),
    "adds pending maxima": (
        aten.add.Tensor, (X, X), linear_in("ab,ab->ab", 0, 1, kinds=("max",)),
        "[P(max)], [P(max)] -> [P(max)]", "differs"),
    "negates a pending maximum": (
        aten.neg.default, (X,), linear_in("ab->ab", 0, kinds=("max",)),
        "[P(max)] -> [P(max)]", "differs"),
    "is right for chunks but not for groups": (
        aten.repeat.default, (X, [1, 2]), Rule([["a", "b"]], [["a", ("b", 2)]]), "[S(1", "differs"),
    "ignores an operand that it reads": (
        aten.relu.default, (X,), Rule(["ab"], ["ab"], unread=[0]), "[R] -> [R]", "differs"),
    "writes in place along a sharded dim": (
        aten.cumsum_.default, (X, 0), Rule.einsum("ab->ab"), "[S(0)] -> [S(0)]", "differs"),
    "promises an exchange that never happens": (
        aten.cumsum.default, (X, 1), Rule(["ab"], ["ab"], exchanged="b"),
        "[S(1)] -> [S(1)]", "differs"),
}  # fmt: skip


@pytest.mark.parametrize("flaw", WRONG)
def test_a_wrong_rule_is_caught(flaw, monkeypatch):
    op, args, rule, strategy, problem = WRONG[flaw]
    use_rule(monkeypatch, op, rule)
    with pytest.raises(AssertionError) as caught:
        check_rule(op, args)
    lines = str(caught.value).splitlines()
    assert lines[0] == f"the rule `{rule}` of {op} is wrong"
    assert lines[2].startswith(f"  strategy: {strategy}")
    assert problem in lines[3]


@torch.library.custom_op("tshard_rules::row_mean", mutates_args=())
def row_mean(x: Tensor) -> Tensor:
    return x.mean(1)


row_mean.register_fake(lambda x: x.new_empty(len(x)))


def test_a_rule_that_is_right_only_for_even_shards_is_caught():
    tshard.register_rule(row_mean)(lambda call: Rule.einsum("ab->a", reduction=Partial("avg")))
    check_rule(row_mean, (randn(3, 16),), mesh=2)
    with pytest.raises(
        AssertionError, match=r"\[S\(1\)\] -> \[P\(avg\)\], on a mesh of shape \(3,"
    ):
        check_rule(row_mean, (randn(3, 16),))


def test_misuse_is_explained(monkeypatch):
    with pytest.raises(ValueError, match="has no rule to check"):
        check_rule(aten.trace.default, (X,))
    with pytest.raises(TypeError, match=r"several overloads.*aten\.add\.Tensor"):
        check_rule(aten.add, (X, X))
    with pytest.raises(TypeError, match="not an operator"):
        check_rule(torch.relu, (X,))
    with pytest.raises(TypeError, match="a tuple of arguments"):
        check_rule(aten.relu.default, X)
    use_rule(monkeypatch, aten.relu.default, Rule.einsum("abc->abc"))
    with pytest.raises(ValueError, match="does not fit"):
        check_rule(aten.relu.default, (X,))


@pytest.mark.distributed(3, (2, 2))
def test_on_real_ranks_all_pass_or_all_raise(mesh, monkeypatch):
    assert len(check_rule(gate, (randn(2, 5), randn(5, 3), 2.0), mesh=mesh)) == 4**mesh.ndim
    for flaw in ("adds a bias on every rank", "names the wrong dims"):
        op, args, rule, *_ = WRONG[flaw]
        use_rule(monkeypatch, op, rule)
        with pytest.raises(AssertionError, match=f"of {op} is wrong"):
            check_rule(op, args, mesh=mesh)


@pytest.mark.distributed(3)
def test_a_registered_rule_runs_sharded_with_autograd(mesh):
    wholes = [randn(4, 5).requires_grad_(), randn(5, 3).requires_grad_()]
    x, up = (distribute_tensor(t, mesh, [Shard(d)]) for t, d in zip(wholes, (1, 0), strict=True))
    with events.watch() as seen:
        result = gate(x, up, 0.5)
    assert (result.placements, seen) == ((Partial(),), [])
    expected = gate(*wholes, 0.5)
    torch.testing.assert_close(result.full_tensor(), expected)
    result.square().sum().backward()
    expected.square().sum().backward()
    for sharded, whole in zip((x, up), wholes, strict=True):
        assert sharded.grad.placements == sharded.placements
        torch.testing.assert_close(sharded.grad.full_tensor(), whole.grad)


@pytest.mark.distributed(2)
def test_a_rule_takes_effect_after_its_op_has_run_without_one(mesh):
    x = distribute_tensor(X, mesh, [Shard(0)])
    tshard.register_rule(row_mean)(lambda call: None)
    assert row_mean(x).placements == (Replicate(),)
    tshard.register_rule(row_mean)(lambda call: Rule.einsum("a_->a"))
    assert row_mean(x).placements == (Shard(0),)
    torch.testing.assert_close(row_mean(x).full_tensor(), X.mean(1))
