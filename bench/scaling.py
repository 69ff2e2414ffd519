"""Does a placement divide the work? One rank's forward and backward, by `dry_run`, in bf16.

Nothing is timed: work, bytes and memory are counted on meta tensors. "By hand" is the model on
just a rank's share of the input and the experts, which no hand-written version can undercut, and
the bytes that the usual method sends for it.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import steps
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tshard
from tshard import Shard

LAYERS, WIDTH, HEAD, BYTES = 2, 4096, 128, 2
TOKENS, EXPERTS, CHOSEN, SIDE, CHANNELS = 1 << 17, 128, 8, 4096, 128
COMMON = {"hidden_size": WIDTH, "head_dim": HEAD, "num_hidden_layers": LAYERS, "vocab_size": 32000}


def context(share):
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**COMMON, **heads, intermediate_size=14336)
    ids = torch.zeros(1, TOKENS // share, dtype=torch.long)
    return transformers.LlamaForCausalLM(config), ids


def context_bytes(ranks):
    """Ulysses while the 8 shared heads last. Beyond that, keys and values are all-gathered: once
    in forward, and again in backward with their gradients."""
    keys_and_values = 2 * 8 * HEAD * TOKENS * BYTES * (ranks - 1) / ranks
    if ranks > 8:
        return LAYERS * 3 * keys_and_values
    return LAYERS * 2 * keys_and_values * (1 + 32 / 8) / ranks


def experts(share):
    config = transformers.Qwen3MoeConfig(
        **COMMON,
        num_experts=EXPERTS // share,
        num_experts_per_tok=min(CHOSEN, EXPERTS // share),
        moe_intermediate_size=1536,
    )
    ids = torch.zeros(64 // share, TOKENS // 64, dtype=torch.long)
    return transformers.Qwen3MoeForCausalLM(config), ids


def experts_bytes(ranks):
    """Each token goes to its experts and back, in forward and in backward."""
    return LAYERS * 4 * CHOSEN * TOKENS / ranks * WIDTH * BYTES * (ranks - 1) / ranks


def image(share):
    def block():
        return nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.GroupNorm(32, CHANNELS), nn.SiLU()

    model = nn.Sequential(*block(), nn.MaxPool2d(2), *block(), nn.Upsample(scale_factor=2))
    return model, torch.zeros(1, CHANNELS, SIDE // share, SIDE)


def image_bytes(ranks):
    """A row for each neighbour and convolution, in forward and in backward."""
    return min(ranks - 1, 2) * 2 * (SIDE + SIDE // 2) * CHANNELS * BYTES


class Case(NamedTuple):
    build: Callable  # From the number of shares to the model and the input of one.
    placement: Shard
    plan: dict
    by_hand: Callable


CASES = {
    "context": Case(context, Shard(1), {}, context_bytes),
    "experts": Case(experts, Shard(0), {"*.experts.*": Shard(0)}, experts_bytes),
    "image": Case(image, Shard(2), {}, image_bytes),
}


class MultiplyAdds(TorchDispatchMode):
    """Of the products, attention and convolutions that run on shards."""

    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if name in ("mm", "bmm", "_grouped_mm"):
            self.total += args[0].numel() * args[1].shape[-1]
        elif name == "convolution":
            self.total += result.numel() * math.prod(args[1].shape[1:])
        elif name == "convolution_backward":
            self.total += args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
        elif name.startswith("_scaled_dot_product"):
            given = dict(zip((a.name for a in op._schema.arguments), args, strict=False))
            scores = given["query"].numel() * given["key"].shape[2]
            products = 5 if name.endswith("backward") else 2
            self.total += products * scores // (2 if given.get("is_causal") else 1)
        return result


def step(case, share, path, mesh):
    torch.set_default_dtype(torch.bfloat16)
    model, data = case.build(share)
    tshard.shard_module(model, mesh, case.plan, src_data_rank=None)
    data = tshard.zeros(data.shape, dtype=data.dtype, device_mesh=mesh, placements=[case.placement])
    for _ in range(2):  # The first pass also runs the planner's probes, at the whole size.
        model.zero_grad()
        with MultiplyAdds() as work, tshard.explain() as report:
            if data.is_floating_point():
                nn.functional.mse_loss(model(data.detach().requires_grad_()), data).backward()
            else:
                model(input_ids=data, labels=data, use_cache=False).loss.backward()
    sent = sum(entry.nbytes for entry in report.collectives if entry.kind != "all_reduce")
    path.write_text(json.dumps([work.total, sent]))


def play(case, ranks, rank=0, share=1):
    """A rank's multiply-adds, its bytes sent without the weights' gradients, and its peak."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "work")
        report = tshard.dry_run(partial(step, case, share, path), ranks, rank=rank)
        return *json.loads(path.read_text()), report.peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--out", type=Path, default=Path("reports/scaling"), help="a stem")
    options, rows = parser.parse_args(), []
    for name in [options.only] if options.only else CASES:
        case = CASES[name]
        alone = play(case, 1)[0]
        for ranks in options.ranks:
            played = [play(case, ranks, rank) for rank in {0, ranks // 2, ranks - 1}]
            work, sent, peak = map(max, zip(*played, strict=True))
            rows.append(
                {
                    "Case": name,
                    "Ranks": ranks,
                    "Work, in fair shares": round(work * ranks / alone, 2),
                    "MiB sent": round(sent / 2**20, 1),
                    "MiB by hand": round(case.by_hand(ranks) / 2**20, 1),
                    "Peak GiB": round(peak / 2**30, 2),
                    "GiB by hand": round(play(case, 1, share=ranks)[2] / 2**30, 2),
                }
            )
    where = f"meta tensors, as the busiest of three ranks; torch {torch.__version__}"
    print(steps.report(options.out, where, rows, [*rows[0]], [row.values() for row in rows]))


if __name__ == "__main__":
    main()
