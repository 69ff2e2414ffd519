import copy
import dataclasses
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tshard
from tests.models import llama, mixtral, smollm, whole
from tests.parallel.fsdp.own_batches import Layer, compare, samples, square_loss, stack, text_loss
from tshard import RanksDisagree, Shard

both_ways = pytest.mark.parametrize("split", [None, 0], ids=["replicated", "fully-sharded"])


@pytest.mark.distributed(3)
@both_ways
@pytest.mark.parametrize("skips", [False, True])
def test_a_tied_model_with_micro_batches(mesh, split, skips):
    compare(mesh, smollm(), text_loss, parts=2, skips=skips, fully_shard=split)


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
@pytest.mark.parametrize("kind", ["tensor", "sequence", "hybrid", "replicated"])
def test_two_axes(mesh, kind):
    model, split = llama(attention_bias=True), Shard(1)
    pins = {"*.embed_tokens": split, "*.self_attn": split, "*.mlp": split}
    options = {
        "tensor": {"plan": model.tp_plan, "fully_shard": "dp"},
        "sequence": {"plan": model.tp_plan, "fully_shard": "dp", "outputs": pins},
        "hybrid": {"local_batch": ("dp", "tp"), "fully_shard": "tp"},
        "replicated": {"plan": model.tp_plan},
    }
    compare(mesh, model, text_loss, parts=2, skips=kind == "tensor", **options[kind])


@pytest.mark.distributed((2, 2))
def test_a_mesh_without_names(mesh):
    mesh = tshard.DeviceMesh(mesh.device_type, mesh.mesh)
    plan = {"*.first.*": [tshard.Replicate(), Shard(0)]}
    compare(mesh, stack(), square_loss, plan, fully_shard=0)


class KeepsItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight.t()
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight.t(), gradient.t() @ ctx.x


def clamps(layer, x):
    layer.first.weight.data.clamp_(-0.2, 0.2)
    return layer.plainly(x)


def sees_plain_tensors(layer, x):
    assert {type(p) for p in layer.parameters()} <= {torch.Tensor, nn.Parameter}
    return layer.plainly(x)


RUNS = {
    "plain-tensors": sees_plain_tensors,
    "unused-on-some-ranks": lambda m, x: m.plainly(x) if len(x) % 2 else x.tanh(),
    "unused-everywhere": lambda m, x: x + m.first(x)[:, :5],
    "checkpoint-inside": lambda m, x: checkpoint(sees_plain_tensors, m, x, use_reentrant=False),
    "reentrant-inside": lambda m, x: checkpoint(sees_plain_tensors, m, x, use_reentrant=True),
    "keeps-a-view": lambda m, x: m.second(KeepsItsWeight.apply(x, m.first.weight)),
    "writes-its-weight": clamps,
    "writes-its-output": lambda m, x: m.plainly(x).mul_(0.5),
}


@pytest.mark.distributed(3)
@both_ways
@pytest.mark.parametrize("run", RUNS)
def test_what_a_block_may_do(mesh, split, run):
    compare(mesh, stack(RUNS[run]), square_loss, fully_shard=split)


@dataclasses.dataclass
class Result:
    loss: torch.Tensor


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.start, self.run = nn.Linear(5, 5), run
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        return Result(self.run(self, self.start(x)).square().mean())


def through(model, x, order=(0, 1, 2), call=lambda layer, x: layer(x)):
    for index in order:
        x = call(model.layers[index], x)
    return x


def checkpointed(reentrant):
    return lambda m, x: through(m, x, call=lambda f, x: checkpoint(f, x, use_reentrant=reentrant))


def result_loss(model, group, step):
    return model(samples(model, group, step)).loss


MODELS = {
    "out-of-order": lambda m, x: through(m, x, (2, 0, 1)),
    "repeated": lambda m, x: through(m, x, (0, 0, 1, 0, 2)),
    "one-never-runs": lambda m, x: through(m, x, (0, 2)),
    "checkpoint": checkpointed(False),
    "reentrant": checkpointed(True),
    "one-checkpoint": lambda m, x: checkpoint(through, m, x, use_reentrant=False),
    "result-unused-on-some-ranks": lambda m, x: (through(m, x), x)[len(x) % 2],
    "weight-used-outside": lambda m, x: through(m, x) @ m.layers[0].first.weight.t(),
    "submodule-called-outside": lambda m, x: m.layers[1].first(through(m, x)),
}


