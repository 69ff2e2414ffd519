"""Fine-tune SmolLM2 in parallel, resume on any number of ranks, and export it for transformers.

torchrun --standalone --nproc-per-node 2 examples/finetune_smollm.py --steps 3 --checkpoint run
torchrun --standalone --nproc-per-node 3 examples/finetune_smollm.py --checkpoint run --export out

It saves after every step, so it can be killed at any time. `--parallel fsdp2` trains the same way
with torch's FSDP2, to compare the losses.
"""

import argparse
import os
import resource
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from torch.distributed.fsdp import fully_shard

import tshard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    ("What is a shard?", "The part of a tensor that one rank holds."),
    ("What is a mesh?", "A grid of devices with named axes."),
    ("What is a rank?", "One process of a parallel job."),
    ("What does Replicate mean?", "Every rank holds the same values."),
    ("What does Partial mean?", "Each rank holds one term of a sum."),
    ("What is an all-reduce?", "A sum whose result reaches every rank."),
    ("What is an all-gather?", "Every rank collects all of the shards."),
    ("What is a checkpoint?", "The state of a run, saved to resume it."),
]
BATCH = 6


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tiny", action="store_true", help="a small random model; no download")
    parser.add_argument(
        "--parallel", choices=["tensor", "fully-sharded", "fsdp2"], default="fully-sharded"
    )
    parser.add_argument("--fused-loss", action="store_true", help="never hold all the logits")
    parser.add_argument(
        "--repeat", type=int, default=1, help="make each text this many times as long"
    )
    parser.add_argument("--steps", type=int, default=6, help="the step to stop at")
    parser.add_argument("--checkpoint", type=Path, help="save here, and resume from here")
    parser.add_argument("--export", type=Path, help="write safetensors here at the end")
    return parser.parse_args(arguments)


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def describe(options):
    """The folder of weights, the config and the tokenizer. The tiny model has only a config."""
    if options.tiny:
        sizes = {"hidden_size": 36, "intermediate_size": 64, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        config = transformers.LlamaConfig(
            **sizes, **heads, vocab_size=257, tie_word_embeddings=True
        )
        return None, config, None
    folder = options.model
    if not os.path.isdir(folder):
        folder = snapshot_download(folder, allow_patterns=["*.json", "model*.safetensors"])
    config = transformers.AutoConfig.from_pretrained(folder)
    return folder, config, transformers.AutoTokenizer.from_pretrained(folder)


def batch_at(step, tokenizer, part=0, parts=1, repeat=1):
    """One part of a step's batch, padded to its own longest sample."""
    rows = []
    for i in range(step * BATCH + part, (step + 1) * BATCH, parts):
        question, answer = CHATS[i % len(CHATS)]
        if tokenizer is None:
            rows.append(list(f"{question} {answer}".encode()))
        else:
            chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            rows.append(tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"])
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(r * repeat) for r in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def count_targets(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def build(mesh, options, folder, config):
    parallel, fused_loss = options.parallel, options.fused_loss
    with torch.device("meta"):  # So no rank ever holds the whole model.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if parallel == "tensor":
        tshard.shard_module(model, mesh, model.tp_plan, fused_loss=fused_loss)
    elif parallel == "fully-sharded":
        tshard.shard_module(model, mesh, fully_shard=0, local_batch=0, fused_loss=fused_loss)
    torch.manual_seed(0)
    if folder is None:
        tshard.init_parameters(model)
    else:
        tshard.load_safetensors(folder, model)
    if parallel == "fsdp2":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    return model


def peak_bytes(mesh):
    if mesh.device_type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def fine_tune(mesh, options):
    """Return the loss of each step that this run takes."""
    folder, config, tokenizer = describe(options)
    model = build(mesh, options, folder, config)
    part, parts = (0, 1) if options.parallel == "tensor" else (mesh.get_rank(), mesh.size())
    held = sum(p.to_local().numel() for p in model.parameters())
    say(f"{mesh.size()} ranks; the first holds {held:,} of {model.num_parameters():,} parameters")

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    start, losses = 0, []
    if options.checkpoint and (options.checkpoint / ".metadata").exists():
        start = tshard.load_checkpoint(options.checkpoint, model, optimizer)["step"]
        say(f"Resumed after step {start}")
    for step in range(start, options.steps):
        batch = batch_at(step, tokenizer, part, parts, options.repeat)
        batch = {name: tensor.to(mesh.device_type) for name, tensor in batch.items()}
        # Gradients are averaged, so this weighs every token alike on any number of ranks.
        whole = batch_at(step, tokenizer, repeat=options.repeat)
        share = count_targets(batch) * parts / count_targets(whole)
        loss = model(**batch, use_cache=False).loss * share
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = torch.tensor(loss.item(), device=mesh.device_type)
        dist.all_reduce(total)
        losses.append(total.item() / mesh.size())
        if options.checkpoint:
            tshard.save_checkpoint(options.checkpoint, model, optimizer, extra={"step": step + 1})
        say(f"Step {step + 1}: loss {losses[-1]:.6f}")

    say(f"The first rank's peak was {peak_bytes(mesh) / 2**20:,.0f} MiB")
    if options.export:
        tshard.save_safetensors(options.export, model)
        if tokenizer is not None and dist.get_rank() == 0:
            tokenizer.save_pretrained(options.export)
        say(f"Exported {options.export}")
    return losses


def main():
    options = parse()
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    fine_tune(tshard.init_device_mesh(device, (dist.get_world_size(),)), options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
