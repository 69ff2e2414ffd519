"""One Llama from transformers, split over the ranks by tshard, by DTensor and by hand."""

from fnmatch import fnmatchcase
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from megatron import COLUMNS, ROWS, Megatron
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import parallel

import tshard


class Size(NamedTuple):
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    batch: int
    length: int


SIZES = {
    "small": Size(64, 128, 4, 4, 2, 512, batch=2, length=32),
    # SmolLM2-135M has 9 query and 3 key/value heads of 64, which neither DTensor's route nor
    # Megatron can split in two. 6 and 2 heads of 96 have the same weights and matrix products.
    "135M": Size(576, 1536, 30, 6, 2, 49152, batch=2, length=128),
}


def build(size, device, dtype=torch.float32):
    config = transformers.LlamaConfig(
        hidden_size=size.width,
        intermediate_size=size.inner,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        vocab_size=size.vocabulary,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).to(dtype)


def batch(size, device):
    """Token ids, and the ids that follow them."""
    generator = torch.Generator().manual_seed(1)
    text = torch.randint(size.vocabulary, (size.batch, size.length + 1), generator=generator)
    return text[:, :-1].contiguous().to(device), text[:, 1:].contiguous().to(device)


class Tshard:
    """Only the parameters are placed."""

    def __init__(self, model, mesh):
        plan = {f"*.{name}.weight": [tshard.Shard(0)] for name in (*COLUMNS, "embed_tokens")}
        plan |= {f"*.{name}.weight": [tshard.Shard(1)] for name in ROWS}
        self.model = tshard.shard_module(model, mesh, plan, src_data_rank=None)

    def loss(self, ids, targets):
        logits = self.model(ids, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def forward_backward(self, ids, targets):
        loss = self.loss(ids, targets)
        loss.backward()
        return loss.detach()

    def greedy(self, logits):
        return logits.argmax(2).full_tensor()


class DTensor(Tshard):
    """`parallelize_module`, with each block's input prepared once, and `loss_parallel`."""

    def __init__(self, model, mesh):
        whole = dtensor.Replicate()
        plan = {
            "model.embed_tokens": parallel.RowwiseParallel(input_layouts=whole),
            "model.layers.*.self_attn": parallel.PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": whole},
                desired_input_kwarg_layouts={"hidden_states": whole},
            ),
            "model.layers.*.mlp": parallel.PrepareModuleInput(
                input_layouts=whole, desired_input_layouts=whole
            ),
            "lm_head": parallel.ColwiseParallel(use_local_output=False),
        }
        plan |= {f"model.layers.*.*.{name}": parallel.ColwiseParallel() for name in COLUMNS}
        plan |= {f"model.layers.*.*.{name}": parallel.RowwiseParallel() for name in ROWS}
        styles = {
            name: style
            for name, _ in model.named_modules()
            for pattern, style in plan.items()
            if fnmatchcase(name, pattern)
        }
        self.model = parallel.parallelize_module(model, mesh, styles, src_data_rank=None)
        model.lm_head.weight = model.model.embed_tokens.weight  # Parallelising unties them.

    def forward_backward(self, ids, targets):
        with parallel.loss_parallel():
            return super().forward_backward(ids, targets)


CONTESTANTS = {"tshard": Tshard, "DTensor": DTensor, "by hand": Megatron}
