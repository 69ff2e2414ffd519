"""An FSDP2 script whose only tshard line is its import.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --checkpoint run --steps 3
torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --checkpoint run --steps 6

The model is built on the meta device, and its layers are checkpointed, compiled and run in bf16.
The second line resumes from the first. Any number of ranks that divides 8 logs the same losses,
up to bf16's rounding.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tshard.fsdp import MixedPrecisionPolicy, fully_shard  # Was: torch.distributed.fsdp

VOCAB, WIDTH, HEADS, LENGTH, BATCH = 64, 32, 4, 16, 8


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCAB)

    def initialise(self):
        torch.manual_seed(0)
        for module in self.modules():
            if isinstance(module, (nn.Embedding, nn.LayerNorm, nn.Linear)):
                module.reset_parameters()

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def batch_at(step):
    """Each row counts upwards from a random token."""
    starts = torch.randint(VOCAB, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return (starts + torch.arange(LENGTH + 1)) % VOCAB


def loss_of(model, tokens):
    logits = model(tokens[:, :-1]).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(device, steps, checkpoint, backend="inductor"):
    with torch.device("meta"):
        model = Transformer()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for index, layer in enumerate(model.layers):
        model.layers[index] = torch.compile(checkpoint_wrapper(layer), backend=backend)
        fully_shard(model.layers[index], mp_policy=policy)
    fully_shard(model, mp_policy=policy)
    model.to_empty(device=device)
    model.initialise()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def state_at(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    first, losses = 0, []
    if Path(checkpoint, ".metadata").exists():
        dcp.load(state := state_at(0), checkpoint_id=checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        first = state["step"]
    for step in range(first, steps):
        tokens = batch_at(step).chunk(dist.get_world_size())[dist.get_rank()].to(device)
        loss = loss_of(model, tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        losses.append(mean.item())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {losses[-1]:.4f}", flush=True)
    dcp.save(state_at(steps), checkpoint_id=checkpoint)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", required=True, help="the folder to resume from and save to")
    parser.add_argument("--steps", type=int, default=6)
    options, device = parser.parse_args(), torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    train(device, options.steps, options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
