"""Small real models, their plans, and a training run to compare with one process."""

import contextlib
import copy
from collections import Counter
from fnmatch import fnmatchcase

import torch
import transformers as hf
from torch import nn

from tshard import Replicate, Shard, ShardedTensor, distribute_tensor, events, shard_module

R = Replicate()
WIDTH, VOCAB, LENGTH = 32, 96, 12
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def llama(**changes):
    config = SIZES | TOKENS | {"num_key_value_heads": 2} | changes
    return hf.LlamaForCausalLM(hf.LlamaConfig(**config))


def smollm(**changes):
    """Nine heads, three key/value heads, and an odd, tied vocabulary."""
    heads = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
    return llama(**heads, vocab_size=VOCAB + 1, tie_word_embeddings=True, **changes)


def mixtral(**changes):
    config = SIZES | TOKENS | {"num_key_value_heads": 2, "num_local_experts": 4} | changes
    return hf.MixtralForCausalLM(hf.MixtralConfig(**config))


def gpt2(**changes):
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = SIZES | TOKENS | dropout | {"n_positions": 32} | changes
    return hf.GPT2LMHeadModel(hf.GPT2Config(**config))


def bert(**changes):
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES | TOKENS | dropout | changes))


def resnet():
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=6
    )
    return hf.ResNetForImageClassification(config)


def _plan(**patterns):
    """From `s0="a b"` to `{"a": Shard(0), "b": Shard(0)}`."""
    return {glob: Shard(int(s[1:])) for s, globs in patterns.items() for glob in globs.split()}


_ATTENTION = "*.[qkv]_proj.weight *.embed_tokens.weight lm_head.weight "
_LLAMA = _plan(
    s0=_ATTENTION + "*.gate_proj.weight *.up_proj.weight", s1="*.o_proj.weight *.down_proj.weight"
)
TENSOR_PLANS = {
    llama: _LLAMA,
    smollm: _LLAMA,
    mixtral: _plan(s0=_ATTENTION, s1="*.o_proj.weight", s2="*.experts.down_proj")
    | {"*.experts.gate_up_proj": Shard(1, groups=2)},
    gpt2: _plan(s0="*.wte.weight *.c_fc.bias *.c_proj.weight", s1="*.c_fc.weight")
    | {"*.c_attn.weight": Shard(1, groups=3), "*.c_attn.bias": Shard(0, groups=3)},
    bert: _plan(
        s0="*.word_embeddings.* cls.predictions.bias *.self.* *.intermediate.dense.*",
        s1="*.output.dense.weight",
    ),
    resnet: _plan(s0="*.layer.0.*", s1="*.layer.1.convolution.weight"),
}


def plan_for(build, model, roles):
    """One role per mesh axis: "dp", "fsdp", "tp", or "sp" (which is "tp" with pins)."""

    def placement(name, role):
        if role in ("dp", "fsdp"):
            return R
        found = (p for glob, p in TENSOR_PLANS[build].items() if fnmatchcase(name, glob))
        return next(found, R)

    return {name: [placement(name, role) for role in roles] for name, _ in model.named_parameters()}


def sequence_pins(roles):
    """Megatron's sequence parallelism for a Llama: norms and residuals are split by position."""
    whole = [Shard(0) if role in ("dp", "fsdp") else R for role in roles]
    split = [Shard(1) if role == "sp" else p for role, p in zip(roles, whole, strict=True)]
    return {
        "*.embed_tokens": split,
        "*.self_attn": split,
        "*.mlp": split,
        "*norm": whole,
    }


def batches_for(build, count=2, size=4):
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        if build is resnet:
            pixels = torch.randn(size, 3, 16, 16, generator=generator)
            yield {"pixel_values": pixels, "labels": torch.randint(6, (size,), generator=generator)}
        else:
            ids = torch.randint(3, VOCAB, (size, LENGTH), generator=generator)
            mask = torch.ones_like(ids)
            mask[0, -3:] = 0  # So the ranks count different numbers of labels.
            labels = ids.masked_fill(mask == 0, -100)
            yield {"input_ids": ids, "attention_mask": mask, "labels": labels}


def on_device(batch, mesh):
    return {name: tensor.to(mesh.device_type) for name, tensor in batch.items()}


def spread(batch, mesh, roles):
    layout = [Shard(0) if role in ("dp", "fsdp") else R for role in roles]
    if all(placement is R for placement in layout):
        return on_device(batch, mesh)
    return {k: distribute_tensor(v, mesh, layout, src_data_rank=None) for k, v in batch.items()}


def shard(model, build, mesh, roles):
    return shard_module(
        model,
        mesh,
        plan_for(build, model, roles),
        outputs=sequence_pins(roles) if "sp" in roles else None,
        fully_shard=roles.index("fsdp") if "fsdp" in roles else None,
        src_data_rank=None,
    )


def twins(build, mesh, roles, **changes):
    """A plain model, and a sharded copy."""
    torch.manual_seed(0)
    plain = build(**changes).to(mesh.device_type)
    return plain, shard(copy.deepcopy(plain), build, mesh, roles)


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor).clone()


def train(model, batches, optimizer=None, micro=1, context=contextlib.nullcontext, **zero_grad):
    """Return what a user could observe, and the last step's collectives by phase."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-4)
    values = {}
    for step in range(len(batches) // micro):
        traffic = {"forward": [], "backward": []}
        for i, batch in enumerate(batches[step * micro : (step + 1) * micro]):
            with events.watch() as seen, context():
                loss = model(**batch).loss
            traffic["forward"] += seen
            with events.watch() as seen:
                loss.backward()
            traffic["backward"] += seen
            values[f"loss {step}.{i}"] = whole(loss)
        with events.watch() as traffic["update"]:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        values[f"norm {step}"] = whole(norm)
        if step == 0:
            named = model.named_parameters()
            values |= {f"{n}.grad": whole(p.grad) for n, p in named if p.grad is not None}
        with events.watch() as seen:
            optimizer.zero_grad(**zero_grad)
        traffic["update"] += seen
    return values | {name: whole(t) for name, t in model.state_dict().items()}, traffic


def compare(build, mesh, roles, size=4, steps=2, config=None, tolerance=2e-4, **options):
    """Train sharded and plain, assert that they agree, and return the sharded run's traffic."""
    plain, model = twins(build, mesh, roles, **config or {})
    layouts = [p.placements for p in model.parameters()]
    batches = list(batches_for(build, steps * options.get("micro", 1), size))
    prepare = options.pop("prepare", lambda model: None)
    expected, _ = train(plain, [on_device(b, mesh) for b in batches], prepare(plain), **options)
    batches = [spread(batch, mesh, roles) for batch in batches]
    actual, traffic = train(model, batches, prepare(model), **options)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert layouts == [p.placements for p in model.parameters()]
    return traffic


def kinds(traffic, axis=None):
    return Counter(t.collective for t in traffic if axis is None or axis in t.axes)


def sent(traffic):
    return sum(t.nbytes for t in traffic)
