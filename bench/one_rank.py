"""One rank of eight at Llama-3-8B's layer size in bf16: tshard, DTensor and Megatron by hand.

The other ranks are those of torch's fake process group, so collectives cost only their host time,
and the values mean nothing. Each step runs eagerly, as a CUDA graph, and compiled.
"""

import argparse
import copy
import itertools
import statistics
import sys
import time
import traceback
import warnings
from pathlib import Path

import llamas
import steps
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import StaticCache

import tshard

RANKS, PROMPT, WARM_UPS, ROUNDS = 8, 16, 3, 20
MODES = "eager", "captured", "compiled"
SIZE = llamas.Size(4096, 14336, 2, 32, 8, 128256, batch=1, length=4096)


def training(contestant, ids, targets, wrap):
    groups = {}  # DTensor's route leaves some parameters plain; foreach ops cannot mix them.
    for parameter in contestant.model.parameters():
        groups.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": g} for g in groups.values()], capturable=True)
    contestant.model.model.forward = wrap(contestant.model.model.forward)

    def step():
        optimizer.zero_grad()
        contestant.forward_backward(ids, targets)
        optimizer.step()

    return step


def decoding(contestant, ids, targets, wrap):
    model = contestant.model.eval().requires_grad_(False)
    cache = StaticCache(config=model.config, max_cache_len=1024)
    model(ids[:, :PROMPT], past_key_values=cache)
    token, forward = ids[:, :1].clone(), wrap(model)
    position = torch.full_like(token, PROMPT)
    return lambda: forward(token, position_ids=position, past_key_values=cache).logits


def captured(step):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UPS):
            step()
    with torch.cuda.graph(graph):
        step()
    return lambda keeps_its_tensors=step: graph.replay()


def milliseconds(step):
    times = []
    for _ in range(WARM_UPS + ROUNDS):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UPS:])


def measure(model, mesh, mode, task, name):
    torch.compiler.reset()
    contestant = llamas.CONTESTANTS[name](copy.deepcopy(model), mesh)
    wrap = torch.compile if mode == "compiled" else lambda function: function
    step = task(contestant, *llamas.batch(SIZE, "cuda"), wrap)
    return milliseconds(captured(step) if mode == "captured" else step)


def write(stem, rows):
    by_hand = {(r["task"], r["mode"]): r["ms"] for r in rows if r["by"] == "by hand"}
    lines = []
    for row in rows:
        ms, base = row["ms"], by_hand[row["task"], row["mode"]]
        figures = f"{ms:,.2f}" if ms else "failed", f"{ms / base:.2f}" if ms and base else ""
        lines.append([row["task"], row["mode"], row["by"], *figures])
    where = f"{torch.cuda.get_device_name()} as 1 of {RANKS} ranks; bf16; torch {torch.__version__}"
    return steps.report(stem, where, rows, ["Task", "Mode", "", "Median ms", "x by hand"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("reports/one_rank"), help="a stem")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; bench/overhead.py measures host time without one")
    warnings.filterwarnings("ignore", "`past_key_values`")  # Its new name is not in all 5.x.
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    mesh, rows = tshard.init_device_mesh("cuda", (RANKS,)), []
    model = llamas.build(SIZE, "cuda", torch.bfloat16)
    names = "by hand", "tshard", "DTensor"
    for mode, task, name in itertools.product(options.modes, (decoding, training), names):
        try:
            ms = measure(model, mesh, mode, task, name)
        except Exception:  # The other figures are still worth having.
            ms = None
            traceback.print_exc()
        rows.append({"task": task.__name__, "mode": mode, "by": name, "ms": ms})
        table = write(options.out, rows)
    print(table)
    return any(row["ms"] is None for row in rows)


if __name__ == "__main__":
    sys.exit(main())
