"""Seconds for an op and for a reshard. Nothing overlaps, so a step takes their sum."""

from __future__ import annotations

import math
from typing import NamedTuple

from tshard.propagation.call import Call
from tshard.propagation.graph.graph import Operation
from tshard.propagation.spec import Coordinate, Spec
from tshard.propagation.strategies import Strategy
from tshard.propagation.transfers import detour, transfer_cost


class Device(NamedTuple):
    half_flops: float  # Per second, in 16-bit floats.
    full_flops: float
    bandwidth: float  # Bytes per second to and from its own memory.
    launch: float  # Seconds to start a kernel.


# Round figures: about two thirds of an H100's data sheet, and one server core.
_GPU = Device(half_flops=650e12, full_flops=45e12, bandwidth=2.5e12, launch=2e-6)
_CPU = Device(half_flops=50e9, full_flops=50e9, bandwidth=10e9, launch=5e-6)

_PRODUCTS = ("_int_mm", "addbmm", "addmm", "addmv", "baddbmm", "bmm", "mm", "mv")

# Numbers per row, where they are not two.
_STATISTICS = {
    **dict.fromkeys(
        ("_fused_rms_norm", "native_layer_norm", "std", "std_mean", "var", "var_mean"), 3
    ),
}


def _device(spec: Spec) -> Device:
    return _CPU if spec.mesh.device_type == "cpu" else _GPU


def compute_seconds(flops: float, operand: Spec) -> float:
    device = _device(operand)
    return flops / (device.half_flops if operand.dtype.itemsize <= 2 else device.full_flops)


def route(source: Spec, target: Spec) -> list[tuple[Spec, Spec]]:
    """The transfers between two layouts."""
    if source.placements == target.placements:
        return []
    target = source.with_placements(target.placements)
    halfway = detour(source, target)
    return [(source, halfway), (halfway, target)] if halfway else [(source, target)]


def reshard_seconds(source: Spec, target: Spec) -> float:
    """Communication, and writing the new shard."""
    device = _device(source)
    return sum(
        transfer_cost(start, stop) + device.launch + stop.largest_shard_bytes / device.bandwidth
        for start, stop in route(source, target)
    )


def op_seconds(operation: Operation, strategy: Strategy) -> float:
    """Arithmetic, memory traffic and any exchange of statistics, on the busiest rank."""
    if operation.is_view:
        return 0.0
    device, call = _device(strategy.output_specs[0]), operation.call
    read = [spec for i, spec in enumerate(strategy.input_specs) if i not in operation.rule.unread]
    written = sum(spec.largest_shard_bytes for spec in strategy.output_specs)
    traffic = [spec.largest_shard_bytes for spec in read]
    if call and call.schema.name == "embedding":  # It reads only the rows that it returns.
        traffic[0] = written
    seconds = device.launch + (written + sum(traffic)) / device.bandwidth
    if call and (flops := count_flops(call)):
        seconds += compute_seconds(flops * _share(operation, strategy), read[0])
    mesh = strategy.output_specs[0].mesh
    if size := statistics_bytes(operation, strategy, (0,) * mesh.ndim):
        seconds += mesh.link(strategy.exchange_axes).seconds(size, "all_gather")
    return seconds


def statistics_bytes(operation: Operation, strategy: Strategy, here: Coordinate) -> int:
    """What a rank sends when the op gathers row statistics, as the ops in `tshard.local` do."""
    call, rule = operation.call, operation.rule
    if call is None or not strategy.exchange_axes:
        return 0
    name, source = call.schema.name, strategy.input_specs[0]
    along = {place.dim for factor, place in rule.places[0].items() if factor in rule.exchanged}
    rows = math.prod(n for dim, n in enumerate(source.local_shape(here)) if dim not in along)
    if name == "nll_loss_forward":
        rows = 1
    elif name.endswith("norm_backward") and not call.output_mask[0]:
        rows = 0
    if name in ("argmax", "argmin", "max", "min", "topk"):  # Candidates, with their indices.
        size = int(call.get("k", 1)) * (source.dtype.itemsize + 8)
    else:
        numbers = _STATISTICS.get(name, 1 if name.endswith("_backward_data") else 2)
        size = numbers * max(source.dtype.itemsize, 4)  # Statistics are at least fp32.
    return rows * size * (source.mesh.count(strategy.exchange_axes) - 1)


def has_flops(call: Call) -> bool:
    name = call.schema.name
    others = "_grouped_mm", "convolution", "convolution_backward"
    return name in (*_PRODUCTS, *others) or (
        name.startswith("_scaled_dot") and "key" in call.owners
    )


def count_flops(call: Call) -> int:
    """For the whole op. Ops that memory traffic bounds count as none."""
    name = call.schema.name
    if name in _PRODUCTS:
        left, right = call.operands[-2:]
        return 2 * left.numel * (right.shape[-1] if right.ndim > 1 else 1)
    if name == "_grouped_mm":
        return 2 * call.operands[0].numel * call.operands[1].shape[-1]
    if name in ("convolution", "convolution_backward"):
        result = call.get("grad_output") or call.results[0]
        places = (call.input if call.transposed else result).numel
        passes = sum(call.get("output_mask", [True])[:2])
        return int(2 * passes * places * math.prod(call.weight.shape[1:]))
    if name.startswith("_scaled_dot_product_"):
        # Products as large as the scores, at two flops a term. A causal mask skips half of the
        # terms.
        products = 5 if name.endswith("_backward") else 2
        return int(products * call.query.numel * call.key.shape[-2] * (1 if call.is_causal else 2))
    return 0


def _share(operation: Operation, strategy: Strategy) -> float:
    """The part of the work that falls to the busiest rank."""
    share = 1.0
    specs = (*strategy.input_specs, *strategy.output_specs)
    for factor in sorted({choice.factor for choice in strategy.choices if choice.factor}):
        spec = next(
            s for s, places in zip(specs, operation.rule.places, strict=True) if factor in places
        )
        others = [axis for axis, choice in enumerate(strategy.choices) if choice.factor != factor]
        share *= spec.replicated(others).largest_shard_bytes / max(spec.nbytes, 1)
    return share
