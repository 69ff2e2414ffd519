"""Small transformers models with their inputs, and the plans that Megatron would give them."""

from fnmatch import fnmatchcase

import torch
import transformers

from tshard import Replicate, Shard

NAMES = ["llama", "gpt2", "bert", "vit"]

_COLUMNS, _ROWS, _FUSED = Shard(0), Shard(1), Shard(1, groups=3)
_MEGATRON = {
    "llama": {
        "*.[qkv]_proj.weight *.gate_proj.weight *.up_proj.weight": _COLUMNS,
        "*.embed_tokens.weight lm_head.weight": _COLUMNS,
        "*.o_proj.weight *.down_proj.weight": _ROWS,
    },
    "gpt2": {  # Its weights are stored transposed.
        "*.c_attn.weight": _FUSED,
        "*.c_attn.bias": Shard(0, groups=3),
        "*.c_fc.weight": Shard(1),
        "*.c_fc.bias *.c_proj.weight *.wte.weight": Shard(0),
    },
    "bert": {
        "*.query.* *.key.* *.value.* *.intermediate.dense.*": _COLUMNS,
        "*.word_embeddings.weight cls.predictions.bias": _COLUMNS,
        "*.output.dense.weight": _ROWS,
    },
    "vit": {"*.[qkv]_proj.* *.fc1.*": _COLUMNS, "*.o_proj.weight *.fc2.weight": _ROWS},
}


def build(name, layers=2, width=64, batch=4, length=16, vocabulary=128, heads=8, **options):
    """The same model and inputs on every rank."""
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    tokens = torch.randint(vocabulary, (batch, length))
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    text = {"vocab_size": vocabulary, "max_position_embeddings": length}
    inner = {"intermediate_size": 4 * width}
    steady = {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0}
    if name == "llama":
        options = {"num_key_value_heads": heads // 2} | options
        config = transformers.LlamaConfig(**sizes, **text, **inner, **options)
        return transformers.LlamaForCausalLM(config), inputs
    if name == "gpt2":
        options = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0} | options
        config = transformers.GPT2Config(**sizes, **text, **options)
        return transformers.GPT2LMHeadModel(config), inputs
    if name == "bert":
        config = transformers.BertConfig(**sizes, **text, **inner, **steady | options)
        return transformers.BertForMaskedLM(config), inputs
    side = 4 * int(length**0.5)
    config = transformers.ViTConfig(image_size=side, patch_size=4, **sizes, **inner, **steady)
    inputs = {"pixel_values": torch.randn(batch, 3, side, side), "labels": tokens[:, 0] % 2}
    return transformers.ViTForImageClassification(config), inputs


def megatron(name, model, ndim, data_axes=0):
    """Every parameter's layout: replicated on the first `data_axes` axes, and split on the rest."""
    plan = {}
    for parameter, _ in model.named_parameters():
        found = [
            placement
            for patterns, placement in _MEGATRON[name].items()
            if any(fnmatchcase(parameter, pattern) for pattern in patterns.split())
        ]
        plan[parameter] = [Replicate()] * data_axes + (found or [Replicate()]) * (ndim - data_axes)
    return plan
