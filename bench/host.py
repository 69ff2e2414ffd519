"""Host time of whole steps of transformers' Llama, beside what a user would write instead.

`python bench/host.py` writes reports/host.md, and fails if a target is missed. As in overhead.py,
one process plays a rank of 4 with tiny tensors, so what is left is the time that a GPU would idle.
"""

import itertools
import sys
import warnings
from pathlib import Path

import llamas
import torch
from overhead import best_times, fake_mesh
from run import MISSED
from torch.distributed.fsdp import fully_shard

import tshard

SIZE = llamas.Size(32, 64, 8, 8, 4, 64, batch=2, length=8)


def training(model, forward_backward):
    # A group for each type, since foreach refuses transformers' mix of DTensors and plain tensors.
    by_type = {}
    for parameter in model.parameters():
        by_type.setdefault(type(parameter), []).append(parameter)
    groups = [{"params": parameters} for parameters in by_type.values()]
    optimizer = torch.optim.AdamW(groups, lr=0.0, foreach=True)

    def step():
        forward_backward(*llamas.batch(SIZE, "cpu"))
        optimizer.step()
        optimizer.zero_grad()

    return step


def tensor_parallel(mesh):
    names = "tshard", "by hand"
    return [llamas.CONTESTANTS[name](llamas.build(SIZE, "cpu"), mesh) for name in names]


def eager(mesh):
    return [training(each.model, each.forward_backward) for each in tensor_parallel(mesh)]


def compiled(mesh):
    ours, theirs = tensor_parallel(mesh)
    for layer in ours.model.model.layers:
        layer.compile()
    return [training(each.model, each.forward_backward) for each in (ours, theirs)]


def decoding(mesh):
    def request(model):
        lengths = itertools.count(2)

        @torch.no_grad()
        def run():  # A prompt of a length not seen before, and then eight tokens.
            prompt = torch.zeros(1, next(lengths), dtype=torch.long)
            cache = model(prompt).past_key_values
            for _ in range(8):
                model(prompt[:, :1], past_key_values=cache)

        return run

    return [request(each.model) for each in tensor_parallel(mesh)]


def transformers_own(mesh):
    """Its tensor parallel also runs on plain shards."""
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    ours, theirs = (llamas.build(SIZE, "cpu") for _ in range(2))
    plan = {pattern: style for pattern, style in ours.tp_plan.items() if "layers" in pattern}
    tshard.shard_module(ours, mesh, plan, src_data_rank=None)
    apply_tensor_parallelism(theirs, mesh, theirs._expand_parallel_plan(plan))
    return [training(model, backward_of(model)) for model in (ours, theirs)]


def backward_of(model):
    return lambda ids, _: model(ids, labels=ids, use_cache=False).loss.backward()


def local_batches(mesh):
    ours, theirs = llamas.build(SIZE, "cpu"), llamas.build(SIZE, "cpu")
    tshard.shard_module(ours, mesh, local_batch=0, fully_shard=0, src_data_rank=None)
    for module in [*theirs.model.layers, theirs]:
        fully_shard(module, mesh=mesh)

    return [training(model, backward_of(model)) for model in (ours, theirs)]


# Each gives tshard's step and the peer's. The target is the most that their ratio may be.
CASES = {
    "tensor-parallel training": (eager, "Megatron by hand", 2.0),
    "tensor-parallel decoding": (decoding, "Megatron by hand", 1.35),
    "the same training, by `tp_plan`": (transformers_own, "transformers' own", 1.0),
    "training with compiled layers": (compiled, "Megatron by hand, eager", 1.0),
    "fully sharded local batches": (local_batches, "FSDP2", 1.0),
}


def main():
    warnings.filterwarnings("ignore", "`past_key_values`")  # Its new name is not in all 5.x.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # The fake group leaves junk in its buffers.
    lines = ["| Step | Peer | tshard, ms | Peer, ms | Ratio | Target |", "|---" * 6 + "|"]
    missed = False
    with fake_mesh(4) as mesh:
        for name, (build, peer, target) in CASES.items():
            ours, theirs = (time / 1000 for time in best_times(build(mesh), 1, 20))
            figures = f"{ours:.1f} | {theirs:.1f} | {ours / theirs:.2f}x | {target}x"
            lines.append(f"| {name} | {peer} | {figures} |")
            missed = missed or ours / theirs > target
    Path("reports").mkdir(exist_ok=True)
    Path("reports/host.md").write_text("\n".join(lines) + "\n")
    print("\n".join(lines))
    return MISSED if missed else 0


if __name__ == "__main__":
    sys.exit(main())
