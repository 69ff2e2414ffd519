"""Teach SmolLM2 to use fewer words, with TRL's GRPOTrainer under tensor parallel.

torchrun --standalone --nproc-per-node 2 examples/grpo_smollm.py --output out
python examples/grpo_smollm.py --output alone

The second line is the same job in one process without tshard. It samples the same completions, and
logs the same rewards and gradient norms.
"""

import argparse
import os

import datasets
import torch
import torch.distributed as dist
import transformers
import trl
from finetune_smollm import CHATS, MODEL

import tshard


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--output", required=True, help="the folder to export to")
    return parser.parse_args()


def brevity(completions, **_):
    return [-float(len(turns[0]["content"].split())) for turns in completions]


def main():
    options, ranks = parse(), int(os.environ.get("WORLD_SIZE", 1))
    arguments = trl.GRPOConfig(
        options.output,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=12,
        max_steps=options.steps,
        learning_rate=1e-5,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        bf16=False,
        use_cpu=torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )
    if ranks == 1:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
    else:
        mesh = tshard.init_device_mesh(arguments.device.type, (ranks,), mesh_dim_names=("tp",))
        model = tshard.from_pretrained(options.model, mesh, dtype=torch.float32)
    prompts = [[{"role": "user", "content": question}] for question, _ in CHATS]
    trainer = trl.GRPOTrainer(
        model, brevity, arguments, datasets.Dataset.from_dict({"prompt": prompts})
    )
    if ranks > 1:
        tshard.prepare(trainer)
    trainer.train()
    trainer.save_model()
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
