"""The strategy layer by itself: what it enumerates, what it picks, and how all that prints."""

import itertools
import subprocess
import sys
import textwrap

import pytest
import torch

from tests.propagation.support import S0, S1, P, R, layouts
from tshard import Partial, Rule, Shard
from tshard.propagation import (
    Call,
    Link,
    OpStrategy,
    Spec,
    StrategyType,
    Topology,
    TupleStrategy,
    classify_einsum,
    op_strategy,
    plan_transfer,
    rule_strategy,
    select_strategy,
    transfer_cost,
)
from tshard.propagation.registry import parts_of

aten = torch.ops.aten
LINE = Topology(4, links=[Link(latency=10e-6, bandwidth=1e6)])  # A byte takes a microsecond.
SQUARE = Topology((2, 2))


def spec(shape, *placements, dtype=torch.float32):
    return Spec(SQUARE if len(placements) == 2 else LINE, shape, placements or None, dtype)


@pytest.mark.parametrize(
    ("equation", "classes"),
    [
        ("abc,abc->abc", "abc/-/-/-"),
        ("mk,kn->mn", "-/k/m/n"),
        ("bmk,bkn->bmn", "b/k/m/n"),
        ("bcmk,bckn->bcmn", "bc/k/m/n"),
        ("abc,ab->abc", "ab/-/c/-"),
        ("abd,bf->abfd", "b/-/ad/f"),
    ],
)
def test_einsum_classes(equation, classes):
    dims = classify_einsum(equation)
    found = (dims.batch, dims.contracting, dims.left_only, dims.right_only)
    assert "/".join(names or "-" for names in found) == classes


@pytest.mark.parametrize("equation", ["mk,kn", "m1,kn->mn", "ab->a", "aa,ab->b"])
def test_a_bad_equation_is_refused(equation):
    with pytest.raises(ValueError, match=r"equation|two operands|only once"):
        classify_einsum(equation), Rule.einsum(equation)


@pytest.mark.parametrize(
    ("equation", "mesh", "linear", "count"),
    [
        ("mk,kn->mn", LINE, False, 4),
        ("mk,kn->mn", SQUARE, False, 16),
        ("bmk,bkn->bmn", LINE, False, 5),
        ("bmk,bkn->bmn", SQUARE, False, 25),
        ("abcd,abcd->abcd", LINE, False, 5),
        ("bcd,abcd->abcd", LINE, False, 5),
        ("abcd,abcd->abcd", LINE, True, 6),
    ],
)
def test_einsum_counts(equation, mesh, linear, count):
    *operands, result = (Spec(mesh, [8] * len(x)) for x in equation.replace("->", ",").split(","))
    found = rule_strategy(Rule.einsum(equation, linear=linear), operands, [result])
    assert len(found) == len({(s.input_specs, s.output_specs) for s in found.alternatives}) == count
    if op := {"mk,kn->mn": aten.mm.default, "bmk,bkn->bmn": aten.bmm.default}.get(equation):
        assert len(op_strategy(op, *operands)) == count


def test_each_operand_has_a_cost_from_each_alternative_of_its_producer():
    producer = op_strategy(aten.mm.default, spec((8, 12)), spec((12, 16)))
    weight = spec((16, 4), S0)
    for strategy in op_strategy(aten.mm.default, producer, weight).alternatives:
        left, right = strategy.input_specs
        arrivals = [transfer_cost(s.output_specs[0], left) for s in producer.alternatives]
        assert strategy.costs == (tuple(arrivals), (transfer_cost(weight, right),))


def test_lists_go_through_tuple_strategies():
    pieces = op_strategy(aten.split.Tensor, spec((8, 8), S1), 4)
    rows = op_strategy(aten.unbind.int, spec((3, 8), S1))
    assert [(type(s), len(s)) for s in (pieces, rows)] == [(TupleStrategy, 2), (TupleStrategy, 3)]
    assert all(isinstance(s, StrategyType) for s in (pieces, *pieces.children))
    for op, elements in ((aten.cat.default, pieces), (aten.stack.default, rows)):
        joined = op_strategy(op, elements)
        assert isinstance(joined, OpStrategy)
        assert [len(row) for row in joined.best.costs] == [len(c) for c in elements.children]

    mixed = [spec((8, 8), S0), spec((4, 12), S1), spec((5,), R)]
    adam = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "weight_decay": 0.0, "eps": 1e-8}
    adam |= {"amsgrad": False, "maximize": False}
    for op, args, kwargs in [
        (aten._foreach_add.List, (mixed, mixed), {}),
        (aten._foreach_norm.Scalar, (mixed,), {}),
        (aten._fused_adam_.default, (*[mixed] * 4, [], [spec(())] * 3), adam),
    ]:
        assert len(op_strategy(op, *args, **kwargs).children) == 3
        selection = select_strategy(op, *args, **kwargs)
        assert isinstance(selection.considered, TupleStrategy)
        assert (selection.input_specs[:3], selection.cost) == (tuple(mixed), 0)


def test_the_transfers_of_one_list_pay_one_latency():
    rows, columns = [spec((8, 8), S0)] * 3, [spec((8, 8), S1)] * 3
    alone = transfer_cost(columns[0], rows[0])
    together = select_strategy(aten._foreach_add_.List, rows, columns).cost
    assert together == pytest.approx(3 * alone - 2 * LINE.links[0].latency)


