"""Each kind of parallelism against one process, with the collectives that it may use."""

import copy
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import tshard
from tests import models
from tests.models import (
    R,
    batches_for,
    bert,
    compare,
    gpt2,
    kinds,
    llama,
    mixtral,
    on_device,
    resnet,
    sent,
    smollm,
    train,
    twins,
    whole,
)
from tshard import Shard, events

LAYERS, BLOCKS = 2, 3  # Of the Llama: each layer is a block, and so is all the rest.
SMALL = 500  # Bytes. Masks, counts and row statistics stay below this; activations do not.


def large(traffic):
    return [each for each in traffic if each.nbytes > SMALL or moves_a_parameter([each])]


def moves_a_parameter(traffic):
    return any(step.source.is_parameter for t in traffic for step in t.steps)


def of_activations(traffic):
    return [each for each in traffic if each.cause != "summing gradients"]


def all_of(traffic):
    return [collective for phase in traffic.values() for collective in phase]


def parameter_bytes(build):
    return sum(parameter.nbytes for parameter in build().parameters())


@pytest.mark.distributed(2)
@pytest.mark.parametrize("build", [llama, gpt2, bert, mixtral])
def test_tensor_parallel_costs_two_all_reduces_a_layer_each_way(mesh, build):
    traffic = compare(build, mesh, ["tp"], size=2)
    # One more each way serves the embedding and the head.
    assert kinds(large(traffic["forward"])) == {"all_reduce": 2 * LAYERS + 1}
    assert kinds(traffic["backward"]) == {"all_reduce": 2 * LAYERS + 1}
    assert not large(traffic["update"])
    assert not moves_a_parameter(all_of(traffic))


@pytest.mark.distributed(2, 3)
def test_heads_and_vocabulary_that_the_ranks_do_not_divide(mesh):
    traffic = compare(smollm, mesh, ["tp"], size=2)
    gathered = [t for t in all_of(traffic) if t.collective == "all_gather"]
    assert not moves_a_parameter(gathered)


@pytest.mark.distributed(2)
def test_experts_stay_sharded_when_their_fused_weight_is_split_plainly(mesh, monkeypatch):
    monkeypatch.setitem(models.TENSOR_PLANS[mixtral], "*.experts.gate_up_proj", Shard(1))
    traffic = compare(mixtral, mesh, ["tp"], size=2)
    assert not moves_a_parameter(t for t in all_of(traffic) if t.collective == "all_gather")


@pytest.mark.distributed(2)
@pytest.mark.parametrize("role", ["tp", "dp", "fsdp"])
def test_convolutions_and_batch_norm(mesh, role):
    compare(resnet, mesh, [role])


@pytest.mark.distributed(2)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_data_parallel_reduces_once_however_many_micro_batches(mesh, set_to_none):
    traffic = compare(llama, mesh, ["dp"], micro=2, set_to_none=set_to_none)
    assert not large(traffic["forward"])
    assert not traffic["update"]
    assert kinds(traffic["backward"]) == {"all_reduce": 1}
    assert sent(traffic["backward"]) == parameter_bytes(llama)


@pytest.mark.distributed(2)
def test_data_parallel_reduces_just_the_used_rows_of_a_position_table(mesh):
    traffic = compare(gpt2, mesh, ["dp"])
    assert sent(of_activations(traffic["backward"])) == models.LENGTH * models.WIDTH * 4
    assert kinds(traffic["backward"] + traffic["update"]) == {"all_reduce": 2}


@pytest.mark.distributed(2)
def test_gradients_reduce_in_buckets_of_bounded_size(mesh, monkeypatch):
    monkeypatch.setattr("tshard.core.value.BUCKET_BYTES", 30_000)
    update = compare(llama, mesh, ["dp"], steps=1)["update"]
    assert set(kinds(update)) == {"all_reduce"}
    assert 4 <= len(update) <= 5
    assert max(collective.nbytes for collective in update) <= 30_000


@pytest.mark.distributed(3)
@pytest.mark.parametrize("role", ["dp", "fsdp"])
def test_uneven_and_empty_shards_of_a_batch(mesh, role):
    compare(llama, mesh, [role], size=4, steps=1)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_fully_sharded_gathers_and_scatters_a_block_at_a_time(mesh, set_to_none):
    traffic = compare(llama, mesh, ["fsdp"], micro=2, set_to_none=set_to_none)
    assert kinds(large(traffic["forward"])) == {"all_gather": 2 * BLOCKS}
    # The head's weights stay until backward, which starts with them.
    expected = {"all_gather": 2 * LAYERS, "reduce_scatter": 2 * BLOCKS}
    assert kinds(of_activations(traffic["backward"])) == expected
    assert sent(all_of(traffic)) < 2 * 3 * parameter_bytes(llama) / 2


