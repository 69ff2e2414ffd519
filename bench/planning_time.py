"""CPU time to plan one op with cold caches, on a 5-D mesh and on 4,096 ranks. No ranks are started.

    python bench/planning_time.py

Operands get random layouts, so most calls must reshard. A plan is the op's meta kernel, its rule,
the choice of a strategy and the steps of its transfers. Exits with 1 if any misses the target.
"""

import argparse
import gc
import random
import statistics
import sys
import time

import torch

from tshard.propagation import Partial, Replicate, Shard, Spec, Topology, select_strategy
from tshard.propagation.call import leaves
from tshard.propagation.transfers import plan_batches

TARGET_MS = 10
MESHES = [(2, 2, 2, 2, 2), (4096,), (512, 8), (32, 16, 8), (4, 4, 4, 8, 8)]

aten = torch.ops.aten
B, S, H = 4096, 8192, 12288
OPS = {
    "mm": lambda x: (aten.mm.default, x(S, H), x(H, H)),
    "addmm": lambda x: (aten.addmm.default, x(H), x(S, H), x(H, H)),
    "bmm": lambda x: (aten.bmm.default, x(B, S, H), x(B, H, S)),
    "add": lambda x: (aten.add.Tensor, x(B, S, H), x(B, S, H)),
    "view": lambda x: (aten.view.default, x(B, S, H), [B * S, 96, 128]),
    "cat": lambda x: (aten.cat.default, [x(B, S, H), x(B, S, H), x(B, S, H)], 2),
    "sum": lambda x: (aten.sum.dim_IntList, x(B, S, H), [1]),
    "softmax": lambda x: (aten._softmax.default, x(B, S, H), -1, False),
    "layer_norm": lambda x: (aten.native_layer_norm.default, x(B, S, H), [H], x(H), x(H), 1e-5),
    "attention": lambda x: (
        aten._scaled_dot_product_flash_attention.default,
        *(x(B, 96, S, 128) for _ in "qkv"),
    ),
}


def plan_once(shape, name, seed):
    """Milliseconds, and whether data moves. Every cache is keyed by the mesh, and this is new."""
    mesh, rng = Topology(shape, hosts=8), random.Random(seed)
    assert mesh.links  # Surveyed once for each mesh, not for each op.

    def operand(*sizes):
        options = [Replicate(), Partial(), *map(Shard, range(len(sizes)))]
        return Spec(mesh, sizes, rng.choices(options, k=mesh.ndim), torch.bfloat16)

    op, *args = OPS[name](operand)
    start = time.process_time()
    selection = select_strategy(op, *args)
    batches = plan_batches(list(zip(leaves(args, Spec), selection.input_specs, strict=True)))
    return (time.process_time() - start) * 1e3, any(batch.cost for batch in batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layouts", type=int, default=20, help="random layouts for each op")
    count = parser.parse_args().layouts
    for name in OPS:  # Torch imports much on the first meta call.
        plan_once((2,), name, 0)
    gc.freeze()
    print(f"{'mesh':<12}{'plans':>6}{'reshard':>9}{'median ms':>11}{'slowest ms':>12}  slowest op")
    worst = 0.0
    for shape in MESHES:
        # The least of three leaves out garbage collections and other processes' cache misses.
        runs = [
            (*min(plan_once(shape, name, seed) for _ in range(3)), name)
            for name in OPS
            for seed in range(count)
        ]
        times, moves, _ = zip(*runs, strict=True)
        slowest, _, name = max(runs)
        worst = max(worst, slowest)
        print(
            f"{'x'.join(map(str, shape)):<12}{len(runs):>6}{sum(moves):>9}"
            f"{statistics.median(times):>11.2f}{slowest:>12.2f}  {name}"
        )
    print(f"target: under {TARGET_MS} ms: {'met' if worst < TARGET_MS else 'MISSED'}")
    return worst >= TARGET_MS


if __name__ == "__main__":
    sys.exit(main())
