"""Small jobs under each trainer. With no mesh they are the oracle: the same job in one process.

Every step sees all samples, so their order does not matter.
"""

import os
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import tshard
from tests.models import VOCAB, llama, whole

LENGTHS, STEPS = [9, 4, 12, 7, 5, 11, 3, 8], 3


def samples(lengths=LENGTHS):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, VOCAB, (n,), generator=generator).tolist() for n in lengths]


def collate(rows):
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCAB)}, "1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def build():
    torch.manual_seed(0)
    return llama(tie_word_embeddings=True)


def sharded(model, mesh, splits=True):
    if mesh is None:
        return model
    if splits == "by position":  # The second axis is context parallel's, and the loss is fused.
        options = {"local_batch": 0, "fully_shard": (0, 1), "fused_loss": True}
        return tshard.shard_module(
            model, mesh, outputs={"*.embed_tokens": tshard.Shard(1)}, **options
        )
    options = {"local_batch": 0, "fully_shard": 0 if splits else None}
    return tshard.shard_module(model, mesh, model.tp_plan, **options)


def weights(model):
    return {name: whole(p).cpu() for name, p in model.named_parameters()}


@contextmanager
def as_under_torchrun(mesh):
    """The libraries read these variables, and keep what they found in singletons."""
    from accelerate.state import AcceleratorState, GradientState

    variables = {}
    if mesh is not None:
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        variables = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK"), rank) | {"GROUP_RANK": "0"}
        variables |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": "1"}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "test"}
    with mock.patch.dict(os.environ, variables):
        try:
            yield
        finally:
            AcceleratorState._reset_state(True)
            GradientState._reset_state()


def arguments(kind, mesh, folder, **more):
    groups = mesh.size(0) if mesh else 1
    settings = {
        "use_cpu": mesh is None or mesh.device_type == "cpu",
        "bf16": False,
        "max_steps": STEPS,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-2,  # So that a wrong scale of the gradients shows.
        "max_grad_norm": 0.7,
        "per_device_train_batch_size": len(LENGTHS) // 2 // groups,
        "per_device_eval_batch_size": 4 // groups,
        "gradient_accumulation_steps": 2,
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind(str(folder), **settings | more)


def finish(trainer, mesh, resume=None):
    trainer = tshard.prepare(trainer) if mesh else trainer
    trainer.train(resume_from_checkpoint=resume and str(resume))
    logged = [entry for entry in trainer.state.log_history if "loss" in entry]
    history = [[float(entry["loss"]), float(entry["grad_norm"])] for entry in logged]
    return {"history": torch.tensor(history), **weights(trainer.model)}


def with_trainer(mesh, folder, lora=None, resume=None, splits=True):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        targets = ["q_proj", "o_proj"]
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=targets, use_dora=True)
        )

    model = sharded(adapted(build()) if lora == "before" else build(), mesh, splits)
    model = adapted(model) if lora == "after" else model
    settings = arguments(hf.TrainingArguments, mesh, folder, gradient_checkpointing=bool(lora))
    rows = [{"input_ids": ids} for ids in samples()]
    trainer = hf.Trainer(model, settings, collate, rows, rows[:7])
    results = finish(trainer, mesh, resume)
    trainer.save_model(str(folder / "export"))
    found = trainer.predict(rows[:7])
    is_token = torch.tensor(found.label_ids != -100)
    return results | {"logits": torch.tensor(found.predictions)[is_token]}


def with_sft(mesh, folder):
    import datasets
    import trl

    rows = datasets.Dataset.from_dict({"input_ids": samples()})
    settings = arguments(trl.SFTConfig, mesh, folder)
    model = sharded(build(), mesh)
    trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer())
    results = finish(trainer, mesh)
    return results | {"tokens": torch.tensor(float(trainer.state.log_history[-2]["num_tokens"]))}


def with_rewards(mesh, folder, name):
    """GRPO or RLOO. The mesh's first axis alone decides what is sampled."""
    import datasets
    import trl

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    more = {"num_generations": 2, "max_completion_length": 4, "beta": 0.0, "max_steps": 2}
    settings = arguments(getattr(trl, f"{name}Config"), mesh, folder, **more, save_steps=9)
    prompts = datasets.Dataset.from_dict({"prompt": [" ".join(map(str, s)) for s in samples()]})
    model, kind = sharded(build(), mesh), getattr(trl, f"{name}Trainer")
    return finish(kind(model, reward, settings, prompts, processing_class=tokenizer()), mesh)


