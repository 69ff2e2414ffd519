"""The fused head and loss, against plain torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import tshard
from tests.models import SIZES, TOKENS, VOCAB, llama, whole
from tests.oracle import assert_same, data, place
from tshard import Replicate, Shard

ROUGHLY = {"rtol": 1e-4, "atol": 1e-5}
R = Replicate()


@pytest.mark.distributed((2, 2))
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("of_hidden", "of_weight"),
    [
        (None, None),
        (None, [Shard(0), Shard(0)]),
        ([Shard(0), Shard(1)], None),
        ([Shard(1), Shard(1)], [R, Shard(0)]),
        ([Shard(2), Shard(0)], [Shard(1), R]),
    ],
)
def test_the_function(mesh, reduction, of_hidden, of_weight):
    """A batch of one leaves some shards empty."""
    tensors = [data(mesh, 1, 7, 4), data(mesh, 21, 4, seed=1), data(mesh, 21, seed=2)]
    target = torch.tensor([[3, 20, -1, 0, 9, -1, 11]], device=mesh.device_type)
    options = {"ignore_index": -1, "reduction": reduction, "label_smoothing": 0.1}
    layouts = of_hidden, of_weight, None
    ours = [place(t, mesh, p) if p else t.clone() for t, p in zip(tensors, layouts, strict=True)]
    (hidden, weight, bias), _ = ([t.requires_grad_() for t in side] for side in (tensors, ours))
    scores = 2 * (F.linear(hidden, weight, bias) * 0.7 / 2).tanh()
    expected = F.cross_entropy(scores.transpose(1, 2), target, **options)
    options |= {"logit_scale": 0.7, "softcap": 2.0}
    found = tshard.linear_cross_entropy(*ours[:2], target, ours[2], **options)
    assert_same(found.detach(), expected.detach())
    for _ in range(2):
        for result in (found, expected):
            result.sin().sum().backward(retain_graph=True)
    assert_same([t.grad for t in ours], [t.grad for t in tensors])


def test_bad_input_is_named():
    hidden, weight = torch.ones(2, 3), torch.ones(5, 3)
    with pytest.raises(ValueError, match=r"\[\[2, 3\], \[5, 3\], \[3\]\]"):
        tshard.linear_cross_entropy(hidden, weight, torch.zeros(3, dtype=torch.long))
    with pytest.raises(RuntimeError, match="no class"):
        tshard.linear_cross_entropy(hidden, weight, torch.tensor([0, 5]))


def gemma(**changes):
    options = {"head_dim": 8, "final_logit_softcapping": 0.3, "attn_logit_softcapping": None}
    sizes = {"num_key_value_heads": 2, "intermediate_size": 16}
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(**SIZES | TOKENS | sizes | options | changes))


def cohere():
    return hf.CohereForCausalLM(hf.CohereConfig(**SIZES | TOKENS | {"intermediate_size": 16}))


WAYS = {
    "fully sharded": {"plan": {}, "local_batch": 0, "fully_shard": 0},
    "replicated": {"plan": {}, "local_batch": 0},
    "tensor": {"sequence_parallel": True},
    "context": {"plan": {}, "outputs": {"*.embed_tokens": Shard(1)}},
}


def twins(mesh, build=llama, way="fully sharded"):
    plain = build().to(mesh.device_type)
    options = {"plan": plain.tp_plan} | WAYS[way]
    return tshard.shard_module(copy.deepcopy(plain), mesh, fused_loss=True, **options), plain


def batch(mesh):
    ids = torch.randint(3, VOCAB, (2, 8), generator=torch.Generator().manual_seed(0))
    ids = ids.to(mesh.device_type)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100), "use_cache": False}


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    ("build", "way"), [*((llama, way) for way in WAYS), (gemma, "tensor"), (cohere, "replicated")]
)
def test_logits_are_made_only_when_read_and_from_the_old_weights(mesh, build, way):
    sides, given = twins(mesh, build, way), batch(mesh)
    for more in ({}, {"num_items_in_batch": 5}, {"shift_labels": given["labels"]}):
        found, expected = (side(**given | more) for side in sides)
        for output in (found, expected):
            output.loss.backward()
        assert_same(found.loss.detach(), expected.loss.detach(), **ROUGHLY)
    assert_same(*map(gradients, sides), **ROUGHLY)
    torch.optim.SGD(sides[0].parameters(), 1.0).step()
    assert not found.logits.float().is_computed
    assert_same(found.logits.detach() + 0, expected.logits.detach(), **ROUGHLY)
    assert found.logits.argmax(2).tolist() == expected.logits.argmax(2).tolist()


@pytest.mark.distributed(2)
@pytest.mark.parametrize("way", ["fully sharded", "tensor"])
def test_another_loss_may_read_the_logits(mesh, way):
    sides = twins(mesh, gemma, way)
    for side in sides:
        side.gradient_checkpointing_enable()
        output = side(**batch(mesh))
        (output.loss + (output.logits * output.logits.detach().sin()).mean()).backward()
        side(batch(mesh)["input_ids"], use_cache=False).logits.square().mean().backward()
    assert_same(*map(gradients, sides), **ROUGHLY)
    with torch.no_grad():
        found, expected = (side(**batch(mesh)).logits for side in sides)
        for logits in (found, expected):
            logits[:, 0] = 0
            logits.mul_(2)
    assert_same(found.clone(), expected, **ROUGHLY)
    if way != "tensor":
        assert_same(pickle.loads(pickle.dumps(found)), expected, **ROUGHLY)
    options = {"max_new_tokens": 2, "do_sample": False}
    texts = [whole(side.eval().generate(batch(mesh)["input_ids"], **options)) for side in sides]
    assert torch.equal(*texts)


@pytest.mark.distributed(2)
def test_under_autocast(mesh):
    sides = twins(mesh)
    for side in sides:
        with torch.autocast(mesh.device_type, torch.bfloat16):
            output = side(**batch(mesh))
        output.loss.backward()
        assert output.logits.dtype is torch.bfloat16 and output.loss.dtype is torch.float32
    assert_same(*map(gradients, sides), rtol=0.05, atol=0.01)


@pytest.mark.distributed(2)
def test_another_model_is_refused(mesh):
    with pytest.raises(ValueError, match="linear_cross_entropy"):
        tshard.shard_module(torch.nn.Linear(2, 2), mesh, {}, fused_loss=True)
