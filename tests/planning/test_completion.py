import pytest
import torch
import torch.nn.functional as F

import tshard
from tests.planning import zoo
from tests.planning.support import Program, graph_of, mlp
from tshard import Partial, Replicate, Shard, complete_plan
from tshard.propagation.graph.completion import complete
from tshard.propagation.graph.graph import Role

R = Replicate()
X = torch.empty(8, 16)


def layouts(plan):
    return {name: placements[0] for name, placements in plan.items()}


def calls(plan):
    return {each.collective: each.calls for each in plan.collectives}


@pytest.mark.parametrize(
    "fixed", [{"0.weight": Shard(0)}, {"0.bias": Shard(0)}, {"2.weight": Shard(1)}]
)
def test_one_annotation_completes_an_mlp_in_either_direction(fixed):
    plan = complete_plan(mlp(), 2, (X,), fixed)
    expected = {"0.weight": Shard(0), "0.bias": Shard(0), "2.weight": Shard(1), "2.bias": R}
    assert layouts(plan) == expected
    assert calls(plan) == {"all_reduce": 1} and plan.notes == ()


def test_the_activation_follows_and_the_second_product_is_partial():
    graph = graph_of(mlp(), 2, X)
    (first,) = [node for node in graph.with_role(Role.PARAMETER) if node.name == "0.weight"]
    strategies = complete(graph, {first: [Shard(0)]})
    last = {str(node): strategy.output_specs[0].placements for node, strategy in strategies.items()}
    assert last["aten.gelu.default"] == last["aten.gelu_backward.default"] == (Shard(1),)
    assert last["aten.addmm.default"] == (Partial(),)


def test_an_output_reaches_back_to_the_input_and_the_weights():
    plan = complete_plan(mlp(), (2, 2), (X,), {"output:0": [Shard(0), Shard(1)]})
    assert plan.inputs["input:input"].placements == (Shard(0), R)
    assert plan["2.weight"] == plan["2.bias"] == (R, Shard(0))


def test_a_conflict_becomes_a_reshard():
    plan = complete_plan(mlp(), 2, (X,), {"*.weight": Shard(0)})
    assert plan["0.weight"] == plan["2.weight"] == (Shard(0),)
    assert "all_gather" in calls(plan)


def test_a_parameter_yields_to_the_batch_but_keeps_its_layout():
    plan = complete_plan(mlp(bias=False), 2, (X,), {"*.weight": Shard(0), "input:*": Shard(0)})
    assert set(layouts(plan).values()) == {Shard(0)}
    assert calls(plan) == {"all_gather": 3, "reduce_scatter": 2}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a: a.t().reshape(4, 4, 8).permute(2, 0, 1).flatten(1), Shard(1)),
        (lambda a: a.sum(0, keepdim=True).expand(8, 16), Shard(1)),
        (lambda a: F.layer_norm(a, [16]), Shard(1)),
        (lambda a: F.dropout(a, 0.5), Shard(1)),
        (lambda a: a.log_softmax(-1), Shard(1)),
        (lambda a: F.embedding(torch.arange(8), a), Shard(1)),
        (lambda a: torch.cat([a[:4], torch.stack(a.unbind()[4:])]), Shard(1)),
        (lambda a: torch._foreach_mul([a, a], 2.0)[1], Shard(1)),
        (lambda a: torch.cat([a[:, :8], a[:, :8]], 1), R),
        (lambda a: a.cumsum(1), R),
    ],
)
def test_a_shard_passes_through_each_family_in_both_directions(function, expected):
    model = Program(lambda m, x: function(m.a) * m.b, a=(8, 16), b=(8, 16))
    assert complete_plan(model, 2, (X,), {"a": Shard(1)})["b"] == (expected,)
    if expected is not R:
        assert complete_plan(model, 2, (X,), {"b": Shard(1)})["a"] == (expected,)


def test_attention_and_the_loss_carry_a_few_annotations_to_megatrons_plan():
    model, inputs = zoo.build("gpt2")
    fixed = {"*.c_proj.weight": Shard(0), "lm_head.weight": Shard(0)}
    plan = complete_plan(model, 2, inputs, fixed)
    assert {name: list(p) for name, p in plan.items()} == zoo.megatron("gpt2", model, 1)
    assert calls(plan)["all_reduce"] <= 2 * (2 + 2) + 3  # Embedding, loss and the head's gradient.
    assert plan.bytes_sent < 11 * 4 * 16 * 64 * 4  # The logits are not gathered.


def test_fallbacks_are_reported():
    model = Program(lambda m, x: m.a.cumsum(1).take(torch.tensor([3])), a=(8, 16))
    notes = "\n".join(complete_plan(model, 2, (X,), {"a": Shard(1)}).notes)
    assert "aten.cumsum.default cannot run on shards of float32[8, 16] [S(1)]" in notes
    assert "aten.put.default has no sharding rule" in notes


def test_a_registered_rule_is_used():
    @torch.library.custom_op("tshard_planning::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    model = Program(lambda m, x: twice(x) * m.a, a=(8, 16))
    assert complete_plan(model, 2, (X,), {"input:*": Shard(1)})["a"] == (R,)
    tshard.register_rule(twice)(lambda call: tshard.Rule.einsum("ab->ab"))
    assert complete_plan(model, 2, (X,), {"input:*": Shard(1)})["a"] == (Shard(1),)


def test_the_model_and_the_generator_are_left_alone():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Dropout())
    before, state = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    complete_plan(model, 2, (X,), {})
    torch.testing.assert_close(dict(model.state_dict()), before)
    assert torch.equal(state, torch.get_rng_state()) and model[0].weight.grad is None


@pytest.mark.distributed(2)
def test_a_sharded_input_is_an_annotation(mesh):
    plan = complete_plan(mlp(), mesh, (tshard.distribute_tensor(X, mesh, [Shard(1)]),), {})
    assert plan["0.weight"] == (Shard(1),)
