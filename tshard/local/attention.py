"""Fused attention on shards: the layouts that its kernels assume, and dropout.

The kernels draw their dropout masks by a shard's own indices. Each (sample, head) pair has a
stretch of the generator's stream. So a shard starts where the shards before it end, and then the
generator moves on as it would for the whole.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from tshard._torch import attention, cuda_graphs
from tshard.kernels.backend import is_capturing
from tshard.local.site import Function, Site, local
from tshard.propagation.call import map_leaves
from tshard.propagation.schemas import Op, signature_of

_BACK_ENDS = [f"_scaled_dot_product_{x}_attention" for x in ("cudnn", "efficient", "flash")]
_FLASH_WORDS = 32  # Of the stream, for each pair. The others take one word for each score.

_library = torch.library.Library("tshard", "FRAGMENT")


class _ShardGenerators(cuda_graphs.Listener):
    """Inside a CUDA graph a generator cannot skip, so there each shard draws from its own."""

    def __init__(self) -> None:
        self.generators: dict[tuple[int, int], torch.Generator] = {}  # By device and shard.
        self.used: dict[tuple[int, int], torch.Generator] = {}

    def begin(self, graph: torch.cuda.CUDAGraph | None) -> None:
        self.used = {}
        for generator in self.generators.values():
            assert graph is not None
            graph.register_generator_state(generator)

    def end(self) -> cuda_graphs.OnReplay | None:
        used = self.used

        def reseed() -> None:
            for device in {device for device, _ in used}:
                default = torch.cuda.default_generators[device]
                default.set_offset(default.get_offset() + 4)
            for (device, shard), generator in used.items():
                default = torch.cuda.default_generators[device]
                state = default.initial_seed(), default.get_offset(), shard
                generator.manual_seed(hash(state) % 2**63)

        return reseed if used else None

    @contextmanager
    def drawing(self, device: torch.device, shard: int, start: int, total: int) -> Iterator[None]:
        default, key = torch.cuda.default_generators[device.index], (device.index, shard)
        if is_capturing(device):
            if key not in self.generators:
                raise RuntimeError("run attention with dropout once before capturing it")
            self.used[key], state = self.generators[key], default.graphsafe_get_state()
            default.graphsafe_set_state(self.generators[key])
            try:
                yield
            finally:
                default.graphsafe_set_state(state)
            return
        if key not in self.generators:
            self.generators[key] = torch.Generator(device)
        offset = default.get_offset()
        default.set_offset(offset + start + -start % 4)
        try:
            yield
        finally:
            default.set_offset(offset + total + -total % 4)


_shard_generators = _ShardGenerators()
cuda_graphs.listen(_shard_generators)


def _define(op: Op) -> Op:
    """The op for one shard of several, as an op of its own that a graph can hold."""

    def fake(shard: int, before: int, pairs: int, *args: object, **kwargs: object) -> Any:
        return op(*args, **kwargs)

    def real(shard: int, before: int, pairs: int, *args: Any, **kwargs: Any) -> Any:
        query, key = args[:2]
        words = _FLASH_WORDS if "flash" in op.name() else query.shape[-2] * key.shape[-2]
        with _shard_generators.drawing(query.device, shard, before * words, pairs * words):
            if query.numel():
                return op(*args, **kwargs)
        on_meta = op(*map_leaves(lambda tensor: tensor.to("meta"), args, Tensor), **kwargs)
        return map_leaves(lambda t: torch.zeros_like(t, device=query.device), on_meta, Tensor)

    name = op.name().removeprefix("aten::_")
    signature = signature_of(op).replace("(", "(int shard, SymInt before, SymInt pairs, ", 1)
    _library.define(name + signature, tags=[torch.Tag.nondeterministic_seeded])
    _library.impl(name, real, "CUDA")
    torch.library.register_fake(f"tshard::{name}", fake, lib=_library)
    return getattr(torch.ops.tshard, name).default  # type: ignore[no-any-return]


_ON_A_SHARD = {op: _define(op) for op in (getattr(torch.ops.aten, n).default for n in _BACK_ENDS)}


@local(" ".join([*_BACK_ENDS, *(f"{name}_backward" for name in _BACK_ENDS)]), any_size=True)
def fused_attention(site: Site) -> Function | None:
    """An operand that moved arrives packed, which need not be how its kernel reads it."""
    call = site.call
    function = None if call.schema.name.endswith("backward") else _with_dropout(site)
    arrivals = {
        owner
        for owner, given, read in zip(call.owners, call.operands, site.inputs, strict=True)
        if given is not read
    }
    if not arrivals or site.is_empty:
        return function
    backend, names = getattr(SDPBackend, _back_end_of(call.schema.name)), call.schema.arguments

    def run(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False))
        if "attn_bias" in arrivals:
            given["attn_bias"] = attention.with_aligned_rows(given["attn_bias"])
        if "out" in given:
            given["out"] = attention.as_forward_left(backend, given["out"], given["query"])
        return (function or site.op)(*given.values(), **kwargs)

    return run


def _back_end_of(name: str) -> str:
    return name.removeprefix("_scaled_dot_product_").removesuffix("_backward").upper()


def _with_dropout(site: Site) -> Function | None:
    query = site.inputs[0]
    if not (site.call.dropout_p and query.shard_axes):
        return None
    peers = site.mesh.peers(site.here, query.shard_axes)
    shard = peers.index(site.here)
    held = [query.local_shape(peer)[:2] for peer in peers[:shard]]
    before, example = (
        sum(samples * heads for samples, heads in held),
        query.shape[0] * query.shape[1],
    )
    samples, heads, *_ = site.whole_shape(query)
    counts = shard, before * samples * heads // example, samples * heads
    return lambda *args, **kwargs: _ON_A_SHARD[site.call.op](*counts, *args, **kwargs)
