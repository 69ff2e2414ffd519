"""Shard an unmodified GPT-2, generate text, fine-tune it, and compare with one process.

torchrun --standalone --nproc-per-node 2 examples/gpt2.py [--random]

Without a GPU for each rank, the model runs through Triton's interpreter, which shows the kernels'
values but not their speed. Set TSHARD_KERNELS=torch to run their torch twins instead.
"""

import argparse
import copy
import importlib.util
import os
import sys
from collections import Counter

import torch
import torch.distributed as dist
import transformers

import tshard
from tshard import Shard

MODEL = "openai-community/gpt2"
PROMPT = "The best way to share work between two computers is"
TEXT = "A sharded tensor gives the same answer as one device, whatever its placements may be."

# GPT-2 stores its weights as [in, out], with query, key and value side by side in c_attn.
PLAN = {
    "*.wte.weight": Shard(0),
    "*.c_attn.weight": Shard(1, groups=3),
    "*.c_attn.bias": Shard(0, groups=3),
    "*.c_fc.weight": Shard(1),
    "*.c_fc.bias": Shard(0),
    "*.c_proj.weight": Shard(0),
}


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def download(device):
    """The model and its tokenizer, or None unless every rank has them."""
    try:
        found = (
            transformers.GPT2LMHeadModel.from_pretrained(MODEL),
            transformers.AutoTokenizer.from_pretrained(MODEL),
        )
    except Exception as error:  # The hub's client raises its own kinds for network faults.
        say(f"Cannot download {MODEL} ({type(error).__name__}).")
        found = None
    failures = torch.tensor(int(found is None), device=device)
    dist.all_reduce(failures)
    return None if failures else found


def load(random, device):
    """The model, and functions from text to token ids and back."""
    if found := (not random and download(device)):
        model, tokenizer = found
        return model, tokenizer.encode, tokenizer.decode
    say("Using a small random GPT-2, whose text is gibberish.")
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "n_embd": 128, "n_head": 4, "n_layer": 2, "n_positions": 128}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config), lambda text: list(text.encode()), bytes


@torch.no_grad()
def generate(model, prompt, count=20):
    """Greedy decoding that never makes the host wait. `model.generate` gives the same tokens."""
    cache, tokens = transformers.DynamicCache(), [prompt]
    for _ in range(count):
        # The cache goes by position, because transformers has renamed its keyword.
        logits = model(tokens[-1], cache).logits
        tokens.append(logits[:, -1:].argmax(-1))
    return torch.cat(tokens, 1)[0].tolist()


def fine_tune(model, tokens, steps=3):
    """The losses, and the collectives of the last step."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    for _ in range(steps):
        with tshard.explain() as report:
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses, Counter(entry.kind for entry in report.collectives)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--random", action="store_true", help="download nothing")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    has_triton = importlib.util.find_spec("triton") is not None
    uses_triton = has_triton and os.environ.get("TSHARD_KERNELS") != "torch"
    interprets = uses_triton and device == "cpu"
    if interprets:  # Triton reads this on import, which loading the model brings about.
        os.environ["TRITON_INTERPRET"] = "1"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = tshard.init_device_mesh(device, (dist.get_world_size(),))

    single, encode, decode = load(options.random, device)
    single.loss_type = "ForCausalLM"  # transformers cannot tell it from GPT-2's class name.
    single.eval()  # Without dropout, so that the losses compare on any device.
    sharded = tshard.shard_module(copy.deepcopy(single), mesh, PLAN)
    if interprets:  # Only now, since the interpreter would take minutes to copy the weights.
        os.environ["TSHARD_KERNELS"] = "triton"
    single.to(device)
    prompt, text = (torch.tensor([encode(words)], device=device) for words in (PROMPT, TEXT))

    whole = sum(p.nbytes for p in single.parameters())
    held = sum(p.to_local().nbytes for p in sharded.parameters())
    kernels = "Triton kernels" if uses_triton else "the kernels' torch twins"
    say(f"{mesh.size()} ranks on {device}, with {kernels}{' in the interpreter' * interprets}")
    say(f"Parameters per rank: {held / 2**20:.1f} of {whole / 2**20:.1f} MiB ({held / whole:.1%})")

    tokens, wanted = generate(sharded, prompt), generate(single, prompt)
    same_tokens = tokens == wanted
    say(f"Generated: {decode(tokens)!r}" if same_tokens else f"Got {tokens}, not {wanted}")
    say(f"Greedy tokens equal one process's: {same_tokens}")

    if interprets:
        # Its gradient's kernel runs a program for each row of the table, which takes minutes here.
        say("The token embedding is frozen, to spare the interpreter.")
        for model in (sharded, single):
            model.get_input_embeddings().requires_grad_(False)
    losses, collectives = fine_tune(sharded, text)
    expected, _ = fine_tune(single, text)
    gap = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
    say(f"Losses: {', '.join(f'{loss:.4f}' for loss in losses)}")
    say(f"Largest difference from one process: {gap:.1e}")
    say(f"Collectives per step: {', '.join(f'{n} {name}' for name, n in collectives.items())}")
    dist.destroy_process_group()
    return 0 if same_tokens and gap < 1e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
