"""Microbenchmarks of the kernels, as one of 8 ranks that train Llama-3-8B runs them.

`python -m pytest bench/test_kernels.py` writes reports/kernels.md. On a GPU a missed target
xfails its test. Without one, only the counts can fail. Ranks are those of torch's fake process
group, and collectives are neither counted nor timed.
"""

import os
import platform
from functools import lru_cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import tshard
from bench import compile_targets
from bench.kernel_tools import Report, Stopwatch, in_turn, local_passes
from tshard.kernels import backend, loss, selfcheck

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
SHRINK, ROUNDS = (1, 30) if GPU else (16, 7)
COMPILE = GPU or os.environ.get("TSHARD_BENCH_COMPILE") == "1"
RANKS, TOKENS, HIDDEN, FFN, VOCABULARY = 8, 8192 // SHRINK, 4096, 14336, 128256

LOGITS, ACTIVATIONS = (TOKENS, VOCABULARY // RANKS), (TOKENS, HIDDEN // RANKS)
SHARDS = {
    "move": (TOKENS, HIDDEN),
    "softmax": LOGITS,
    "loss": (TOKENS // 16, VOCABULARY),
    "norms": ACTIVATIONS,
    "attention": (TOKENS * 32 // RANKS, 128),
    "embedding": (VOCABULARY // RANKS // SHRINK // 2 * 2, HIDDEN),
    "philox": ACTIVATIONS,
    "matmul": (TOKENS, FFN // RANKS),
}
KERNELS = list(selfcheck.samples("cpu", torch.float32, 2, 2))
CONTENDERS = [*["triton"] * GPU, "twin", "ceiling"]

# The source, the target, the columns, and the least traffic without and with a cast to bf16.
MOVES = {
    "S0 -> R": (Shard(0), Replicate(), HIDDEN, 0, 0.1875),
    "S1 -> R": (Shard(1), Replicate(), HIDDEN, 2, 1.1875),
    "uneven S1 -> R": (Shard(1), Replicate(), HIDDEN + 1, 2.25, 1.1875),
    "P -> S1": (Partial(), Shard(1), HIDDEN, 2, 1.5),
    "uneven P -> S1": (Partial(), Shard(1), HIDDEN + 1, 2, 1.5),
    "P -> R": (Partial(), Replicate(), HIDDEN, 2, 1.5),
    "S0 -> S1": (Shard(0), Shard(1), HIDDEN, 0.25, 0.1875),
    "R -> S1": (Replicate(), Shard(1), HIDDEN, 0.25, 0.1875),
}
OPS = {
    "log_softmax": ["softmax.row_stats", "softmax.finish"],
    "softmax backward": ["softmax.backward_stats", "softmax.backward"],
    "cross_entropy and backward": [
        "softmax.row_stats", "softmax.finish", "softmax.cross_entropy_backward"
    ],
    "layer_norm": ["norms.moments", "norms.normalize"],
    "layer_norm and backward": [name for name in KERNELS if name.startswith("norms")],
    "embedding and backward": ["embedding.lookup", "embedding.lookup_backward"],
    "uniform_": ["philox.fill(uniform)"],
    "normal_": ["philox.fill(normal)"],
    "dropout": ["philox.dropout"],
    "matmul to S1": ["matmul.scattered_matmul"],
}  # fmt: skip

TIMED = "Medians of " + ("CUDA events" if GPU else "CPU time on one thread, of the torch twins")
NOTES = {
    "Compiled kernels": "Counted, in bf16, from the code compiled for sm_90. The megabytes are "
    "those a kernel must read and write. Widths are of the widest global load and store.",
    "Local traffic": "Counted from real redistributes, in multiples of the whole fp32 tensor. "
    "`summing` is the reduce kernel after an all-to-all, work that a native reduce-scatter does "
    "inside the collective. DTensor's all-to-all on CUDA hides its copies from the count. "
    "P -> R has a floor of 0 only if it may overwrite its source.",
    "Kernel times": f"{TIMED}, in ms, in {DTYPE}. The ceiling is a copy of as many bytes, or for "
    "the matmul torch's GEMM with no pack.",
    "Loss times": f"{TIMED}, in ms. Liger's time includes its count of the targets.",
    "Move times": f"{TIMED}, in ms: the local passes alone, without dispatch. From P to S1 "
    "tshard's include summing the partials, and DTensor's do not.",
    "Op times": f"{TIMED}, in ms: the kernels beside DTensor's local ops, which for softmax and "
    "layer_norm run on the gathered tensor. Cross-entropy is under `loss_parallel`. DTensor's "
    "random ops are torch's own on the shard.",
}


@pytest.fixture(scope="module")
def report():
    machine = torch.cuda.get_device_name() if GPU else f"{platform.machine()} CPU, no GPU"
    made = Report(
        Path("reports/kernels.md"),
        f"# Kernel microbenchmarks\n\n{machine}; torch {torch.__version__}; "
        f"Llama-3-8B on {RANKS} ranks with {TOKENS} tokens.",
        NOTES,
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield made
    torch.set_num_threads(threads)
    shard_samples.cache_clear()


@pytest.fixture(scope="module")
def mesh():
    # The last rank, because its uneven shard is the short one.
    dist.init_process_group("fake", store=FakeStore(), rank=RANKS - 1, world_size=RANKS)
    yield dtensor.init_device_mesh(DEVICE, (RANKS,))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def stopwatch():
    return Stopwatch(DEVICE)


@pytest.fixture
def measure(request, stopwatch, report):
    """Times a call and enters it in the report, through pytest-benchmark where that is there."""

    def run(table, row, contender, call):
        benchmark = None
        if request.config.pluginmanager.hasplugin("benchmark"):
            request.node.add_marker(pytest.mark.benchmark(group=row, timer=stopwatch.now))
            benchmark = request.getfixturevalue("benchmark")
        report.add(table, row, **{contender: 1000 * stopwatch.median(call, ROUNDS, benchmark)})
        return report.tables[table][row]

    return run


@pytest.fixture(autouse=True)
def default_kernels(monkeypatch):
    monkeypatch.delenv("TSHARD_KERNELS", raising=False)


@lru_cache(1)
def shard_samples(shape, dtype):
    return selfcheck.samples(DEVICE, dtype, *shape, RANKS, HIDDEN)


def shard_shape(kernel):
    return SHARDS[kernel.split(".")[0]]


def sample(kernel, dtype=DTYPE):
    return shard_samples(shard_shape(kernel), dtype)[kernel]


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def judge(report, table, row, **ratios):
    """Enter ratios, each with its least value on a GPU, and xfail on those that a GPU missed."""
    report.add(table, row, **{name: ratio for name, (ratio, _) in ratios.items()})
    missed = [f"{name} < {least}" for name, (ratio, least) in ratios.items() if ratio < least]
    if GPU:
        report.add(table, row, missed=", ".join(missed))
        if missed:
            pytest.xfail(", ".join(missed))


def ceiling(kernel):
    if kernel.startswith("matmul"):
        return partial(F.linear, normal(*SHARDS["matmul"]), normal(HIDDEN, SHARDS["matmul"][1]))
    with backend.record() as launches:
        sample(kernel)()
    source = normal(sum(n.bytes_read + n.bytes_written for n in launches) // 2 // DTYPE.itemsize)
    return source.clone


@pytest.mark.parametrize(("kernel", "contender"), [(k, c) for k in KERNELS for c in CONTENDERS])
def test_kernel(measure, report, kernel, contender):
    call = ceiling(kernel) if contender == "ceiling" else sample(kernel)
    if contender == "twin":
        call = backend.twins()(call)
    times = measure("Kernel times", kernel, contender, call)
    if times.keys() >= {"triton", "twin", "ceiling"}:
        least = 0.9 if kernel.startswith("matmul") else 0.85
        judge(
            report, "Kernel times", kernel,
            share_of_ceiling=(times["ceiling"] / times["triton"], least),
            speedup_over_twin=(times["twin"] / times["triton"], 1.0),
        )  # fmt: skip


@pytest.mark.skipif(not GPU, reason="Liger's kernels need a GPU")
def test_loss_beside_liger(report, stopwatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    logits, (count, classes) = normal(*SHARDS["loss"]), SHARDS["loss"]
    targets = torch.randint(classes, (count,), device=DEVICE)
    weights = torch.full((count,), 1 / count, device=DEVICE)
    # Both overwrite the logits with their gradient in forward.
    ours = partial(loss.cross_entropy_, logits, targets, loss.Scoring(), weights)
    theirs = partial(liger.LigerCrossEntropyLoss(), logits.clone().requires_grad_(), targets)
    times = {"tshard": stopwatch.median(ours, ROUNDS), "Liger": stopwatch.median(theirs, ROUNDS)}
    report.add("Loss times", "cross_entropy", **{name: 1000 * t for name, t in times.items()})
    judge(report, "Loss times", "cross_entropy", speedup=(times["Liger"] / times["tshard"], 1.0))


def passes_of_move(mesh, library, name, cast):
    source, target, columns, *_ = MOVES[name]
    whole = normal(TOKENS, columns, dtype=torch.float32)
    local = whole.chunk(RANKS, source.dim)[-1].contiguous() if source.is_shard() else whole
    kind = tshard.ShardedTensor if library == "tshard" else dtensor.DTensor
    x = kind.from_local(local, mesh, [source], shape=whole.shape, stride=whole.stride())
    dtype = torch.bfloat16 if cast else None
    return local_passes(lambda: x.redistribute(mesh, [target], forward_dtype=dtype).to_local())


@pytest.mark.parametrize("cast", [False, True])
@pytest.mark.parametrize("name", MOVES)
def test_traffic(report, mesh, name, cast):
    whole, floor = 4 * TOKENS * MOVES[name][2], float(MOVES[name][3 + cast])
    ours, theirs = (passes_of_move(mesh, library, name, cast) for library in ("tshard", "DTensor"))
    summing = sum(p.nbytes for p in ours if p.name == "reduce") / whole
    copying = sum(p.nbytes for p in ours if p.name != "reduce") / whole
    report.add(
        "Local traffic", name + ", cast" * cast, floor=floor, tshard=copying, summing=summing,
        DTensor=sum(p.nbytes for p in theirs) / whole,
        tshard_passes=len(ours), DTensor_passes=len(theirs),
    )  # fmt: skip
    assert copying <= floor + 0.01 and len(ours) <= 2


@pytest.mark.parametrize("library", ["tshard", "DTensor"])
@pytest.mark.parametrize(
    ("name", "cast"), [(n, cast) for n in MOVES for cast in (False, True) if MOVES[n][3 + cast]]
)
def test_move(measure, report, mesh, name, cast, library):
    row, passes = name + ", cast" * cast, passes_of_move(mesh, library, name, cast)
    times = measure("Move times", row, library, in_turn(p.run for p in passes))
    if times.keys() >= {"tshard", "DTensor"}:
        least = 2.0 if cast or "uneven" in name else 0.0
        judge(report, "Move times", row, speedup=(times["DTensor"] / times["tshard"], least))


def dtensor_op(mesh, op):
    def place(local, placement, trained=False):
        return dtensor.DTensor.from_local(local, mesh, [placement]).requires_grad_(trained)

    shape, trained = shard_shape(OPS[op][0]), op.endswith("and backward")
    x = place(normal(*shape), Shard(0) if "embedding" in op else Shard(1), trained)

    def with_backward(out, *inputs):
        if trained:  # Any tensor of the right layout will do as the gradient.
            grads = torch.autograd.grad(out, inputs, out.detach())
            return grads[0].redistribute(mesh, x.placements)

    if op == "cross_entropy and backward":
        target = torch.randint(VOCABULARY, shape[:1], device=DEVICE)
        return loss_parallel()(lambda: with_backward(F.cross_entropy(x, target), x))
    if op.startswith("layer_norm"):
        affine = [place(normal(HIDDEN), Replicate(), trained) for _ in range(2)]
        return lambda: with_backward(F.layer_norm(x, (HIDDEN,), *affine), x, *affine)
    if op == "embedding and backward":
        indices = place(torch.randint(len(x), shape[:1], device=DEVICE), Replicate())
        return lambda: with_backward(F.embedding(indices, x).redistribute(mesh, [Replicate()]), x)
    if op == "matmul to S1":
        a = place(normal(2, shape[0] // 2, shape[1]), Shard(2))
        weight = place(normal(HIDDEN, shape[1]), Shard(1))
        return lambda: F.linear(a, weight).redistribute(mesh, [Shard(1)])
    return {
        "log_softmax": lambda: x.log_softmax(1),
        "softmax backward": lambda: torch.ops.aten._softmax_backward_data(x, x, 1, DTYPE),
        "uniform_": x.to_local().uniform_,
        "normal_": x.to_local().normal_,
        "dropout": lambda: torch.native_dropout(x.to_local(), 0.1, True),
    }[op]


@pytest.mark.parametrize("library", ["tshard", "DTensor"])
@pytest.mark.parametrize("op", OPS)
def test_op(measure, report, mesh, op, library):
    if library == "tshard":
        calls = [sample(kernel) for kernel in OPS[op]]
    else:
        calls = [p.run for p in local_passes(dtensor_op(mesh, op))]
    assert calls
    times = measure("Op times", op, library, in_turn(calls))
    if times.keys() >= {"tshard", "DTensor"}:
        report.add("Op times", op, speedup=times["DTensor"] / times["tshard"])


@pytest.mark.skipif(not backend.has_triton(), reason="Triton has no wheel for this platform")
@pytest.mark.parametrize("kernel", KERNELS)
def test_counts(report, kernel):
    call = sample(kernel, torch.bfloat16)
    with compile_targets.compile_for("sm_90") as binaries, backend.record() as launches:
        call()
    used = binaries[0].resources()
    report.add(
        "Compiled kernels", kernel, shard="{} x {}".format(*shard_shape(kernel)),
        launches=len(binaries), MB=sum(n.bytes_read + n.bytes_written for n in launches) / 1e6,
        registers=used.registers, spilled_bytes=used.spilled_bytes,
        load_bits=used.load_bits, store_bits=used.store_bits,
    )  # fmt: skip
    assert len(binaries) == 1 and used.spilled_bytes == 0


@pytest.mark.parametrize("kernel", KERNELS if COMPILE else [])
def test_compiled_twin(measure, kernel):
    """Last, because compiling takes long."""
    torch.compiler.reset()
    call = backend.twins()(torch.compile(sample(kernel), dynamic=False))
    assert measure("Kernel times", kernel, "compiled twin", call)["compiled twin"] > 0
