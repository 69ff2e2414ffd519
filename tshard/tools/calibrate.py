"""`tshard calibrate`: time real transfers, and fit a cost profile to them."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tshard.comm.agreement import gather_objects
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Mesh, mesh_of
from tshard.display.units import show_bytes, show_seconds
from tshard.propagation.placements import REPLICATE, SUM, Placement, Shard
from tshard.propagation.profiles import CostProfile, Link, slowest
from tshard.propagation.spec import Spec
from tshard.propagation.transfers import plan_transfer
from tshard.transfer import transfer_of

_CAUSE = "tshard calibrate"
# One change of layout for each collective: all-gather, reduce-scatter, all-reduce and all-to-all.
_MOVES: list[tuple[Placement, Placement]] = [
    (Shard(0), REPLICATE),
    (SUM, Shard(0)),
    (SUM, REPLICATE),
    (Shard(0), Shard(1)),
]
_SMALLEST_BYTES = 4 << 10  # No smaller transfer is timed.
# How often each transfer is timed, and the most calls in one timing.
_TRIALS, _MOST_CALLS = 9, 10
_LINKS = {"across_hosts": "Across hosts", "within_host": "Within a host"}  # By mesh axis.


class Sample(NamedTuple):
    collective: str
    nbytes: int  # Of the whole tensor.
    volume: float  # What the cost model says that one rank sends.
    seconds: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: torchrun --nproc-per-node 8 -m tshard calibrate -o cluster.json"
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("tshard-profile.json"),
        help="the file to write on each host (default: %(default)s)",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument(
        "--largest-mib",
        type=int,
        help="the size of the largest tensor to time (default: 16 on cpu, 256 on cuda)",
    )


def run(args: argparse.Namespace) -> int:
    device_type = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    largest = (
        {"cpu": 16, "cuda": 256}[device_type] if args.largest_mib is None else args.largest_mib
    )
    gpus, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if largest < 1:
        return _fail("--largest-mib must be at least 1")
    if int(os.environ.get("WORLD_SIZE", 1)) < 2:
        return _fail("start two or more ranks: torchrun --nproc-per-node 2 -m tshard calibrate")
    if device_type == "cuda" and gpus < local_ranks:
        return _fail(f"{local_ranks} ranks here need a GPU each, but there are {gpus}")
    os.environ.pop("TSHARD_PROFILE", None)  # It may well name the file that is yet to be written.
    if device_type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    try:
        return calibrate(device_type, largest << 20, args.output)
    finally:
        dist.destroy_process_group()


def _fail(message: str) -> int:
    print(f"tshard calibrate: {message}", file=sys.stderr)
    return 2


def calibrate(device_type: str, largest: int, output: Path) -> int:
    """Every rank calls this. The first prints the report, and the first of each host saves."""
    world = mesh_of(init_device_mesh(device_type, (dist.get_world_size(),)))
    preset, hosts = world.survey()
    by_host: dict[object, list[int]] = {}
    for rank, host in enumerate(hosts or ()):
        by_host.setdefault(host, []).append(rank)
    # Ranks beyond the smallest host's number sit out, so that the rest form a grid.
    per_host = min(map(len, by_host.values()))
    grid = [ranks[:per_host] for ranks in by_host.values()]
    writers = [ranks[0] for ranks in grid]

    if problem := _on_ranks(writers, world, lambda: _check_output(output)):
        return _fail(problem)
    mesh = mesh_of(DeviceMesh(device_type, torch.tensor(grid, device="cpu")))
    samples = {
        name: list(_measure(mesh, axis, world, largest))
        for axis, name in enumerate(_LINKS)
        if mesh.shape[axis] > 1
    }
    fitted = {name: fit(measured) for name, measured in samples.items()}
    profile = _completed(fitted, preset)
    if dist.get_rank() == 0:
        print(f"{len(grid)} host(s) x {per_host} rank(s), {dist.get_backend()}")
        print(_report(profile, samples), flush=True)
    for writer in writers:  # In turn, since hosts may share the file.
        if problem := _on_ranks([writer], world, lambda: profile.save(output)):
            return _fail(problem)
    if dist.get_rank() == 0:
        print(f"\nSaved. To use it: export TSHARD_PROFILE={output.resolve()}", flush=True)
    return 0


def _check_output(output: Path) -> None:
    if output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise OSError(f"{output} is not a file in a writable folder; give another --output")


def _on_ranks(ranks: Sequence[int], world: Mesh, action: Callable[[], None]) -> str | None:
    """Run a file operation on some ranks, and tell all of the first failure."""
    problem = None
    try:
        if dist.get_rank() in ranks:
            action()
    except OSError as error:
        problem = f"on rank {dist.get_rank()}: {error}"
    return next(filter(None, gather_objects(problem, world, _CAUSE)), None)


def _measure(mesh: Mesh, axis: int, world: Mesh, largest: int) -> Iterator[Sample]:
    """All groups along the axis run at once, as they do in a job."""
    ranks = mesh.shape[axis]
    sizes = [largest >> shift for shift in (12, 8, 4, 2, 0) if largest >> shift >= _SMALLEST_BYTES]
    for placements in _MOVES:
        for size in sizes:
            # About `size` bytes of fp32, in a shape that splits evenly along both dims.
            shape = (ranks, ranks * max(1, size // (4 * ranks * ranks)))
            source, target = (
                Spec(mesh, shape, [p if a == axis else REPLICATE for a in mesh.axes])
                for p in placements
            )
            (step,) = plan_transfer(source, target).steps
            seconds = _time(source, target, world, calls=min(_MOST_CALLS, largest // size))
            yield Sample(str(step.collective), source.nbytes, step.volume, seconds)


def _time(source: Spec, target: Spec, world: Mesh, calls: int) -> float:
    """The median of several trials, each as long as its slowest rank."""
    transfer = transfer_of((source, target))
    shard = torch.zeros(source.largest_shard, device=world.device)
    synchronize = torch.get_device_module(world.device_type).synchronize
    trials = []
    for _ in range(1 + _TRIALS):
        start = time.perf_counter()
        for _ in range(calls):
            transfer([shard], _CAUSE)
        synchronize()
        seconds = (time.perf_counter() - start) / calls
        # This also lines the ranks up for the next trial.
        own = torch.tensor([seconds], device=world.device)
        trials.append(Channel(world, world.axes, _CAUSE).stack(own).max().item())
    return statistics.median(trials[1:])  # The first one warms up.


def fit(samples: Sequence[Sample]) -> Link:
    """The link with the least squared relative error, so that small transfers count too."""
    volumes, seconds = numpy.array([(s.volume, s.seconds) for s in samples]).T
    kinds = sorted({sample.collective for sample in samples})
    # The model is seconds = latency[kind] + volume / bandwidth. Dividing each equation by its
    # measured seconds makes the errors relative. `dearest` is the largest volume's time on the
    # wire.
    starts = [numpy.array([s.collective == kind for s in samples]) for kind in kinds]
    terms = numpy.stack([*starts, volumes / volumes.max()], 1) / seconds[:, None]
    found = numpy.linalg.lstsq(terms, numpy.ones(len(samples)), rcond=None)[0]
    *latencies, dearest = found.clip(seconds.min() / 100).tolist()  # Noise can make one negative.
    by_kind = dict(zip(kinds, latencies, strict=True))
    return Link(statistics.median(latencies), float(volumes.max() / dearest), by_kind)


def _completed(fitted: dict[str, Link], preset: CostProfile) -> CostProfile:
    """A link that was not measured is the preset's, but hosts are never slower than the network."""
    near = fitted.get("within_host", preset.within_host)
    far = fitted.get("across_hosts", preset.across_hosts)
    if "across_hosts" not in fitted:
        far = slowest([near, far])
    if "within_host" not in fitted:
        near = Link(min(near.latency, far.latency), max(near.bandwidth, far.bandwidth))
    return CostProfile(near, far)


def _report(profile: CostProfile, samples: dict[str, list[Sample]]) -> str:
    lines, row = [], "  {:15} {:>10} {:>10} {:>10} {:>6}".format
    for name, title in reversed(_LINKS.items()):
        link: Link = getattr(profile, name)
        figures = f"latency {show_seconds(link.latency)}, bandwidth {link.bandwidth / 1e9:.3g} GB/s"
        if name not in samples:
            lines += ["", f"{title}: not measured, so assumed: {figures}"]
            continue
        lines += ["", f"{title}: {figures}"]
        lines.append(row("collective", "tensor", "predicted", "measured", "ratio"))
        errors = []
        for collective, nbytes, volume, seconds in samples[name]:
            predicted = link.seconds(volume, collective)
            ratio = predicted / seconds
            times = show_seconds(predicted), show_seconds(seconds)
            lines.append(row(collective, show_bytes(nbytes), *times, f"{ratio:.2f}"))
            errors.append(max(ratio, 1 / ratio))
        typical, worst = statistics.median(errors), max(errors)
        lines.append(f"  Off by {typical:.2f}x at the median, and {worst:.2f}x at worst.")
    return "\n".join(lines)
