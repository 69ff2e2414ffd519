"""Step time, peak memory and traffic of data parallel training on real ranks, beside FSDP2 and DDP.

python bench/data_parallel.py [--size 135M] [--ranks 2] [--rounds 3] [--compile] [--steps 1000]
"""

import argparse
import statistics
import sys
import time

import llamas
import torch
from peak_memory import PeakMemory
from run import MISSED
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import tshard

# Each way, with its options and its peer.
WAYS = {
    "FSDP2": (None, None),
    "fully sharded, local": ({"fully_shard": 0, "local_batch": 0}, "FSDP2"),
    "fully sharded, joined": ({"fully_shard": 0}, "FSDP2"),
    "DDP": (None, None),
    "replicated, local": ({"local_batch": 0}, "DDP"),
}
JUDGED = "fully sharded, local"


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


def stepper(mesh, way, size, compiles):
    model, (ids, _) = llamas.build(size, mesh.device_type), llamas.batch(size, mesh.device_type)
    for layer in model.model.layers if compiles else ():
        layer.compile(backend="aot_eager")
    if way == "FSDP2":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    elif way == "DDP":
        model = DistributedDataParallel(model)
    else:
        tshard.shard_module(model, mesh, {}, src_data_rank=None, **WAYS[way][0])
        ids = ids if "local_batch" in WAYS[way][0] else tshard.shard_batch(ids, mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(mesh.device_type).synchronize()

    for _ in range(2):
        step()
    return step


def seconds(mesh, size, options):
    """All ways take turns."""
    steps = {way: stepper(mesh, way, size, options.compile) for way in WAYS}
    times = {way: [] for way in WAYS}
    for _ in range(options.rounds):
        for way, step in steps.items():
            torch.distributed.barrier()
            start = time.perf_counter()
            step()
            times[way].append(time.perf_counter() - start)
    return {way: statistics.median(found) for way, found in times.items()}


def footprint(mesh, way, size, options):
    memory = PeakMemory(mesh.device_type)
    step = stepper(mesh, way, size, options.compile)
    memory.restart()
    step()
    peak = memory.bytes()
    with torch.compiler.set_stance("force_eager"), CountBytes(mesh.size()) as count:
        step()
    return peak, count.bytes, count.calls


def growth(mesh, steps):
    """Bytes by which the peak of the last tenth of the steps exceeds that of the second."""
    memory, peaks = PeakMemory(mesh.device_type), []
    step = stepper(mesh, JUDGED, llamas.SIZES["small"], False)
    for _ in range(10):
        memory.restart()
        for _ in range(steps // 10):
            step()
        peaks.append(memory.bytes())
    return peaks[-1] - peaks[1]


def compare(mesh, options):
    size = llamas.SIZES[options.size]
    for way in WAYS:  # Imports and caches are not the model's memory.
        footprint(mesh, way, llamas.SIZES["small"], options)
    footprints = {way: footprint(mesh, way, size, options) for way in WAYS}
    PeakMemory.stop()
    times = seconds(mesh, size, options)
    return {way: (times[way], *footprints[way]) for way in WAYS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=llamas.SIZES, default="135M")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="compile each layer")
    parser.add_argument("--steps", type=int, help="only check that memory is flat for this long")
    options = parser.parse_args()
    if options.steps:
        grown = max(tshard.simulate(lambda mesh: growth(mesh, options.steps), options.ranks))
        print(f"The peak grew by {grown / 2**20:.2f} MiB over {options.steps} steps")
        return MISSED if grown > 2**20 else 0
    by_rank = tshard.simulate(lambda mesh: compare(mesh, options), options.ranks, timeout=3000)
    rows = {way: [*map(max, zip(*(r[way] for r in by_rank), strict=True))] for way in WAYS}
    print("| Way | ms | x peer | Peak MiB | x peer | MiB sent | Collectives |\n" + "|---" * 7 + "|")
    for way, (taken, peak, sent, calls) in rows.items():
        peer = rows[WAYS[way][1] or way]
        cells = f"{taken * 1e3:,.0f}", f"{taken / peer[0]:.2f}", f"{peak / 2**20:,.0f}"
        cells += f"{peak / peer[1]:.2f}", f"{sent / 2**20:,.0f}", str(calls)
        print(f"| {way} | {' | '.join(cells)} |")
    return MISSED if any(rows[JUDGED][i] > rows["FSDP2"][i] for i in (0, 1)) else 0


if __name__ == "__main__":
    sys.exit(main())
