"""Peak memory and bytes sent per rank in a fully sharded training step, against FSDP2.

python bench/fully_sharded.py [--ranks 2] [--layers 8] [--width 512] [--tokens 128] [--autocast]
"""

import argparse
import sys

import torch
import transformers
from peak_memory import PeakMemory
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import tshard

MEMORY_TARGET, BYTES_TARGET = 1.2, 1.1


class CountBytes(TorchDispatchMode):
    """What a rank sends to others in c10d's collectives, at the least."""

    def __init__(self, ranks):
        super().__init__()
        self.share, self.bytes, self.calls = (ranks - 1) / ranks, 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # Let a subclass turn the op into plain ones first.
        if "c10d" in op.namespace and "wait" not in op.__name__ and "wrap" not in op.__name__:
            tensors = [t for a in args[:2] for t in (a if isinstance(a, list) else [a])]
            size = max(t.nbytes for t in tensors if isinstance(t, torch.Tensor))
            passes = 2 if "allreduce" in op.__name__.replace("_", "") else 1
            self.bytes += size * self.share * passes
            self.calls += 1
        return op(*args, **kwargs or {})


def measure(mesh, library, layers, width, tokens, autocast):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        vocab_size=8 * width,
        use_cache=False,
    )
    memory = PeakMemory(mesh.device_type)
    torch.manual_seed(0)
    with torch.device(mesh.device_type):
        model = transformers.LlamaForCausalLM(config)
        ids = torch.randint(config.vocab_size, (mesh.size(), tokens))[mesh.get_rank(), None]
    if library == "tshard":
        tshard.shard_module(model, mesh, {}, fully_shard=0, src_data_rank=None)
        ids = tshard.shard_batch(ids, mesh)
    else:
        policy = MixedPrecisionPolicy(torch.bfloat16 if autocast else None, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        with torch.autocast(mesh.device_type, torch.bfloat16, autocast and library == "tshard"):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step()
    memory.restart()
    loss = step()
    peak = memory.bytes()
    with CountBytes(mesh.size()) as count:
        step()
    return peak, count.bytes, count.calls, loss.item(), model.num_parameters()


def compare(mesh, options):
    for library in ("FSDP2", "tshard"):  # Imports and caches are not the model's memory.
        measure(mesh, library, 1, 64, 8, options.autocast)
    sizes = options.layers, options.width, options.tokens, options.autocast
    return [measure(mesh, library, *sizes) for library in ("FSDP2", "tshard")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128, help="per rank")
    parser.add_argument("--autocast", action="store_true", help="bf16, with fp32 reductions")
    options = parser.parse_args()
    by_rank = tshard.simulate(lambda mesh: compare(mesh, options), options.ranks)
    rows = []
    for name, results in zip(("FSDP2", "tshard"), zip(*by_rank, strict=True), strict=True):
        peaks, sizes, calls, losses, counts = zip(*results, strict=True)
        rows.append((max(peaks), max(sizes)))
        print(
            f"{name:7} peak {max(peaks) / 2**20:7.1f} MiB, sent {max(sizes) / 2**20:7.1f} MiB in "
            f"{calls[0]:3} collectives, loss {sum(losses) / len(losses):.4f}"
        )
    memory, traffic = (ours / theirs for theirs, ours in zip(*rows, strict=True))
    print(f"{counts[0]:,} parameters on {options.ranks} ranks")
    print(f"memory {memory:.2f}x (target {MEMORY_TARGET}), bytes {traffic:.2f}x ({BYTES_TARGET})")
    return int(memory > MEMORY_TARGET or traffic > BYTES_TARGET)


if __name__ == "__main__":
    sys.exit(main())
