"""A tiny training step of each technique, beside the same step on one device.

`tshard doctor --full` and tests/gpu both run these. They use only the public API, as a job does.
Each returns its tensors unjudged, so a rank that finds a mismatch has already run every collective
and leaves no other rank waiting.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, sdpa_kernel

import tshard
from tshard.tools.tiny_models import EXPERT_PLAN, TENSOR_PLAN, VOCABULARY, LanguageModel

Pairs = dict[str, tuple[Tensor, Tensor]]  # By name: the sharded run's tensor, and one device's.

# The largest error allowed, as a share of a tensor's largest value. The first leaves room for TF32,
# which some containers turn on.
_FLOAT32_ERROR, _16_BIT_ERROR = 5e-3, 5e-2
_STEPS, _WARM_UP_STEPS, _TOKENS_PER_RANK = 2, 3, 32


class Technique(NamedTuple):
    name: str
    step: Callable[[DeviceMesh], Pairs]
    tolerance: float = _FLOAT32_ERROR
    needs_gpu: bool = False
    gpu_only_part: str = ""  # What a run on the CPU leaves out.

    def check(self, mesh: DeviceMesh) -> float:
        """The largest error, as a share of its tensor's largest value. Raises on a mismatch."""
        errors = []
        for name, pair in self.step(mesh).items():
            found, expected = (tensor.detach().cpu().float() for tensor in pair)
            scale = max(expected.abs().max().item(), torch.finfo().tiny)
            try:
                torch.testing.assert_close(found, expected, rtol=0, atol=self.tolerance * scale)
            except AssertionError as error:
                raise AssertionError(f"{name} differs from one device's. {error}") from None
            errors.append((found - expected).abs().max().item() / scale)
        return max(errors)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, tshard.ShardedTensor) else tensor


def _half_dtype(mesh: DeviceMesh) -> torch.dtype:
    is_old_gpu = mesh.device_type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    return torch.float16 if is_old_gpu else torch.bfloat16


def _models(
    mesh: DeviceMesh, plan: dict[str, Any], experts: int = 0, **options: Any
) -> tuple[nn.Module, nn.Module]:
    """A sharded model, and its plain copy."""
    torch.manual_seed(0)
    single = LanguageModel(experts).to(mesh.device_type)
    return tshard.shard_module(copy.deepcopy(single), mesh, plan, **options), single


def _batch(mesh: DeviceMesh, step: int) -> Tensor:
    """A row of tokens and a row of targets, the same on every rank."""
    shape = 2, _TOKENS_PER_RANK * mesh.size()
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, shape, generator=generator).to(mesh.device_type)


def _trainer(model: nn.Module, forward: Any = None) -> Callable[[Tensor], Tensor]:
    """A function that takes one optimizer step on a batch, and returns the loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step(batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = (model if forward is None else forward)(batch[0], batch[1])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _weights_and_gradients(sharded: nn.Module, single: nn.Module) -> Pairs:
    pairs = {}
    for name, expected in single.named_parameters():
        found = sharded.get_parameter(name)
        assert found.grad is not None and expected.grad is not None, f"{name} has no gradient"
        pairs[f"the gradient of {name}"] = _whole(found.grad), expected.grad
        pairs[name] = _whole(found.detach()), expected
    return pairs


def _data_parallel(
    mesh: DeviceMesh, plan: dict[str, Any] | None = None, experts: int = 0, **options: Any
) -> Pairs:
    """Each rank trains on its own part of the batch."""
    sharded, single = _models(mesh, plan or {}, experts, local_batch=0, **options)
    train_sharded, train_single = _trainer(sharded), _trainer(single)
    for step in range(_STEPS):
        batch = _batch(mesh, step)
        train_sharded(batch.chunk(mesh.size(), 1)[mesh.get_local_rank()])
        train_single(batch)
    return _weights_and_gradients(sharded, single)


def _mixed_precision(mesh: DeviceMesh) -> Pairs:
    return _data_parallel(mesh, fully_shard=0, param_dtype=_half_dtype(mesh))


def _expert_parallel(mesh: DeviceMesh) -> Pairs:
    return _data_parallel(mesh, EXPERT_PLAN, experts=2 * mesh.size())


def _tensor_parallel(mesh: DeviceMesh, compiled: bool = False) -> Pairs:
    sharded, single = _models(mesh, TENSOR_PLAN)
    forward = None
    if compiled:
        # On the CPU Inductor needs a C++ compiler, and tells nothing about a GPU.
        options: dict[str, Any] = {"backend": "aot_eager"} if mesh.device_type == "cpu" else {}
        forward = torch.compile(sharded, fullgraph=True, **options)
    train_sharded, train_single = _trainer(sharded, forward), _trainer(single)
    losses = {}
    for step in range(_STEPS):
        batch = _batch(mesh, step)
        losses[f"the loss of step {step}"] = _whole(train_sharded(batch)), train_single(batch)
    return losses | _weights_and_gradients(sharded, single)


def capture(step: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A CUDA graph of the step, and the step's result. It runs the step three times first."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_STEPS):
            step()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


def _captured(mesh: DeviceMesh) -> Pairs:
    """A tensor parallel step in a CUDA graph, replayed on new batches."""
    sharded, single = _models(mesh, TENSOR_PLAN)
    train_sharded, train_single = _trainer(sharded), _trainer(single)
    batch, losses = _batch(mesh, 0), {}
    graph, loss = capture(lambda: train_sharded(batch))
    for _ in range(_WARM_UP_STEPS):
        train_single(batch)
    for step in range(1, 1 + _STEPS):
        batch.copy_(_batch(mesh, step))
        graph.replay()
        losses[f"the loss of replay {step}"] = _whole(loss).clone(), train_single(batch)
    pairs = losses | _weights_and_gradients(sharded, single)
    torch.cuda.synchronize()
    graph.reset()  # NCCL cannot shut down while a graph holds its collectives.
    return pairs


def _attend(operands: Sequence[Tensor], **options: Any) -> list[Tensor]:
    """Attention's result, and the gradients of its query, key and value."""
    query, key, value = leaves = [tensor.detach().requires_grad_() for tensor in operands]
    result = F.scaled_dot_product_attention(query, key, value, **options)
    return [result.detach(), *torch.autograd.grad(result.float().sin().sum(), leaves)]


