"""A group's all-gather: from shards of shape [N/n, K] to weights that a module can use, [N, K].

All of a group's parameters share one collective. The pack also casts them to `param_dtype`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from tshard.comm.mesh import Axes, Lane, mesh_in
from tshard.core.dispatch.local_batch import inner_spec, is_sharded_inside
from tshard.core.tensor import ShardedTensor, value_of, wrap
from tshard.core.value import Value
from tshard.parallel.fsdp import cpu_offload
from tshard.parallel.fsdp.extensions import Narrowed
from tshard.parallel.fsdp.options import Options
from tshard.propagation.spec import Spec, packed
from tshard.transfer.eager import Flight, transfer_of


def gathered_spec(parameter: ShardedTensor, options: Options) -> Spec:
    own, settings = parameter._value.spec, parameter._settings
    return _gathered(own, options.gathered_axes, settings.expert_axes, settings.param_dtype)


@lru_cache(maxsize=4096)
def _gathered(own: Spec, axes: Axes, expert_axes: Axes, dtype: torch.dtype | None) -> Spec:
    spec = packed(own.replicated([axis for axis in axes if axis not in expert_axes]))
    return spec.replace(dtype=dtype) if dtype and own.dtype.is_floating_point else spec


def _versions(parameters: Sequence[ShardedTensor]) -> list[tuple[Value, int]]:
    return [(p._value, (p._value.root or p._value).version) for p in parameters]


class AllGather:
    """Starts when it is made. `wait()` gives this rank's part of each gathered weight."""

    def __init__(self, parameters: Sequence[ShardedTensor], options: Options) -> None:
        values = [value_of(parameter) for parameter in parameters]
        self._versions = _versions(parameters)
        self.specs = [gathered_spec(parameter, options) for parameter in parameters]
        self.wait: Callable[[], list[Tensor]] = list
        self.narrowed: dict[int, Narrowed] = {}  # By index: those that travel in their own way.
        if not values:
            return
        shards = [value.local for value in values]
        moves = [*zip([value.spec for value in values], self.specs, strict=True)]
        for index, parameter in enumerate(parameters):
            if parameter._settings.extension and _may_extend(parameter, *moves[index], options):
                before = parameter._settings.extension.before
                shards[index], self.narrowed[index] = before(shards[index], *moves[index])
                own, whole = (packed(s.replace(dtype=shards[index].dtype)) for s in moves[index])
                moves[index] = own, whole
        transfer = transfer_of(*moves)

        def start(shards: list[Tensor]) -> Flight:
            return Flight(transfer, shards, "gathering a block's parameters", Lane.WEIGHTS)

        if cpu_offload.is_on_host(parameters[0]):
            copier = cpu_offload.copier_of(mesh_in(self.specs[0]).device)
            self.wait = copier.upload_and(lambda uploaded: start(uploaded).finish(), shards)
        else:
            self.wait = start(shards).finish

    def is_of(self, parameters: Sequence[ShardedTensor]) -> bool:
        """Whether these are the same parameters, unchanged since it started."""
        return self._versions == _versions(parameters)


def _may_extend(parameter: ShardedTensor, own: Spec, whole: Spec, options: Options) -> bool:
    """Otherwise the module gets the plain values, which torchao's layers narrow themselves."""
    is_split = bool(own.shard_axes) and own.is_even and not whole.shard_axes
    return is_split and options.shows_plain and not parameter._settings.offload


def is_shown_plain(spec: Spec, options: Options) -> bool:
    return options.shows_plain and not is_sharded_inside(spec)


def as_weight(spec: Spec, shard: Tensor, options: Options) -> Tensor:
    """What a module gets in place of a parameter: plain, or sharded along the other axes."""
    if is_shown_plain(spec, options):
        weight = shard.detach()
    else:
        weight = wrap(Value(inner_spec(spec) if options.local_axes else spec, shard))
    if spec.shard_axes and any(axis in options.local_axes for axis in spec.shard_axes):
        vars(weight)["tshard_shared_spec"] = spec
    return weight


def shared_spec(weight: object) -> Spec | None:
    """The whole of which a weight is a part, if ranks with other batches hold the other experts."""
    return getattr(weight, "tshard_shared_spec", None)