@pytest.mark.parametrize("op", [aten.stack.default, aten.cat.default])
@pytest.mark.parametrize("shape", [(6, 8), (1024, 2048)])
def test_the_order_of_operands_does_not_change_the_cost_of_joining(op, shape):
    mesh = Topology((2, 2), hosts=2)
    specs = layouts(mesh, shape, [R, S0, S1, P, Partial("max")])
    groups = [*itertools.combinations(specs, 2), *list(itertools.combinations(specs, 3))[::23]]
    for group in groups:
        found = [select_strategy(op, list(order), 0) for order in itertools.permutations(group)]
        assert len({(s.cost, s.output_specs) for s in found}) == 1, group


def test_cost_decides_between_shard_dims_and_between_partial_kinds():
    def joined(*placements):
        operands = [spec((64, 64), placement) for placement in placements]
        return select_strategy(aten.stack.default, operands).output_specs[0].placements[0]

    assert (joined(S0, S1, S1), joined(S0, S0, S1)) == (Shard(2), Shard(1))
    most = Partial("max")
    assert (joined(P, most, most), joined(P, P, most)) == (most, P)


def test_an_op_without_a_rule_replicates():
    (only,) = op_strategy(aten.trace.default, spec((8, 8), S0)).alternatives
    assert only.input_specs == (spec((8, 8)),)
    assert only.cost == transfer_cost(spec((8, 8), S0), spec((8, 8)))


def test_it_plans_for_a_large_cluster_with_no_process_group():
    program = """
        import torch
        from tshard.propagation import Replicate, Shard, Spec, Topology, select_strategy

        mesh = Topology((512, 8), hosts=8)
        x = Spec(mesh, (2**22, 8192), [Shard(0), Replicate()])
        w = Spec(mesh, (8192, 32768), [Replicate(), Shard(1)])
        print(select_strategy(torch.ops.aten.mm.default, x, w), torch.distributed.is_initialized())
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == "[S(0), R], [R, S(1)] -> [S(0), S(1)]  (0.0 us) False\n"


X, INDICES = spec((4, 12)), spec((2, 5), dtype=torch.int64)
RULES = [
    (aten.mm.default, (X, spec((12, 8))), "mk,kn->mn"),
    (aten.addmm.default, (spec((8,)), X, spec((12, 8))), "n,mk,kn->mn; adds [0] once"),
    (aten.add.Tensor, (X, spec((4, 1))), "ab,a_->ab; linear in [0, 1]"),
    (aten.relu.default, (X,), "ab->ab"),
    (aten.sum.dim_IntList, (X, [1]), "ab->a; linear in [0]"),
    (aten.amax.default, (X, [0], True), "ab->_b; reduces as P(max)"),
    (aten.linalg_vector_norm.default, (X, 3), "ab->; reduces as P(norm, p=3)"),
    (aten._softmax.default, (X, -1, False), "ab->ab; exchanges along b"),
    (aten.view.default, (X, [4, 3, 4]), "a(b*c)->abc; keeps any partial in [0]"),
    (aten.split.Tensor, (X, 4, 1), "a(3*Z)->a(1*Z),a(1*Z),a(1*Z); keeps any partial in [0]"),
    (aten.stack.default, ([X, X], 1), "ac,ac->a_c; keeps any partial in [0, 1]"),
    (aten.embedding.default, (X, INDICES), "VH,ab->abH"),
    (aten.zeros_like.default, (X,), "ab->ab; reads only the shape of [0]"),
]


@pytest.mark.parametrize(("op", "args", "printed"), RULES, ids=[str(row[0]) for row in RULES])
def test_how_rules_print(op, args, printed):
    (part,) = parts_of(Call(op, args, {}))
    assert str(part.rule) == printed


def assert_prints(item, text):
    assert str(item) == textwrap.dedent(text).strip()


def test_how_strategies_print():
    x, w = spec((8, 16), S0), spec((16, 4), S0)
    assert_prints(x, "float32[8, 16] [S(0)]")
    assert_prints(
        op_strategy(aten.mm.default, x, w),
        """
        OpStrategy:
          [R], [R] -> [R]  (586.0 us)
          [S(1)], [S(0)] -> [P(sum)]  (106.0 us)
          [S(0)], [R] -> [S(0)]  (202.0 us)
          [R], [S(1)] -> [S(1)]  (452.0 us)
        """,
    )
    assert_prints(
        op_strategy(aten._foreach_neg.default, [spec((8,), S0), spec((4,), P)]),
        """
        TupleStrategy:
          OpStrategy:
            [R] -> [R]  (34.0 us)
            [S(0)] -> [S(0)]  (0.0 us)
          OpStrategy:
            [R] -> [R]  (34.0 us)
            [S(0)] -> [S(0)]  (22.0 us)
        """,
    )
    assert_prints(select_strategy(aten.t.default, x), "[S(0)] -> [S(1)]  (0.0 us)")
    assert_prints(
        plan_transfer(x, x.with_placements([Shard(1, groups=2)])),
        "[S(0)] -> [S(1, groups=2)]: all_to_all over axes [0], 96 B",
    )
    assert_prints(plan_transfer(x, x), "nothing to do")
