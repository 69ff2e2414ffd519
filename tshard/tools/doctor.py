"""`tshard doctor`: what is installed, whether it works here, and what to do if not."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tshard import patches
from tshard.core.creation import distribute_tensor
from tshard.core.tensor import ShardedTensor
from tshard.kernels.backend import interpreting, twins
from tshard.kernels.selfcheck import TWIN_ONLY, Result, check_all
from tshard.propagation.placements import Shard
from tshard.propagation.profiles import find_profile
from tshard.tools.bandwidth import shares_of_a_copy
from tshard.tools.doctor_ranks import LocalRanks, RankFailed, Ranks, TorchrunRanks
from tshard.tools.techniques import TECHNIQUES

TESTED_TORCH = "2.11", "2.16"  # The oldest and the newest release that the tests have run on.
_OPTIONAL = {
    "triton": "the kernels run as plain torch ops; pip install triton",
    "transformers": "for Hugging Face models, pip install transformers",
    "safetensors": "for checkpoints, pip install safetensors",
    "scipy": "for tshard plan, pip install scipy",
    "rich": "for pictures in colour, pip install rich",
}
_RANKS_SECONDS = 60
_GLOO_ADVICE = "see that the loopback interface is up; across hosts, set GLOO_SOCKET_IFNAME"
_NCCL_ADVICE = "run again with NCCL_DEBUG=INFO; in a container, give /dev/shm at least 1 GiB"


class Finding(NamedTuple):
    name: str
    detail: str
    remedy: str = ""  # Only a failure has one.
    was_run: bool = True


Section = tuple[str, Iterable[Finding]]  # A title and its checks, which run as they are read.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_device,
        help="where to check, such as cpu or cuda:1 (default: the current GPU, or else the CPU)",
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="on every GPU, also compare a tiny step of each technique with one device's, and "
        "time the kernels",
    )
    parser.epilog = "on several hosts: torchrun ... -m tshard doctor --full"


def _device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    gpus = torch.cuda.device_count()
    is_gpu = kind == "cuda" and (index.isdecimal() or not colon) and int(index or 0) < gpus
    if not (is_gpu or name == "cpu"):
        raise argparse.ArgumentTypeError(f"no {name!r} here: there is the cpu, and {gpus} GPUs")
    return torch.device(kind, int(index)) if index else torch.device(kind)


def run(args: argparse.Namespace) -> int:
    device = args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    is_launched = dist.is_torchelastic_launched()
    if device.index is not None and (args.full or is_launched):
        return _refuse("each rank takes its own GPU here, so choose them with CUDA_VISIBLE_DEVICES")
    if not is_launched:
        return _report(_alone(device, args.full))
    gpus, local_ranks = torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    if device.type == "cuda" and gpus < local_ranks:
        return _refuse(f"{local_ranks} ranks here need a GPU each, but there are {gpus}")
    ranks = TorchrunRanks(device.type)
    status = _report(_under_torchrun(ranks, args.full), is_shown=ranks.rank == 0)
    # Torchrun stops all ranks when one fails, so none may leave before the report is out.
    status = max(ranks.gather(status))
    ranks.close()
    return status


def _refuse(message: str) -> int:
    print(f"tshard doctor: {message}", file=sys.stderr)
    return 2


def _report(sections: Iterable[Section], is_shown: bool = True) -> int:
    """Run the checks, print each as it ends, and return the exit status."""

    def show(line: str) -> None:
        if is_shown:
            print(line, flush=True)

    failures = left_out = 0
    for title, findings in sections:
        show(title)
        for name, detail, remedy, was_run in findings:
            mark = "FAIL" if remedy else "" if was_run else "SKIP"
            show(f"  {mark:4}  {name:30}  {detail}")
            if remedy:
                show(f"        To do: {remedy}.")
            failures += bool(remedy)
            left_out += not was_run
    if failures:
        show(f"\nChecks that failed: {failures}.")
    elif left_out:
        show(f"\nThe checks that ran passed. Checks that were not run: {left_out}.")
    else:
        show("\nAll checks passed.")
    return int(failures > 0)


def _alone(device: torch.device, is_full: bool) -> Iterator[Section]:
    yield "Versions", _versions()
    yield "Devices", _devices()
    yield "Settings", _settings(device.type)
    yield "What tshard changes in other libraries, and when", _patches()
    gpus = torch.cuda.device_count()
    gloo = _try_gloo()
    nccl = _try_nccl(device, gpus if is_full else min(gpus, 2))
    yield "Back ends", [gloo, nccl]
    has_ranks = not (nccl if device.type == "cuda" else gloo).remedy
    if not (is_full and has_ranks):
        yield f"Kernels on {device}", _kernel_findings(check_all(device))
        if is_full:
            yield "Techniques", [_not_run("every technique", "the back end failed")]
        return
    if device.type == "cpu":
        ranks = LocalRanks("cpu", 2)
    elif gpus > 1:
        ranks = LocalRanks("cuda", gpus)
    else:
        # One rank sends nothing, so two share the GPU if this NCCL allows it.
        ranks = LocalRanks("cuda", 2, share_gpu=True)
        trial = _try_ranks("two ranks on one GPU", ranks, _NCCL_ADVICE)
        if trial.remedy:
            ranks = LocalRanks("cuda", 1)
            trial = _not_run("collectives", f"two ranks cannot share this GPU: {trial.detail}")
        yield "One GPU", [trial]
    yield f"Kernels on {ranks}", _kernels(ranks, is_full)
    yield f"Techniques on {ranks}", _techniques(ranks)


def _under_torchrun(ranks: TorchrunRanks, is_full: bool) -> Iterator[Section]:
    yield "Versions", _of_all_ranks(ranks.gather(list(_versions())))
    yield "Devices of the first host", _devices()
    yield "Settings", _of_all_ranks(ranks.gather(list(_settings(ranks.device_type))))
    name, advice = (
        (_nccl(), _NCCL_ADVICE) if ranks.device_type == "cuda" else ("gloo", _GLOO_ADVICE)
    )
    back_end = _try_ranks(name, ranks, advice)
    yield "Back ends", [back_end]
    if back_end.remedy:
        yield "Kernels and techniques", [_not_run("every check", "the back end failed")]
        return
    yield f"Kernels on {ranks}", _kernels(ranks, is_full)
    if is_full:
        yield f"Techniques on {ranks}", _techniques(ranks)


def _of_all_ranks(by_rank: Sequence[Sequence[Finding]]) -> list[Finding]:
    """The first rank's findings, except that a failure on any rank takes its check's place."""
    merged = {finding.name: finding for finding in by_rank[0]}
    for rank, findings in enumerate(by_rank):
        for finding in findings:
            is_known = finding.name in merged and merged[finding.name].remedy
            if finding.remedy and not is_known:
                merged[finding.name] = finding._replace(detail=f"on rank {rank}, {finding.detail}")
    return list(merged.values())


def _not_run(name: str, reason: str) -> Finding:
    return Finding(name, f"not run: {reason}", was_run=False)


def _describe(error: Exception) -> str:
    kind = "" if isinstance(error, RankFailed) else f"{type(error).__name__}: "
    return kind + " ".join(str(error).split())[:400]


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("tshard", _installed("tshard") or "a source tree")
    yield _torch_version(torch.__version__)
    for package, advice in _OPTIONAL.items():
        yield Finding(package, _installed(package) or f"not installed: {advice}")


def _torch_version(version: str) -> Finding:
    def release(text: str) -> list[int]:
        return [int(number) for number in text.split(".")[:2]]

    oldest, newest = TESTED_TORCH
    tested = f"the tested range, {oldest} to {newest}"
    if release(version) < release(oldest):
        return Finding("torch", f"{version}, older than {tested}", f"pip install 'torch>={oldest}'")
    if release(version) > release(newest):
        return Finding("torch", f"{version}, newer than {tested}: check it with --full")
    return Finding("torch", f"{version}, in {tested}")


def _patches() -> Iterator[Finding]:
    for patch in patches.PATCHES:
        if patch.is_needed:
            yield Finding(patch.trigger.value.replace("`", ""), patch.target.replace("`", ""))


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


def _settings(device_type: str) -> Iterator[Finding]:
    names = sorted(name for name in os.environ if name.startswith(("TSHARD_", "TRITON_INTERPRET")))
    if not names:
        yield Finding("TSHARD_*", "none set")
    if device_type == "cuda":  # These two show even when they are not set.
        yield from _communicator_settings()
        names = [name for name in names if name != "TSHARD_ONE_GROUP"]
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


def _communicator_settings() -> Iterator[Finding]:
    order, one_group = (
        os.environ.get(name) or "not set"
        for name in ("NCCL_LAUNCH_ORDER_IMPLICIT", "TSHARD_ONE_GROUP")
    )
    if order == "1":
        order += ": NCCL orders the launches of concurrent communicators"
    else:
        order += ": only at 1 does NCCL promise that concurrent communicators do not deadlock"
    if one_group not in ("not set", "0"):
        one_group += ": weights are gathered and gradients summed on one communicator"
    else:
        one_group += ": gathers and gradient sums have their own communicators; at 1 all share one"
    yield Finding("NCCL_LAUNCH_ORDER_IMPLICIT", order)
    yield Finding("TSHARD_ONE_GROUP", one_group)


def _try_gloo() -> Finding:
    if not dist.is_gloo_available():
        return Finding("gloo", "not in this torch", "install one of PyTorch's own builds")
    return _try_ranks("gloo", LocalRanks("cpu", 2), _GLOO_ADVICE)


def _try_nccl(device: torch.device, size: int) -> Finding:
    if device.type != "cuda":
        return Finding("nccl", "not checked without a GPU")
    if not dist.is_nccl_available():
        return Finding("nccl", "not in this torch", "install a CUDA build of torch for Linux")
    return _try_ranks(_nccl(), LocalRanks("cuda", size), _NCCL_ADVICE)


def _nccl() -> str:
    return f"nccl {'.'.join(map(str, torch.cuda.nccl.version()))}"


def _try_ranks(name: str, ranks: Ranks, advice: str) -> Finding:
    try:
        ranks.run(_multiply, _RANKS_SECONDS)
    except Exception as error:
        return Finding(name, _describe(error), f"fix any failed setting above, or else {advice}")
    return Finding(name, f"a sharded product on {ranks} equals the plain one")


@twins()  # The kernels have their own checks.
def _multiply(mesh: DeviceMesh) -> None:
    whole = torch.arange(35.0, device=mesh.device_type).view(5, 7)
    columns = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    product = columns @ columns.T
    assert isinstance(product, ShardedTensor)
    torch.testing.assert_close(product.full_tensor(), whole @ whole.T)


def _techniques(ranks: Ranks) -> Iterator[Finding]:
    has_gpu = ranks.device_type == "cuda"
    for technique in TECHNIQUES:
        if technique.needs_gpu and not has_gpu:
            yield _not_run(technique.name, "it needs a GPU")
            continue
        try:
            largest = max(ranks.run(technique.check))
        except Exception as error:
            detail = _describe(error)
            remedy = _known_remedy(detail) or (
                "fix any failure above, or else do not use this technique here, and report a bug"
            )
            yield Finding(technique.name, detail, remedy)
        else:
            errors = f"largest error {largest:.0e}, limit {technique.tolerance:.0e}"
            yield Finding(technique.name, f"equals one device: {errors}")
        if technique.gpu_only_part and not has_gpu:
            yield _not_run(technique.gpu_only_part, "it needs a GPU")


def _kernels(ranks: Ranks, is_full: bool) -> Iterator[Finding]:
    """Every rank checks its own device. With `is_full` the first also times the kernels."""
    try:
        by_rank = ranks.run(lambda mesh: _kernel_findings(check_all(mesh.device_type)))
    except Exception as error:
        yield Finding("every kernel", _describe(error), _kernel_remedy(_describe(error)))
        return
    findings = _of_all_ranks(by_rank)
    if not is_full:
        yield from findings
        return
    shares: dict[str, float] = {}
    untimed = "only Triton's binaries on a GPU are timed"
    try:
        shares = ranks.run(_time_kernels)[0]
    except Exception as error:  # The timing needs far more memory than the checks do.
        untimed = _describe(error)
    for finding in findings:
        if finding.detail == TWIN_ONLY:
            yield _not_run(finding.name, "Triton is not in use, so only the torch twin ran")
        elif finding.name in shares and not finding.remedy:
            speed = f"{shares[finding.name]:4.0%} of a copy's bandwidth"
            yield finding._replace(detail=f"{finding.detail}  {speed}")
        else:
            yield finding
    if not shares:
        yield _not_run("share of a copy's bandwidth", untimed)


def _time_kernels(mesh: DeviceMesh) -> dict[str, float]:
    """Only the first rank does, since another may share its GPU."""
    return shares_of_a_copy(torch.device(mesh.device_type)) if mesh.get_rank() == 0 else {}


def _kernel_findings(results: list[Result]) -> list[Finding]:
    failed = [result for result in results if not result.ok]
    if len(failed) == len(results) and len({result.detail for result in failed}) == 1:
        results = [failed[0]._replace(name="every kernel")]
    findings = []
    for name, ok, detail in results:
        if ok and detail != TWIN_ONLY and interpreting():
            detail += ", in the interpreter"
        findings.append(Finding(name, detail, "" if ok else _kernel_remedy(detail)))
    return findings


def _kernel_remedy(detail: str) -> str:
    if "AssertionError" in detail:
        return "set TSHARD_KERNELS=torch, and report this wrong result as a bug"
    return _known_remedy(detail) or (
        "install the Triton that this torch asks for; until then, set TSHARD_KERNELS=torch"
    )


def _known_remedy(detail: str) -> str:
    for symptom, remedy in [
        ("TSHARD_KERNELS", "change the variable as that message says"),
        ("out of memory", "free the GPU, or pick another with CUDA_VISIBLE_DEVICES"),
        ("C compiler", "install gcc or set CC, since Triton builds a small C module"),
        ("libcuda", "put the driver's libcuda.so on the linker's path"),
    ]:
        if symptom in detail:
            return remedy
    return ""
