"""Expert parallel, for the modules behind transformers' experts interface.

Their own code sorts all tokens together, so on sharded tensors it would gather them. Here it runs
on a stand-in that has this rank's experts. Along each mesh axis:

    tokens sharded, experts replicated:   a rank runs its own tokens
    tokens replicated, experts sharded:   a rank runs the tokens of its experts, which gives a term
    both sharded:                         tokens go to their experts by all-to-all, and come back
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tshard._torch import autograd, dynamo
from tshard._torch.state_dicts import parameter_table
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Axes, Mesh, common_mesh, mesh_in
from tshard.core.redistribution import join, on_mesh, redistribute, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels.backend import is_capturing
from tshard.kernels.boxes import Span, global_indices
from tshard.parallel.expert.token_dispatch import places_of, route
from tshard.parallel.fsdp.all_gather import shared_spec
from tshard.propagation.placements import REPLICATE, SUM, Layout, Placement
from tshard.propagation.policy import is_batch
from tshard.propagation.spec import Spec, packed

_MARKS = "num_experts", "has_gate", "_apply_gate"


def _has_experts(module: nn.Module) -> bool:
    return all(hasattr(module, mark) for mark in _MARKS) and bool(_weights(module))


def _weights(module: Any) -> dict[str, Tensor]:
    """All of its parameters, if each has a slice for every expert."""
    own = dict(module.named_parameters())
    by_expert = all("." not in n and w.shape[:1] == (module.num_experts,) for n, w in own.items())
    return own if by_expert else {}


def route_experts(model: nn.Module, planned: Mapping[str, Layout], gathered: Axes) -> None:
    """Experts that the plan itself spreads along the `gathered` axes stay where they are."""
    for prefix, module in model.named_modules():
        if not _has_experts(module):
            continue
        vars(module).setdefault("forward", partial(_forward, module))
        layouts = [planned[f"{prefix}.{name}".lstrip(".")] for name in _weights(module)]
        (first, *others) = ([p if p.is_shard(0) else None for p in each] for each in layouts)
        spread = [axis for axis, placement in enumerate(first) if placement]
        kept = tuple(axis for axis in spread if axis in gathered)
        is_alike = all(other == first for other in others) and tuple(spread[: len(kept)]) == kept
        for weight in _weights(module).values():
            if isinstance(weight, ShardedTensor):
                weight._kept_axes = kept if is_alike else ()


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> object:
    if torch.compiler.is_compiling() and not (_must_route(module) or dynamo.may_break_graph()):
        return type(module).forward(module, *args, **kwargs)
    tensors = [*args, *kwargs.values(), *parameter_table(module).values()]
    if _must_route(module) or any(_has_cut_rows(tensor) for tensor in tensors):
        return _divided(module, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _must_route(module: nn.Module) -> bool:
    return any(shared_spec(weight) is not None for weight in parameter_table(module).values())


def _has_cut_rows(tensor: object) -> bool:
    return isinstance(tensor, ShardedTensor) and any(p.is_shard(0) for p in tensor.placements)


def _divided(module: Any, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Any:
    named = dict(zip(("index", "weights"), args, strict=False))
    named |= {"weights" if t.is_floating_point() else "index": t for t in kwargs.values()}
    weights = {name: w for name, w in parameter_table(module).items() if w is not None}
    routed = hidden_states, named["index"], named["weights"]
    home = shared_spec(next(iter(weights.values()))) if weights else None
    sharded = [t for t in (*routed, *weights.values()) if isinstance(t, ShardedTensor)]
    meshes = [mesh_in(spec_of(tensor)) for tensor in sharded]
    mesh = (mesh_in(home).inner() if home else common_mesh(meshes)) if meshes else None
    is_regular = mesh is not None and mesh.coordinate is not None and not mesh.local_axes
    if not home and not (is_regular and _weights(module) and not autograd.is_transforming()):
        return type(module).forward(module, hidden_states, *args, **kwargs)
    if mesh is None:
        assert home is not None
        return _Share(module, weights, home, mesh_in(home).local_axes).run(*routed)
    return _on_shards(module, mesh, [_on(mesh, t) for t in routed], weights, home)


def _on(mesh: Mesh, tensor: Tensor) -> ShardedTensor:
    found = on_mesh(tensor, mesh)
    if spec_of(found).mesh is mesh:
        return found
    its = mesh_in(spec_of(found))
    own = dict(zip(its.axes_within(mesh) or (), found.placements, strict=True))
    return redistribute(found, mesh, [own.get(axis, REPLICATE) for axis in mesh.axes])


def _shard(tensor: ShardedTensor, layout: list[Placement], divided: set[int]) -> Tensor:
    """Along the `divided` axes ranks do different work, so shared gradients are sums."""
    terms = [SUM if a in divided and p is REPLICATE else p for a, p in enumerate(layout)]
    return to_local(redistribute(tensor, None, layout), terms)


def _on_shards(
    module: Any,
    mesh: Mesh,
    routed: list[ShardedTensor],
    given: Mapping[str, Tensor],
    home: Spec | None,
) -> Tensor:
    weights = {name: _on(mesh, weight) for name, weight in given.items()}
    tokens, lead = spec_of(routed[0]), spec_of(next(iter(weights.values())))
    expert_axes = {*lead.axes_of(0)}
    inside = {axis for w in weights.values() for axis in spec_of(w).shard_axes} - expert_axes
    token_axes = {a for a in tokens.axes_of(0) if a not in inside or is_batch(tokens, a)}
    if is_capturing(routed[0].device):  # The host cannot wait for counts, so no token may travel.
        token_axes -= expert_axes
    divided, inside = expert_axes | token_axes, inside - token_axes
    rows = [tokens.placements[a] if a in token_axes else REPLICATE for a in mesh.axes]
    own = {}
    for name, weight in weights.items():
        layout = [
            lead.placements[a] if a in expert_axes else p if a in inside else REPLICATE
            for a, p in enumerate(weight.placements)
        ]
        own[name] = _shard(weight, layout, divided)
        if any(layout[axis] is not REPLICATE for axis in inside):  # It is tensor parallel too.
            inner = mesh.with_local_axes(tuple(sorted(divided)))
            shape = len(own[name]), *weight.shape[1:]
            kept = [layout[axis] for axis in inner.inner_axes]
            own[name] = join(own[name], Spec(inner.inner(), shape, kept, weight.dtype))
    travelled = tuple(sorted(expert_axes & token_axes))
    if home is not None:
        outer = mesh_in(home)
        travelled = tuple(sorted((*outer.local_axes, *(outer.inner_axes[a] for a in travelled))))
    share = _Share(module, own, home or lead, travelled)
    result = share.run(*(_shard(tensor, rows, divided) for tensor in routed))
    terms = [SUM if a in expert_axes - token_axes else p for a, p in enumerate(rows)]
    return join(result, packed(Spec(mesh, tokens.shape, terms, result.dtype)))


class _Share:
    """This rank's experts. `spec` says who holds which, and tokens may travel along `axes`."""

    def __init__(self, module: Any, weights: Mapping[str, Tensor], spec: Spec, axes: Axes) -> None:
        self._spec, self._mesh, self._weights = spec, mesh_in(spec), weights
        self._axes = tuple(axis for axis in axes if axis in spec.axes_of(0))
        self._module = copy.copy(module)
        vars(self._module).update(
            _parameters=weights, num_experts=len(next(iter(weights.values())))
        )

    def run(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        spec, mesh = self._spec, self._mesh
        if not spec.axes_of(0):
            return self._call(tokens, choices, weights)
        assert mesh.coordinate is not None
        spans = [spec.spans(0, peer) for peer in mesh.peers(mesh.coordinate, self._axes)]
        held = [global_indices([Span(*span) for span in own], tokens.device) for own in spans]
        places, width = places_of(choices, held, spec.shape[0])
        if is_capturing(tokens.device):
            if self._axes or not hasattr(self._module, "_is_expert_parallel"):
                raise RuntimeError(
                    f"experts in {spec} cannot run in a CUDA graph: the host must wait for the "
                    "number of each one's tokens. Replicate them, or capture the other layers"
                )
            self._module._is_expert_parallel = True  # It then skips the place after the last.
            return self._call(tokens, places.clamp(max=len(held[0])), weights * (places < width))
        has_values = not (mesh.is_fake or tokens.is_meta)
        expected = None if has_values else choices.numel() // (width * mesh.count(spec.axes_of(0)))
        channel = Channel(mesh, self._axes, "sending tokens to their experts")
        averaged = mesh.count([axis for axis in self._axes if axis in mesh.local_axes])

        def each(rows: Tensor, chosen: Tensor) -> Tensor:
            return self._call(rows, chosen.unsqueeze(1), rows.new_ones(len(rows), 1))

        return route(channel, tokens, places, weights, width, each, expected, averaged)

    def _call(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        if len(tokens) and self._module.num_experts:
            result = type(self._module).forward(self._module, tokens, choices, weights)
            return result.full_tensor() if isinstance(result, ShardedTensor) else result
        # Backward must still reach all that it reaches on the other ranks.
        shards = [
            to_local(w) if isinstance(w, ShardedTensor) else w for w in self._weights.values()
        ]
        nothing = sum(tensor[:0].sum() for tensor in (tokens, weights, *shards))
        return (torch.zeros_like(tokens) + nothing).to(tokens.dtype)


dynamo.keep_from_dynamo(_divided)