@pytest.mark.distributed(3)
@both_ways
@pytest.mark.parametrize("run", MODELS)
def test_what_a_model_may_do(mesh, split, run):
    compare(mesh, Model(MODELS[run]), result_loss, fully_shard=split)


def with_penalty(model, group, step):
    return result_loss(model, group, step) + sum(p.norm() for p in model.parameters())


def with_gradient_penalty(model, group, step):
    x = samples(model, group, step).requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).loss, x, create_graph=True)
    return gradient.square().sum()


LOSSES = {
    "penalty": with_penalty,
    "gradient-penalty": with_gradient_penalty,
    "two-calls": lambda m, g, s: result_loss(m, g, s) * result_loss(m, g, s + 1),
    "hooks-bypassed": lambda m, g, s: m.forward(samples(m, g, s)).loss,
    "whole-weight": lambda m, g, s: F.linear(
        samples(m, g, s), getattr(m.start.weight, "full_tensor", lambda: m.start.weight)()
    ).sum(),
}


@pytest.mark.distributed(3)
@both_ways
@pytest.mark.parametrize("loss", LOSSES)
def test_what_a_loop_may_do(mesh, split, loss):
    compare(mesh, Model(through), LOSSES[loss], fully_shard=split)


@pytest.mark.distributed(3)
def test_replicated_blocks_may_be_skipped_by_some_ranks(mesh):
    model = Model(lambda m, x: through(m, x, [(0, 2), (1,), (2, 1, 0)][len(x) % 3]))
    compare(mesh, model, result_loss)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("from_call", [0, 3])
def test_fully_sharded_blocks_may_not(mesh, from_call):
    model = Model(lambda m, x: through(m, x, (mesh.get_rank(),) if len(x) > from_call else (2,)))
    tshard.shard_module(model.to(mesh.device_type), mesh, fully_shard=0, local_batch=0)
    for size in range(1, from_call + 1):
        model(torch.ones(size, 5, device=mesh.device_type))
    with pytest.raises(RanksDisagree, match=r"same blocks.*`blocks`"):
        model(torch.ones(9, 5, device=mesh.device_type))


@pytest.mark.distributed(2)
@pytest.mark.parametrize("blocks", [[Layer], ["*.first", "*.second"], []])
def test_named_blocks_and_kept_weights(mesh, blocks):
    compare(mesh, stack(), square_loss, fully_shard=0, blocks=blocks, reshard_after_forward=False)


