"""Expert parallel, for the modules behind transformers' experts interface.

Their own code sorts all tokens together, so on sharded tensors it would gather them. Here it runs
with only this rank's experts in view. Along each mesh axis:

    tokens sharded, experts replicated:   a rank runs its own tokens
    tokens replicated, experts sharded:   a rank runs the tokens of its experts, which gives a term
    both sharded:                         tokens go to their experts by all-to-all, and come back
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tshard._torch import autograd, dynamo
from tshard._torch.state_dicts import parameter_table
from tshard.comm.collectives import Channel
from tshard.comm.mesh import Axes, Mesh, common_mesh, mesh_in
from tshard.core.redistribution import join, on_whole_mesh, redistribute, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels.backend import is_capturing
from tshard.kernels.boxes import Span, global_indices
from tshard.parallel.expert.token_dispatch import places_of, route
from tshard.parallel.fsdp.all_gather import shared_spec
from tshard.parallel.hooks import ModelHooks
from tshard.propagation.call import leaves
from tshard.propagation.placements import REPLICATE, SUM, Layout, Placement
from tshard.propagation.policy import is_batch
from tshard.propagation.spec import Spec, packed

_MARKS = "num_experts", "has_gate", "_apply_gate"


def _has_experts(module: nn.Module) -> bool:
    return all(hasattr(module, mark) for mark in _MARKS) and bool(_weights(module))


def _weights(module: Any) -> dict[str, Tensor]:
    """All of its parameters, if each has a slice for every expert."""
    own = dict(module.named_parameters())
    count = getattr(module, "num_experts", None) or max(map(len, own.values()), default=0)
    by_expert = all("." not in n and w.shape[:1] == (count,) for n, w in own.items())
    return own if by_expert else {}


def expert_axes_in(
    model: nn.Module, planned: Mapping[str, Layout], gathered: Axes, users: list[nn.Module]
) -> dict[Tensor, Axes]:
    """For each weight of experts, the `gathered` axes along which the plan itself spreads them.

    Along those the experts stay where they are, and tokens travel. `users` has their own experts.
    """
    found: dict[Tensor, Axes] = {}
    for prefix, module in model.named_modules():
        if not (module in users or _has_experts(module)):
            continue
        layouts = [planned[f"{prefix}.{name}".lstrip(".")] for name in _weights(module)]
        first, *others = ([p if p.is_shard(0) else None for p in each] for each in layouts)
        spread = [axis for axis, placement in enumerate(first) if placement]
        kept = tuple(axis for axis in spread if axis in gathered)
        # All weights must hold the same experts, and a gather may only join neighbouring ones.
        is_alike = all(other == first for other in others) and tuple(spread[: len(kept)]) == kept
        found |= dict.fromkeys(_weights(module).values(), kept if is_alike else ())
    return found


def route_experts(hooks: ModelHooks, model: nn.Module) -> None:
    for module in filter(_has_experts, model.modules()):
        hooks.set(module, "forward", partial(_forward, module, vars(module).get("forward")))


# What `forward` was on the instance, if a hook of accelerate's or a profiler had been put there.
OwnForward = Callable[..., Any] | None


def usual(module: nn.Module, own: OwnForward, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)


def _forward(module: nn.Module, own: OwnForward, *args: Any, **kwargs: Any) -> object:
    if torch.compiler.is_compiling() and not (_must_route(module) or dynamo.may_break_graph()):
        return usual(module, own, *args, **kwargs)
    tensors = [*args, *kwargs.values(), *parameter_table(module).values()]
    if _must_route(module) or any(_has_cut_rows(tensor) for tensor in tensors):
        return expert_parallel(module, own, *args, **kwargs)
    return usual(module, own, *args, **kwargs)


def _must_route(module: nn.Module) -> bool:
    return any(shared_spec(weight) is not None for weight in parameter_table(module).values())


def _has_cut_rows(tensor: object) -> bool:
    return isinstance(tensor, ShardedTensor) and any(p.is_shard(0) for p in tensor.placements)


def expert_parallel(
    module: Any, own: OwnForward, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor
) -> Any:
    """The call has tokens [T, D], the experts that each chose [T, k], and their weights [T, k]."""
    named = dict(zip(("index", "weights"), args, strict=False))
    named |= {"weights" if t.is_floating_point() else "index": t for t in kwargs.values()}
    routed = hidden_states, named["index"], named["weights"]
    weights = {name: w for name, w in parameter_table(module).items() if w is not None}
    # Under `local_batch`: who holds which experts among the ranks that have other batches.
    shared = shared_spec(next(iter(weights.values()))) if weights else None
    meshes = [mesh_in(spec_of(t)) for t in leaves((routed, weights), ShardedTensor)]
    mesh = (mesh_in(shared).inner() if shared else common_mesh(meshes)) if meshes else None
    is_regular = mesh is not None and mesh.coordinate is not None and not mesh.local_axes
    if not shared and not (is_regular and _weights(module) and not autograd.is_transforming()):
        return usual(module, own, hidden_states, *args, **kwargs)
    if mesh is None:
        assert shared is not None
        return LocalExperts(module, own, weights, shared, mesh_in(shared).local_axes).run(*routed)
    return _on_shards(module, own, mesh, [on_whole_mesh(t, mesh) for t in routed], weights, shared)


def _shard(tensor: ShardedTensor, layout: list[Placement], divided: set[int]) -> Tensor:
    """Along the `divided` axes ranks do different work, so shared gradients are sums."""
    terms = [SUM if a in divided and p is REPLICATE else p for a, p in enumerate(layout)]
    return to_local(redistribute(tensor, None, layout), terms)


def _on_shards(
    module: Any,
    own_forward: OwnForward,
    mesh: Mesh,
    routed: list[ShardedTensor],
    given: Mapping[str, Tensor],
    shared: Spec | None,
) -> Tensor:
    weights = {name: on_whole_mesh(weight, mesh) for name, weight in given.items()}
    tokens, lead = spec_of(routed[0]), spec_of(next(iter(weights.values())))
    expert_axes = {*lead.axes_of(0)}
    # Axes that split each expert's matrices, as tensor parallel does.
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
    dispatch_axes = tuple(sorted(expert_axes & token_axes))
    if shared is not None:
        outer = mesh_in(shared)
        dispatch_axes = tuple(
            sorted((*outer.local_axes, *(outer.inner_axes[a] for a in dispatch_axes)))
        )
    experts = LocalExperts(module, own_forward, own, shared or lead, dispatch_axes)
    result = experts.run(*(_shard(tensor, rows, divided) for tensor in routed))
    terms = [SUM if a in expert_axes - token_axes else p for a, p in enumerate(rows)]
    return join(result, packed(Spec(mesh, tokens.shape, terms, result.dtype)))


class LocalExperts:
    """This rank's experts. `spec` says who holds which, and tokens may travel along `axes`."""

    def __init__(
        self, module: Any, own: OwnForward, weights: Mapping[str, Tensor], spec: Spec, axes: Axes
    ) -> None:
        self._module, self._own_forward, self._weights = module, own, weights
        self._spec, self._mesh = spec, mesh_in(spec)
        self._axes = tuple(axis for axis in axes if axis in spec.axes_of(0))
        # While it runs, the module has these attributes, and so sees only this rank's experts.
        self._as_local: dict[str, object] = {
            "_parameters": weights,
            "num_experts": len(next(iter(weights.values()))),
        }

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
            self._as_local["_is_expert_parallel"] = True  # It then skips the place after the last.
            return self._call(tokens, places.clamp(max=len(held[0])), weights * (places < width))
        # A dry run has no routing to go by, so it takes the tokens to be spread evenly.
        has_values = not (mesh.is_fake or tokens.is_meta)
        expected = None if has_values else choices.numel() // (width * mesh.count(spec.axes_of(0)))
        channel = Channel(mesh, self._axes, "sending tokens to their experts")
        averaged = mesh.count([axis for axis in self._axes if axis in mesh.local_axes])

        def each(rows: Tensor, chosen: Tensor) -> Tensor:
            return self._call(rows, chosen.unsqueeze(1), rows.new_ones(len(rows), 1))

        return route(channel, tokens, places, weights, width, each, expected, averaged)

    def _call(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        if len(tokens) and self._as_local["num_experts"]:
            with _attributes(self._module, self._as_local):
                result = usual(self._module, self._own_forward, tokens, choices, weights)
            return result.full_tensor() if isinstance(result, ShardedTensor) else result
        # Backward must still reach all that it reaches on the other ranks.
        shards = [
            to_local(w) if isinstance(w, ShardedTensor) else w for w in self._weights.values()
        ]
        nothing = sum(tensor[:0].sum() for tensor in (tokens, weights, *shards))
        return (torch.zeros_like(tokens) + nothing).to(tokens.dtype)


@contextmanager
def _attributes(module: nn.Module, changes: Mapping[str, object]) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name] for name in changes if name in own}
    own.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del own[name]
        own.update(before)


dynamo.keep_from_dynamo(expert_parallel)
