"""Fine-tune SmolLM2 with TRL's SFTTrainer, fully sharded and tensor parallel, and export it.

torchrun --standalone --nproc-per-node 4 examples/sft_smollm.py --tensor-parallel 2 --output out
python examples/sft_smollm.py --output alone

The second line is the same job in one process without tshard, and logs the same losses.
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

BATCH = 4


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that share a batch")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--output", required=True, help="the folder to export to")
    return parser.parse_args()


def chats():
    turns = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in CHATS
    ]
    return datasets.Dataset.from_dict({"messages": turns})


def main():
    options, ranks = parse(), int(os.environ.get("WORLD_SIZE", 1))
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    shape = ranks // options.tensor_parallel, options.tensor_parallel
    arguments = trl.SFTConfig(
        options.output,
        per_device_train_batch_size=BATCH // shape[0],
        max_steps=options.steps,
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        bf16=False,
        use_cpu=not has_gpus,
    )
    if ranks == 1:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
    else:
        mesh = tshard.init_device_mesh(arguments.device.type, shape, mesh_dim_names=("dp", "tp"))
        model = tshard.from_pretrained(
            options.model, mesh, dtype=torch.float32, local_batch="dp", fully_shard="dp"
        )
    trainer = trl.SFTTrainer(model, arguments, train_dataset=chats())
    if ranks > 1:
        tshard.prepare(trainer)
    trainer.train()
    trainer.save_model()
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
