"""What all trainers need: which ranks share a batch, and plain tensors to log and gather."""

from __future__ import annotations

import inspect
import random
from collections.abc import Mapping
from importlib import metadata
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from tshard._torch.subclass import pytree
from tshard.comm.agreement import gather_objects
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.lazy import LazyTensor
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel.fsdp.adopt_params import adopt_plain
from tshard.parallel.state import schedulers_in

_T = TypeVar("_T")
TESTED = {"accelerate": "1.16", "lightning": "2.6", "transformers": "5.27"}


def data_mesh(model: nn.Module, call: str) -> Mesh:
    """The model's mesh, whose local axes are those over which batches are split."""
    schedulers = schedulers_in(model)
    meshes = [scheduler.mesh for scheduler in schedulers]
    meshes += [mesh_in(spec_of(p)) for p in model.parameters() if isinstance(p, ShardedTensor)]
    if not meshes:
        raise ValueError(f"{call}: the model is not sharded; call tshard.shard_module first")
    mesh = meshes[0]
    if mesh.size != dist.get_world_size():
        raise ValueError(
            f"{call}: the model is on a {mesh}, but the job has {dist.get_world_size()} ranks. "
            "Shard it on a mesh of all of them, with local_batch for the axis of the data"
        )
    for axis in (axis for each in schedulers for axis in each.options.gathered_axes):
        if not mesh.local_axes and mesh.shape[axis] > 1:
            name = mesh.names[axis] if mesh.names else axis
            raise ValueError(
                f"{call}: a trainer gives each rank its own batch, so beside fully_shard={name!r} "
                f"pass local_batch={name!r} to shard_module"
            )
    adopt_plain(model, mesh)
    return mesh


def seed_alike(mesh: Mesh) -> None:
    """Give ranks that share a batch the same generators, if a library has seeded each by its rank.

    The ranks of the n-th batch take those of rank n, as they would without tensor parallel.
    """
    if mesh.count(mesh.inner_axes) == 1:
        return
    generators = torch.default_generator, mesh.generator
    states = [generator.get_state().numpy().tobytes() for generator in generators]
    own = states, random.getstate(), np.random.get_state()
    batch = mesh.position(mesh.local_axes)
    everyones = gather_objects((batch, own), mesh, "seeding")
    if len({(its_batch, *its[0]) for its_batch, its in everyones}) == mesh.count(mesh.local_axes):
        return
    states, of_python, of_numpy = everyones[batch][1]
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    random.setstate(of_python)
    np.random.set_state(of_numpy)


def may_skip_sums(model: nn.Module) -> bool:
    """Between micro-batches. A fully sharded model would have to hold whole gradients."""
    return not any(scheduler.all_gathers_params for scheduler in schedulers_in(model))


def plain(tree: _T) -> _T:
    """With each sharded tensor made whole. Libraries read results on just one rank."""
    kinds = ShardedTensor, LazyTensor
    if not any(isinstance(item, kinds) for item in pytree.tree_leaves(tree)):
        return tree

    def made_whole(tensor: Tensor) -> Tensor:
        tensor = tensor.read() if isinstance(tensor, LazyTensor) else tensor
        return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor

    whole: _T = pytree.tree_map_only(kinds, made_whole, tree)
    return whole


def require_methods(owner: object, library: str, methods: Mapping[str, str]) -> None:
    """Each method that tshard replaces or calls must exist, and take these arguments."""
    for name, arguments in methods.items():
        method = getattr(owner, name, None)
        taken = inspect.signature(method).parameters if callable(method) else None
        if taken is None or not set(arguments.split()) <= taken.keys():
            raise RuntimeError(
                f"tshard relies on {name}({', '.join(arguments.split())}), which {library} "
                f"{metadata.version(library)} lacks; it is tested with {TESTED[library]}"
            )


def extend(instance: object, mixin: type) -> None:
    """Put a mixin's methods in front of those of the object's own class, which may be a user's."""
    own = type(instance)
    if not issubclass(own, mixin):
        instance.__class__ = type(own.__name__, (mixin, own), {"__module__": own.__module__})