def _context_parallel(mesh: DeviceMesh, all_gathers: bool) -> Pairs:
    """Attention in 16 bits on tensors that are sharded by position, against fp32 on one device."""
    # The cost model picks the method. With free links it picks the one that divides the work best:
    # Ulysses if the heads split evenly and the positions do not, and else the chunked
    # all-gather.
    free = tshard.Link(latency=1e-30, bandwidth=1e30)
    tshard.set_profile(mesh, tshard.CostProfile(free, free))
    ranks, device = mesh.size(), mesh.device_type
    heads, length = ranks + 1 if all_gathers else ranks, 64 * ranks - 1
    values = torch.randn(3, 2, heads, length, 64, generator=torch.Generator().manual_seed(0))
    plain = list(values.to(device, _half_dtype(mesh)))
    by_position = [tshard.distribute_tensor(each, mesh, [tshard.Shard(2)]) for each in plain]

    is_text = torch.arange(length, device=device).view(1, 1, 1, -1) < 2 * length // 3
    masks: dict[str, dict[str, Any]] = {
        "causal": {"is_causal": True},
        "padded": {"attn_mask": is_text},
    }
    kernels: dict[str, Callable[[], Any]] = {"default": nullcontext}
    if device == "cuda":  # Its backward assumes more of its operands' strides than the others do.
        efficient = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        kernels["memory-efficient"] = partial(sdpa_kernel, efficient, set_priority=True)

    pairs, reasons = {}, set()
    for mask, options in masks.items():
        expected = _attend([each.float() for each in plain], **options)
        for kernel, choose_kernel in kernels.items():
            with choose_kernel(), tshard.explain() as report:
                found = _attend(by_position, **options)
            reasons |= {entry.reason for entry in report.collectives}
            for part, ours, theirs in zip(
                ["result", "dQ", "dK", "dV"], found, expected, strict=True
            ):
                pairs[f"{mask} attention's {part} with the {kernel} kernel"] = _whole(ours), theirs
    # Only the chunked all-gather has these words in the reason for its collectives.
    if ranks > 1 and all_gathers != any("keys and values" in reason for reason in reasons):
        raise RuntimeError(f"attention took another method than this step checks: {reasons}")
    return pairs


TECHNIQUES = [
    Technique("data parallel (DDP)", _data_parallel),
    Technique("fully sharded (FSDP)", partial(_data_parallel, fully_shard=0)),
    Technique("fully sharded, 16 bits", _mixed_precision, _16_BIT_ERROR),
    Technique("tensor parallel", _tensor_parallel),
    Technique("expert parallel (MoE)", _expert_parallel),
    Technique(
        "offload",
        partial(_data_parallel, fully_shard=0, offload=True),
        gpu_only_part="offload's streams",
    ),
    Technique(
        "compiled", partial(_tensor_parallel, compiled=True), gpu_only_part="compiled by Inductor"
    ),
    Technique("captured (CUDA graph)", _captured, needs_gpu=True),
    # These come last, because the cost profile that they set stays on the mesh.
    Technique(
        "context parallel (Ulysses)", partial(_context_parallel, all_gathers=False), _16_BIT_ERROR
    ),
    Technique(
        "context parallel (all-gather)", partial(_context_parallel, all_gathers=True), _16_BIT_ERROR
    ),
]