def with_dpo(mesh, folder):
    import datasets
    import trl

    texts = [" " + " ".join(map(str, ids)) for ids in samples(LENGTHS * 3)]
    parts = {name: texts[i::3] for i, name in enumerate(("prompt", "chosen", "rejected"))}
    data = {"train_dataset": datasets.Dataset.from_dict(parts), "processing_class": tokenizer()}
    settings = arguments(trl.DPOConfig, mesh, folder)
    trainer = trl.DPOTrainer(sharded(build(), mesh), build(), settings, **data)
    results = finish(trainer, mesh)
    is_sharded = isinstance(trainer.ref_model.lm_head.weight, tshard.ShardedTensor)
    assert is_sharded == (mesh is not None)
    return results


def loader(groups):
    """Samples of one length, so that the mean of the ranks' losses is that of all tokens."""
    rows = [{"input_ids": ids} for ids in samples([5] * 8)]
    return torch.utils.data.DataLoader(rows, 4 // groups, collate_fn=collate)


def with_accelerate(mesh, folder, resume=None):
    from accelerate import Accelerator

    model, groups = sharded(build(), mesh), mesh.size(0) if mesh else 1
    is_cpu = mesh is None or mesh.device_type == "cpu"
    accelerator = Accelerator(cpu=is_cpu, gradient_accumulation_steps=2)
    accelerator = tshard.prepare(accelerator, model) if mesh else accelerator
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 0.8 ** (i / groups))
    model, optimizer, batches, rates = accelerator.prepare(model, optimizer, loader(groups), rates)
    if resume:
        accelerator.load_state(str(resume))
    for step in range(2 if resume else 0, STEPS):
        seen = []
        for batch in batches:
            with accelerator.accumulate(model):
                output = model(**batch)
                accelerator.backward(output.loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.7)
                optimizer.step()
                rates.step()
                optimizer.zero_grad()
            seen.append(accelerator.gather_for_metrics(output.logits.detach()).cpu())
        if step == 1:
            accelerator.save_state(str(folder / "checkpoint-2"))
    return {"logits": torch.cat(seen), **weights(model)}


def lightning_settings(mesh):
    device = mesh.device_type if mesh else "cpu"
    return {"accelerator": device, "devices": mesh.size() if mesh else 1}


def with_fabric(mesh, folder, resume=None):
    import lightning

    from tshard.lightning import FabricStrategy

    strategy = FabricStrategy(sharded, *mesh.shape) if mesh else "auto"
    fabric = lightning.Fabric(strategy=strategy, **lightning_settings(mesh))
    fabric.launch()
    model = fabric.setup_module(inner := build())
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), 0.3, momentum=0.5))
    batches = fabric.setup_dataloaders(loader(mesh.size(0) if mesh else 1))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if resume:
        fabric.load(resume, state)
    for step in range(state["step"], STEPS):
        for part, batch in enumerate(batches):
            with fabric.no_backward_sync(model, enabled=part == 0):
                fabric.backward(model(**batch).loss / 2)
        fabric.clip_gradients(model, optimizer, max_norm=0.7)
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            fabric.save(folder / "checkpoint-2", state | {"step": 2})
    return weights(inner)


def with_lightning(mesh, folder, resume=None):
    import lightning

    from tshard.lightning import TrainerStrategy

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.net = sharded(build(), self.device_mesh if mesh else None)

        def training_step(self, batch):
            loss = self.net(**batch).loss
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)

        def on_train_epoch_end(self):
            if self.current_epoch == 1:
                self.trainer.save_checkpoint(folder / "checkpoint-2")

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        strategy=TrainerStrategy(*mesh.shape) if mesh else "auto",
        max_epochs=STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=0.7,
        **lightning_settings(mesh) | quiet,
    )
    trainer.fit(module := Module(), loader(mesh.size(0) if mesh else 1), ckpt_path=resume)
    return {"loss": trainer.callback_metrics["loss"].cpu(), **weights(module.net)}
