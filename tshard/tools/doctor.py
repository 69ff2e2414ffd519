"""`tshard doctor`: what is installed, whether it works here, and what to do if not."""

from __future__ import annotations

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tshard.core.creation import distribute_tensor
from tshard.core.tensor import ShardedTensor
from tshard.kernels.backend import twins
from tshard.kernels.selfcheck import check_all
from tshard.propagation.placements import Shard
from tshard.propagation.profiles import find_profile
from tshard.tools.simulate import simulate

_OLDEST_TORCH = "2.11"
_OPTIONAL = {
    "triton": "the kernels run as plain torch ops; pip install triton",
    "transformers": "for Hugging Face models, pip install transformers",
    "safetensors": "for checkpoints, pip install safetensors",
    "scipy": "for tshard plan, pip install scipy",
    "rich": "for pictures in colour, pip install rich",
}
_RANKS_SECONDS = 60


class Finding(NamedTuple):
    name: str
    detail: str
    remedy: str = ""  # Only a failure has one.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_device,
        help="where to check, such as cpu or cuda:1 (default: the current GPU, or else the CPU)",
    )


def _device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    gpus = torch.cuda.device_count()
    is_gpu = kind == "cuda" and (index.isdecimal() or not colon) and int(index or 0) < gpus
    if not (is_gpu or name == "cpu"):
        raise argparse.ArgumentTypeError(f"no {name!r} here: there is the cpu, and {gpus} GPUs")
    return torch.device(kind, int(index)) if index else torch.device(kind)


def run(args: argparse.Namespace) -> int:
    device = args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sections = {
        "Versions": _versions(),
        "Devices": _devices(),
        "Settings": _settings(),
        "Back ends": _back_ends(device),
        f"Kernels on {device}": _kernels(device),
    }
    failures = 0
    for title, findings in sections.items():
        print(title)
        for name, detail, remedy in findings:
            print(f"  {'FAIL' if remedy else '':4}  {name:30}  {detail}", flush=True)
            if remedy:
                print(f"        To do: {remedy}.")
                failures += 1
    print(f"\nChecks that failed: {failures}." if failures else "\nAll checks passed.")
    return int(failures > 0)


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("tshard", _installed("tshard") or "a source tree")
    upgrade = f"pip install 'torch>={_OLDEST_TORCH}'"
    yield Finding("torch", torch.__version__, upgrade if torch.__version__ < _OLDEST_TORCH else "")
    for package, advice in _OPTIONAL.items():
        yield Finding(package, _installed(package) or f"not installed: {advice}")


def _devices() -> Iterator[Finding]:
    yield Finding("cpu", f"{os.cpu_count()} cores")
    if not torch.cuda.is_available():
        why = "no GPU or driver was found" if torch.version.cuda else "this torch is a CPU build"
        yield Finding("cuda", f"none: {why}")
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        detail = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"
        yield Finding(f"cuda:{index}", f"{detail}, CUDA {torch.version.cuda}")


def _settings() -> Iterator[Finding]:
    names = sorted(name for name in os.environ if name.startswith(("TSHARD_", "TRITON_INTERPRET")))
    if not names:
        yield Finding("TSHARD_*", "none set")
    for name in names:
        value, remedy = os.environ[name], ""
        if name == "TSHARD_KERNELS" and value not in ("", "triton", "torch"):
            remedy = "set it to 'triton' or 'torch', or unset it"
        if name == "TSHARD_PROFILE" and value:
            try:
                find_profile(value)
            except (OSError, ValueError) as error:
                value, remedy = str(error), "correct it, or make a profile with tshard calibrate"
        yield Finding(name, value, remedy)


def _back_ends(device: torch.device) -> Iterator[Finding]:
    if dist.is_gloo_available():
        yield _try_ranks("gloo", "cpu", 2, "see that the loopback interface is up")
    else:
        yield Finding("gloo", "not in this torch", "install one of PyTorch's own builds")
    if device.type != "cuda":
        yield Finding("nccl", "not checked without a GPU")
    elif dist.is_nccl_available():
        name = f"nccl {'.'.join(map(str, torch.cuda.nccl.version()))}"
        advice = "run again with NCCL_DEBUG=INFO; in a container, give /dev/shm at least 1 GiB"
        yield _try_ranks(name, "cuda", min(torch.cuda.device_count(), 2), advice)
    else:
        yield Finding("nccl", "not in this torch", "install a CUDA build of torch for Linux")


def _try_ranks(name: str, device_type: str, size: int, advice: str) -> Finding:
    try:
        simulate(_multiply, size, device_type=device_type, timeout=_RANKS_SECONDS)
    except Exception as error:
        detail = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        return Finding(name, detail, f"fix any failed setting above, or else {advice}")
    return Finding(name, f"a sharded product on {size} local ranks equals the plain one")


@twins()  # The kernels have their own checks.
def _multiply(mesh: DeviceMesh) -> None:
    whole = torch.arange(35.0, device=mesh.device_type).view(5, 7)
    columns = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    product = columns @ columns.T
    assert isinstance(product, ShardedTensor)
    torch.testing.assert_close(product.full_tensor(), whole @ whole.T)


def _kernels(device: torch.device) -> Iterator[Finding]:
    results = check_all(device)
    failed = [result for result in results if not result.ok]
    if len(failed) == len(results) and len({result.detail for result in failed}) == 1:
        results = [failed[0]._replace(name="every kernel")]
    for name, ok, detail in results:
        yield Finding(name, detail, "" if ok else _kernel_remedy(detail))


def _kernel_remedy(detail: str) -> str:
    for symptom, remedy in [
        ("TSHARD_KERNELS", "change the variable as that message says"),
        ("out of memory", "free the GPU, or pick another with --device"),
        ("C compiler", "install gcc or set CC, since Triton builds a small C module"),
        ("libcuda", "put the driver's libcuda.so on the linker's path"),
        ("AssertionError", "set TSHARD_KERNELS=torch, and report this wrong result as a bug"),
    ]:
        if symptom in detail:
            return remedy
    return "install the Triton that this torch asks for; until then, set TSHARD_KERNELS=torch"