@pytest.mark.distributed(2)
@pytest.mark.parametrize("build", [gpt2, mixtral])
def test_other_models_fully_sharded(mesh, build):
    compare(build, mesh, ["fsdp"])


@pytest.mark.distributed(2)
@pytest.mark.parametrize("size", [1, 2])
def test_sequence_parallel_splits_each_all_reduce_in_two(mesh, size):
    traffic = compare(llama, mesh, ["sp"], size=size)
    expected = {"all_gather": 2 * LAYERS + 1, "reduce_scatter": 2 * LAYERS + 1}
    assert kinds(large(traffic["forward"])) == expected
    expected["all_gather"] += 2 * LAYERS  # Backward has kept only this rank's positions.
    assert kinds(of_activations(traffic["backward"])) == expected
    assert not moves_a_parameter(all_of(traffic))


@pytest.mark.distributed(2)
def test_a_batch_of_one_split_by_position_is_not_taken_for_a_sharded_batch(mesh):
    torch.manual_seed(0)
    plain = torch.nn.Linear(256, 1024, bias=False, device=mesh.device_type)
    layer = tshard.shard_module(copy.deepcopy(plain), mesh, {"weight": Shard(0)})
    for shape, dim, gathers_weight in [((1, 6), 1, False), ((2, 6), 1, False), ((6, 1), 0, True)]:
        x = torch.randn(*shape, 256, device=mesh.device_type)
        sharded = tshard.distribute_tensor(x, mesh, [Shard(dim)])
        with events.watch() as traffic:
            result = layer(sharded)
        assert moves_a_parameter(traffic) == gathers_weight
        torch.testing.assert_close(whole(result), plain(x))


def expected_along(role, phase):
    edges = 2 * LAYERS + 1
    if role == "fsdp":
        backward = {"all_gather": LAYERS, "reduce_scatter": BLOCKS}
        return {"all_gather": BLOCKS} if phase == "forward" else backward
    return {
        "dp": {},
        "tp": {"all_reduce": edges},
        "sp": {"all_gather": edges, "reduce_scatter": edges},
    }[role]


def check_combination(mesh, roles):
    traffic = compare(llama, mesh, roles, size=4)
    for phase in ("forward", "backward"):
        moves = large(traffic[phase]) if phase == "forward" else of_activations(traffic[phase])
        assert all(len(collective.axes) == 1 for collective in moves)
        for axis, role in enumerate(roles):
            assert kinds(moves, axis) == Counter(expected_along(role, phase)), (phase, role)


@pytest.mark.distributed((2, 2))
@pytest.mark.parametrize("roles", ["dp tp", "fsdp tp", "sp fsdp", "dp fsdp"])
def test_two_kinds_combine_and_each_keeps_to_its_axis(mesh, roles):
    check_combination(mesh, roles.split())


@pytest.mark.slow
@pytest.mark.distributed((2, 2, 2), timeout=400)
def test_three_kinds_combine(mesh):
    check_combination(mesh, ["dp", "fsdp", "sp"])


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
def test_a_model_on_a_slice_of_the_mesh_trains_on_each_ranks_own_batch(mesh):
    plain, model = twins(llama, mesh["tp"], ["tp"])
    batches = [on_device(batch, mesh) for batch in batches_for(llama)]
    own = [{k: v.chunk(2)[mesh.get_local_rank("dp")] for k, v in b.items()} for b in batches]
    actual, traffic = train(model, tshard.shard_batch(own, mesh, "dp"))
    torch.testing.assert_close(actual, train(plain, batches)[0], rtol=2e-4, atol=2e-4)
    assert all(p.device_mesh == mesh["tp"] for p in model.parameters())
    assert not moves_a_parameter(all_of(traffic))


@pytest.mark.distributed((2, 2), names=("replica", "dp"))
@pytest.mark.reads_values
def test_shard_batch_along_two_axes(mesh):
    own = torch.tensor([dist.get_rank()], device=mesh.device_type)
    assert tshard.shard_batch(own, mesh, ("replica", "dp")).tolist() == [0, 1, 2, 3]


