"""Context parallel on packed, padded and windowed text, with prompts, and for flex attention."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tshard
from tests.models import SIZES, TOKENS, VOCAB, llama
from tests.oracle import assert_same, data, place, with_gradients
from tshard import Shard, events
from tshard.parallel.context.ranges import RangeMask

LENGTH, ROUGHLY = 12, {"rtol": 1e-4, "atol": 1e-5}


def mistral():
    sizes = {"intermediate_size": 16, "num_key_value_heads": 1, "sliding_window": 3}
    return hf.MistralForCausalLM(hf.MistralConfig(**SIZES | TOKENS | sizes))


def positions(*samples):
    return torch.stack([torch.cat([*map(torch.arange, sizes)]) for sizes in samples])


PACKED = {"position_ids": positions((5, 1, 6), (2, 2, 8))}
TEXTS = {
    "packed": (llama, PACKED),
    "padded": (llama, {"attention_mask": torch.tensor([[0] * 3 + [1] * 9, [1] * 8 + [0] * 4])}),
    "window": (mistral, {}),
    "window and packed": (mistral, PACKED),
    "holes": (llama, {"attention_mask": torch.tensor([[1, 0, 1] * 4] * 2)}),
}


@pytest.mark.distributed(2)
@pytest.mark.parametrize("text", TEXTS)
def test_no_mask_of_the_whole_sequence_is_built(mesh, text):
    build, given = TEXTS[text]
    plain, masks = build().to(mesh.device_type), []
    model = tshard.shard_module(copy.deepcopy(plain), mesh, {})
    model.gradient_checkpointing_enable()
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    ids = torch.randint(3, VOCAB, (2, LENGTH)).to(mesh.device_type)
    given = {name: item.to(mesh.device_type) for name, item in given.items()} | {"use_cache": False}
    found, expected = model(place(ids, mesh, [Shard(1)]), **given), plain(ids, **given)
    for output in (found, expected):
        output.logits.square().mean().backward()
    assert_same(found.logits.detach(), expected.logits.detach(), **ROUGHLY)
    assert_same(*([p.grad for p in side.parameters()] for side in (model, plain)), **ROUGHLY)
    assert (isinstance(masks[0], RangeMask) and not masks[0].is_computed) == (text != "holes")
    assert_same(model(ids, **given).logits.detach(), expected.logits.detach(), **ROUGHLY)


@pytest.mark.distributed(3)
@pytest.mark.parametrize("parts", [(2, 0), (0, 3), (4, 1)])
def test_a_sequence_that_is_joined_with_a_prompt_stays_split(mesh, parts):
    tensors = [data(mesh, 2, size, 3, seed=size) for size in (parts[0], 20, parts[1])]
    sharded = [tensors[0], place(tensors[1], mesh, [Shard(1)]), place(tensors[2], mesh, [Shard(2)])]
    with events.watch() as sent:
        joined = torch.cat(sharded, 1)
    assert joined.placements == (Shard(1),) and sum(t.nbytes for t in sent) < tensors[1].nbytes / 2
    join = with_gradients(lambda *each: torch.cat(each, -2))
    assert_same(join(*sharded), join(*tensors))


@pytest.mark.distributed(3)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_stays_split_when_compiled(mesh, backend):
    """Until torch 2.14, Inductor would also move this product ahead of the sum's all-reduce."""

    def block(prompt, sequence, token):
        joined = torch.cat([prompt, sequence, token], 1).sin()
        return joined[:, 2:-1] * joined.sum()

    torch.compiler.reset()
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=False)
    for length in (20, 31):
        tensors = [data(mesh, 2, size, 3, seed=size) for size in (2, length, 1)]
        sharded = [tensors[0], *(place(tensors[i], mesh, [Shard(i)]) for i in (1, 2))]
        assert compiled(*sharded).placements == (Shard(1),)
        assert_same(with_gradients(compiled)(*sharded), with_gradients(block)(*tensors))


@pytest.mark.distributed(2)
@pytest.mark.parametrize(("length", "is_masked"), [(256, True), (256, False), (200, True)])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_divided_by_position(mesh, length, is_masked):
    document = torch.arange(length, device=mesh.device_type) // 100

    def visible(sample, head, query, key):
        return (query >= key) & (document[query] == document[key])

    mask = create_block_mask(visible, None, None, length, length, device=mesh.device_type)
    options = (
        {"block_mask": mask} if is_masked else {"score_mod": lambda s, b, h, q, k: s + q * k % 3}
    )
    qkv = [data(mesh, 1, 2, length, 16, seed=seed).float() for seed in range(3)]
    found = flex_attention(*(place(tensor, mesh, [Shard(2)]) for tensor in qkv), **options)
    assert (found.placements == (Shard(2),)) == (length == 256)
    assert_same(found, flex_attention(*qkv, **options), **ROUGHLY)


@pytest.mark.distributed(2)
@pytest.mark.skipif(torch.cuda.is_available(), reason="it stands in for the CUDA kernel")
def test_variable_length_attention_is_divided_by_head(mesh):
    from torch.nn.attention.varlen import varlen_attn

    heads, x, starts = [], data(mesh, 6, 4, 2).float(), torch.tensor([0, 6], dtype=torch.int32)

    def attend(*qkv):
        return F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in qkv)).transpose(0, 1)

    def kernel(query, key, value, *_):
        heads.append(query.shape[1])
        lse, state = query.new_zeros(query.shape[1::-1]), torch.zeros(2, dtype=torch.uint64)
        return attend(query, key, value).contiguous(), lse, state

    sharded = place(x, mesh, [Shard(1)])
    with torch.library._scoped_library("torch_attn", "IMPL") as library:
        library.impl("_varlen_attn", kernel, "CPU")
        found = varlen_attn(sharded, 2 * sharded, 3 * sharded, starts, starts, 6, 6)
    assert heads == [2]
    assert_same(found, attend(x, 2 * x, 3 * x))