@pytest.mark.distributed(2)
@both_ways
def test_frozen_parameters_and_adapters_added_later(mesh, split):
    import peft

    def with_adapters(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, layers_to_transform=[1], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    compare(mesh, llama(), text_loss, after=with_adapters, fully_shard=split)


@pytest.mark.distributed(2)
def test_copies_train_too(mesh):
    def copied(model):
        stored = io.BytesIO()
        with tshard.pickle_shards():
            torch.save(copy.deepcopy(model), stored)
        return torch.load(io.BytesIO(stored.getvalue()), weights_only=False)

    compare(mesh, stack(), square_loss, after=copied, fully_shard=0)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("whole_model", [False, True])
def test_compiled(mesh, whole_model):
    def compiled(model):
        torch.compiler.reset()
        is_ours = isinstance(model[0].weight, tshard.ShardedTensor)
        for module in ([model] if whole_model else model[1]) if is_ours else ():
            module.compile(backend="aot_eager", dynamic=True)
        return model

    compare(mesh, stack(), square_loss, after=compiled, fully_shard=0)


@pytest.mark.distributed(3)
@pytest.mark.parametrize("reduce_dtype", [torch.float32, None])
def test_mixed_precision(mesh, reduce_dtype):
    model = stack().to(mesh.device_type)
    low, sums = copy.deepcopy(model).bfloat16(), 0
    for group in range(3):
        loss = low(samples(low, group, 0).bfloat16()).sum()
        terms = torch.autograd.grad(loss, list(low.parameters()))
        sums = sums + torch.cat([term.flatten().float() for term in terms]) / 3
    dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": reduce_dtype}
    tshard.shard_module(model, mesh, fully_shard=0, local_batch=0, **dtypes)
    with tshard.events.watch() as seen:
        model(samples(model, mesh.get_rank(), 0)).sum().backward()
    wires = {(t.collective, t.steps[0].wire_dtype) for t in seen if t.steps}
    summed = reduce_dtype or torch.bfloat16
    assert wires == {("all_gather", torch.bfloat16), ("reduce_scatter", summed)}
    found = torch.cat([whole(p.grad).flatten() for p in model.parameters()])
    torch.testing.assert_close(found, sums, **{} if reduce_dtype else {"rtol": 0.02, "atol": 0.02})


@pytest.mark.distributed(2)
def test_each_rank_generates_to_its_own_end(mesh):
    model = llama().to(mesh.device_type).eval()
    prompt = torch.arange(3, 5 + mesh.get_rank(), device=mesh.device_type)[None]
    options = {"max_new_tokens": 2 + 3 * mesh.get_rank(), "do_sample": False}
    expected = model.generate(prompt, **options)
    tshard.shard_module(model, mesh, fully_shard=0, local_batch=0)
    assert torch.equal(model.generate(prompt, **options), expected)


@pytest.mark.distributed(2)
@both_ways
def test_a_write_between_forward_and_backward_raises(mesh, split):
    model = tshard.shard_module(
        stack().to(mesh.device_type, torch.float64), mesh, fully_shard=split, local_batch=0
    )
    loss = square_loss(model, mesh.get_rank(), 0)
    with torch.no_grad():
        model[1][1].first.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    square_loss(model, mesh.get_rank(), 0).backward()
    assert all(isinstance(p.grad, tshard.ShardedTensor) for p in model.parameters())


@pytest.mark.distributed((2, 2), names=("dp", "tp"))
@pytest.mark.parametrize("compiles", [False, True])
def test_plain_batches_that_differ_without_local_batch(mesh, compiles):
    def call(axis, **options):
        model = tshard.shard_module(
            stack().to(mesh.device_type, torch.float64), mesh, {}, **options
        )
        x = samples(model, 0, 0) + mesh.get_local_rank(axis)
        torch.compiler.reset()
        (torch.compile(model, backend="eager") if compiles else model)(x)

    with pytest.raises(Exception, match=r"RanksDisagree|local_batch='dp'"):
        call("dp", fully_shard="dp")
    with pytest.raises(Exception, match="local_batch='tp'"):
        call("tp", fully_shard="dp")
    call("dp", fully_shard="dp", local_batch="dp")


@pytest.mark.distributed(2)
@pytest.mark.parametrize("plan", [{}, {"*.gate_up_proj": Shard(0), "*.down_proj": Shard(0)}])
def test_lora_on_experts(mesh, plan):
    import peft

    targets = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
    config = peft.LoraConfig(r=2, init_lora_weights=False, **targets)
    model = peft.get_peft_model(mixtral(experts_implementation="eager"), config)
    compare(mesh, model, text_loss, plan, fully_shard=0)


@pytest.mark.distributed(2)
def test_layer_drop_keeps_the_ranks_in_step(mesh):
    import transformers as hf

    front = {"conv_dim": [4], "conv_stride": [5], "conv_kernel": [10], "mask_time_prob": 0.0}
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = hf.Wav2Vec2Config(**front, **sizes, num_hidden_layers=4, layerdrop=0.5)
    model = hf.Wav2Vec2Model(config).to(mesh.device_type).train()
    tshard.shard_module(model, mesh, local_batch=0, fully_shard=0)
    torch.manual_seed(mesh.get_rank())
    for _ in range(3):
        model(torch.randn(1, 100, device=mesh.device_type)).last_hidden_state.sum().backward()
    assert whole(model.feature_projection.projection.weight.grad).isfinite().all()