@pytest.mark.distributed(2)
@pytest.mark.reads_values
def test_shard_batch_keeps_the_nesting_and_checks_the_shapes(mesh):
    own = torch.full((2, 3), dist.get_rank(), device=mesh.device_type)
    with events.watch() as traffic:
        batch = tshard.shard_batch({"pair": (own, "text"), "more": own}, mesh)
        tshard.shard_batch(own, mesh, run_check=False)
    assert len(traffic) == 1
    assert batch["pair"][0].tolist() == [[0] * 3] * 2 + [[1] * 3] * 2
    assert batch["pair"][1] == "text"
    with pytest.raises(ValueError, match="has axes"):
        tshard.shard_batch(own, mesh, "data")
    with pytest.raises(tshard.RanksDisagree, match=r"int64\[2\].*pad them"):
        tshard.shard_batch(own[:, dist.get_rank() :], mesh)
    assert tshard.shard_batch(own[dist.get_rank() :, 0], mesh).tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="shards of shapes"):
        tshard.shard_batch(own[1 - dist.get_rank() :], mesh)


@pytest.mark.distributed(2)
@pytest.mark.parametrize(("build", "role"), [(smollm, "tp"), (gpt2, "tp"), (llama, "fsdp")])
@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.reads_values
def test_generate(mesh, build, role, beams):
    plain, model = twins(build, mesh, [role])
    (batch,) = batches_for(build, 1, size=2)
    prompt = {"input_ids": batch["input_ids"][:, :5]}
    options = {"do_sample": False, "num_beams": beams, "min_new_tokens": 3, "max_new_tokens": 3}
    expected = plain.eval().generate(**on_device(prompt, mesh), **options)
    actual = model.eval().generate(**models.spread(prompt, mesh, [role]), **options)
    assert torch.equal(whole(actual), expected)


@pytest.mark.distributed(2, 3)
def test_a_tp_plan_from_transformers_keeps_uneven_heads_whole(mesh):
    plain, _ = twins(smollm, mesh, ["dp"])
    model = smollm().to(mesh.device_type)
    model.load_state_dict(plain.state_dict())
    tshard.shard_module(model, mesh, model.tp_plan)
    batches = [on_device(batch, mesh) for batch in batches_for(smollm, size=2)]
    actual, traffic = train(model, batches)
    torch.testing.assert_close(actual, train(plain, batches)[0], rtol=2e-4, atol=2e-4)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    expected = {"all_reduce": 2 * LAYERS + 1}
    assert kinds(large(traffic["forward"])) == kinds(traffic["backward"]) == expected


@pytest.mark.distributed((2, 2), names=("tp", "dp"))
def test_tp_plan_styles(mesh):
    plan = {
        "*.c_attn": "colwise",  # GPT-2's layers store [in, out].
        "*.c_proj": "rowwise",
        "*.c_fc.weight": "packed_colwise",
        "*.wpe": "embedding_colwise",
        "*.ln_1": "sequence_parallel",
        "*.absent": "colwise",
    }
    with pytest.warns(UserWarning, match="unknown tp_plan style 'diagonal'"):
        model = tshard.shard_module(gpt2(), mesh, plan | {"*.ln_2": "diagonal"})
    found = {name: p.placements for name, p in model.transformer.h[0].named_parameters()}
    assert {name: layout[0] for name, layout in found.items() if layout != (R, R)} == {
        "attn.c_attn.weight": Shard(1),
        "attn.c_attn.bias": Shard(0),
        "attn.c_proj.weight": Shard(0),
        "mlp.c_fc.weight": Shard(1, groups=2),
        "mlp.c_proj.weight": Shard(0),
    }
    assert model.transformer.wpe.weight.placements == (Shard(1), R)
    with pytest.raises(ValueError, match="none of"):
        tshard.shard_module(gpt2(), mesh, {"*.q_proj": "colwise"})


class Fork(torch.nn.Module):
    def forward(self, x, *, other):
        self.seen = x.placements, other.placements
        return {"sum": x + other, "same": x}


@pytest.mark.distributed(2)
def test_pins_by_position_and_keyword(mesh):
    inputs, outputs = {"": {0: Shard(0), "other": Shard(1)}}, {"": {"sum": R}}
    model = tshard.shard_module(Fork(), mesh, {}, inputs=inputs, outputs=outputs)
    x = torch.randn(3, 5, device=mesh.device_type, requires_grad=True)
    result = model(x, other=2 * x)
    assert model.seen == ((Shard(0),), (Shard(1),))
    assert (result["sum"].placements, result["same"].placements) == ((R,), (Shard(0),))
    result["sum"].sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 3))
    with pytest.raises(ValueError, match="cannot pin 'other'"):
        model(x, other=2)
    with pytest.raises(ValueError, match="matches no submodule"):
        tshard.shard_module(Fork(), mesh, {}, inputs={"layer": R})
