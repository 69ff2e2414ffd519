"""Measuring a step that runs on every rank, and reporting it."""

import gc
import json
import math
import os
import platform
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

# The ranks inherit these, which quieten the profiler.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

ITEM_BYTES = {"float": 4, "int": 4, "double": 8, "long int": 8, "c10::Half": 2, "c10::BFloat16": 2}


def share_cores(mesh):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // mesh.size()))


def _wait(mesh):
    if mesh.device_type == "cuda":
        torch.cuda.synchronize()


def race(steps, mesh, seconds, least_rounds=3):
    """Milliseconds for each step, on the slower rank. They take turns, and so share any noise."""
    times, begun, goes_on = {name: [] for name in steps}, time.perf_counter(), True
    while goes_on:
        for name, step in steps.items():
            dist.barrier()
            _wait(mesh)
            start = time.perf_counter()
            step()
            _wait(mesh)
            times[name].append(1000 * (time.perf_counter() - start))
        more = len(times[name]) < least_rounds or time.perf_counter() - begun < seconds
        goes_on = _largest([float(more)], mesh)[0]
    results = {}
    for name, own in times.items():
        slower = _largest(own, mesh)
        results[name] = {
            "ms": statistics.median(slower),
            "least_ms": min(slower),
            "rounds": len(own),
        }
    return results


def _largest(numbers, mesh):
    tensor = torch.tensor(numbers, dtype=torch.float64, device=mesh.device_type)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def observe(step, mesh):
    """The collectives that the back end ran, their input bytes, and the most memory allocated."""
    gc.collect()
    options = {"record_shapes": True, "profile_memory": True}
    with torch.autograd.profiler.profile(use_kineto=True, **options) as profile:
        step()
        _wait(mesh)
    collectives = sent = held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            if event.device_type().name.lower() == mesh.device_type:
                held += event.nbytes()
                peak = max(peak, held)
        elif event.name().startswith(("gloo:", "nccl:")) and event.device_type().name == "CPU":
            collectives += 1
            for shape, dtype in zip(event.shapes(), event.dtypes(), strict=True):
                sent += math.prod(shape) * ITEM_BYTES.get(dtype, 1)
    return {"collectives": collectives, "bytes": sent, "peak_bytes": peak}


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def require_agreement(results, what):
    """A contestant that computes something else has not won."""
    values = {
        name: result.full_tensor() if hasattr(result, "full_tensor") else result
        for name, result in results.items()
    }
    for name, value in values.items():
        note = f"{what} of {name} differs: {values}"
        torch.testing.assert_close(value, values["by hand"], rtol=1e-3, atol=1e-4, msg=note)


def machine(mesh):
    if mesh.device_type == "cuda":
        hardware = f"{mesh.size()} x {torch.cuda.get_device_name()}, NCCL"
    else:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
        processor = next(names, platform.machine())
        hardware = f"{processor}, {mesh.size()} ranks of {torch.get_num_threads()} thread, gloo"
    return (
        f"{hardware}; fp32; torch {torch.__version__}, transformers {transformers.__version__}, "
        f"Python {platform.python_version()}"
    )


def report(stem, where, rows, header, lines):
    """Write STEM.json and STEM.md, and return the table."""
    command = " ".join(["python", *sys.argv])
    table = [header, ["---"] * len(header), *lines]
    text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in table)
    text += f"\n`{command}` on {where}\n"
    stem.parent.mkdir(parents=True, exist_ok=True)
    document = {"version": 1, "command": command, "machine": where, "rows": rows}
    Path(f"{stem}.json").write_text(json.dumps(document, indent=1) + "\n")
    Path(f"{stem}.md").write_text(text)
    return text
