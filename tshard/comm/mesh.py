"""A DeviceMesh as one of its ranks sees it."""

from __future__ import annotations

import json
import os
import socket
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from tshard import patches
from tshard._torch import c10d
from tshard.comm.watchdog import Watchdog
from tshard.propagation.profiles import CPU, H100_NVLINK, CostProfile, Link, find_profile
from tshard.propagation.spec import Coordinate, Spec
from tshard.propagation.topology import Topology

Axes = tuple[int, ...]
_T = TypeVar("_T")


class Lane(Enum):
    """Which communicator a collective uses.

    A communicator runs one collective at a time, whatever their streams. On one communicator,
    attention's all-to-all would queue behind the next block's weights, and those behind the last
    block's gradients.
    """

    ACTIVATIONS = "activations"  # The mesh's own groups, which also carry all that is not below.
    WEIGHTS = "weights"
    GRADIENTS = "gradients"


class Mesh(Topology):
    """Adds this rank's coordinate, which is None outside the mesh, and process groups.

    Along its `local_axes` each rank runs its own program, so plain tensors differ there.
    """

    local_axes: Axes = ()

    def __init__(self, device_mesh: DeviceMesh, world: World) -> None:
        super().__init__(tuple(device_mesh.shape))
        self.device_mesh = device_mesh
        self.device_type = device_mesh.device_type
        self.names = tuple(device_mesh.mesh_dim_names or ())
        self.ranks: tuple[int, ...] = tuple(device_mesh.mesh.flatten().tolist())
        found = device_mesh.get_coordinate()
        self.coordinate: Coordinate | None = None if found is None else tuple(found)
        self.axes = tuple(range(self.ndim))
        self.world = world
        self.is_fake = dist.get_backend() == "fake"
        self.owned: dict[type, Any] = {}  # What higher layers keep for it, such as its reducer.
        patches.apply(patches.Trigger.MESH)
        if self.device_type == "cuda":
            patches.apply(patches.Trigger.CUDA_MESH)
        if self.coordinate is not None:
            self.groups_of_axes = [device_mesh.get_group(axis) for axis in self.axes]
            # Gloo's reduce-scatter is a whole all-reduce.
            back_ends = dist.get_backend_config(device_mesh.get_group(0))
            self.has_reduce_scatter = f"{self.device_type}:gloo" not in back_ends
        self._groups: dict[tuple[int, ...], Any] = {}
        self.device = world.device_of(self.device_type)
        self._variants: dict[Axes, Mesh] = {(): self}
        self._assumed = world.assumed.get(device_mesh) or world.assumed.get(
            c10d.root_of(device_mesh)
        )
        if self.is_fake and self._assumed and self._assumed.profile == CPU:  # It plays gloo.
            self.has_reduce_scatter = False
        if os.environ.get("TSHARD_PROFILE") and self.coordinate is not None:
            self._shared_profile()  # A bad one fails now, rather than at some later op.

    @property
    def generator(self) -> torch.Generator:
        """The default generator of this rank's device."""
        if self.device_type == "cpu":
            return torch.default_generator
        module = torch.get_device_module(self.device_type)
        module.init()
        generator: torch.Generator = module.default_generators[self.device.index]
        return generator

    def survey(self) -> tuple[CostProfile, Sequence[Hashable] | None]:
        """Ask the store, which needs no collective."""
        if self.is_fake:
            per_host = self._assumed and self._assumed.ranks_per_host
            per_host = per_host or int(os.environ.get("LOCAL_WORLD_SIZE", 8))
            return self._shared_profile(), [rank // per_host for rank in self.ranks]
        return self._shared_profile(), [card["host"] for card in _cards_of(self.ranks)]

    def _shared_profile(self) -> CostProfile:
        """All ranks take the first one's, so that they all make the same plans."""
        if self._assumed:
            return self._assumed.profile
        card = _own_card() if self.is_fake else _cards_of(self.ranks[:1])[0]
        if "error" in card:
            raise ValueError(f"TSHARD_PROFILE on rank {self.ranks[0]}: {card['error']}")
        if "links" in card:
            return CostProfile(**{name: Link(**link) for name, link in card["links"].items()})
        return CPU if self.device_type == "cpu" else H100_NVLINK

    def group(self, axes: Axes, lane: Lane = Lane.ACTIVATIONS) -> c10d.Group:
        """The ranks that differ from this one only along `axes`, in row-major order.

        A lane that `add_lane` has not made falls back on the mesh's own group.
        """
        group = self._groups.get(axes)
        if group is None:
            group = self._groups[axes] = self._find_group(axes)
        return group if lane is Lane.ACTIVATIONS else self.world.lanes.get((group, lane), group)

    def _find_group(self, axes: Axes) -> c10d.Group:
        assert self.coordinate is not None
        index = tuple(slice(None) if a in axes else i for a, i in enumerate(self.coordinate))
        ranks = self.device_mesh.mesh[index].flatten().tolist()
        of_each_axis = [self.groups_of_axes[axis] for axis in axes]
        for known in (*of_each_axis, self.world.group):
            if dist.get_process_group_ranks(known) == ranks:
                return known
        return c10d.new_group_among(ranks, of_each_axis[0], self.device_type)

    def add_lane(self, axes: Axes, lane: Lane) -> c10d.Group:
        """Give a lane its own group along `axes`. All of that group's ranks must call this."""
        own = self.group(axes)
        if lane is not Lane.ACTIVATIONS and (own, lane) not in self.world.lanes:
            ranks, purpose = dist.get_process_group_ranks(own), f"{lane.value}-{own.group_name}"
            # As in FSDP2, its kernels get the first free SMs, since compute will wait for them.
            self.world.lanes[own, lane] = c10d.new_group_among(
                ranks, own, self.device_type, purpose, high_priority=True
            )
        return self.group(axes, lane)

    def own(self, kind: type[_T]) -> _T:
        """The mesh's one object of this class, which its variants with local axes share."""
        if kind not in self.owned:
            self.owned[kind] = kind()
        found: _T = self.owned[kind]
        return found

    def with_local_axes(self, axes: Axes) -> Mesh:
        if axes not in self._variants:
            # `copy.copy` would go through `__reduce__`, which finds the mesh in use.
            variant = self._variants[axes] = object.__new__(Mesh)
            vars(variant).update(vars(self._variants[()]), local_axes=axes)
        return self._variants[axes]

    @property
    def inner_axes(self) -> Axes:
        return tuple(axis for axis in self.axes if axis not in self.local_axes)

    def inner(self) -> Mesh:
        """The ranks that run the same program as this one."""
        return self._inner if self.local_axes else self

    @cached_property
    def _inner(self) -> Mesh:
        assert self.coordinate is not None
        axes = self.inner_axes
        if self.names:
            return mesh_of(self.device_mesh[tuple(self.names[axis] for axis in axes)])
        index = tuple(slice(None) if a in axes else i for a, i in enumerate(self.coordinate))
        groups = [self.device_mesh.get_group(axis) for axis in axes]
        names = tuple(map(str, axes))
        ranks = self.device_mesh.mesh[index]
        return mesh_of(DeviceMesh.from_group(groups, self.device_type, ranks, mesh_dim_names=names))

    def axis_named(self, what: str, axis: int | str) -> int:
        """An axis by its name or number. `what` names the user's call in errors."""
        index = self.names.index(axis) if axis in self.names else axis
        if type(index) is not int or index not in self.axes:
            raise ValueError(f"{what}: a {self} has axes {self.names or self.axes}, not {axis!r}")
        return index

    def axes_named(self, what: str, given: int | str | Sequence[int | str]) -> Axes:
        several = [given] if isinstance(given, str) or not isinstance(given, Sequence) else given
        return tuple(sorted({self.axis_named(what, axis) for axis in several}))

    def position(self, axes: tuple[int, ...]) -> int:
        """This rank's place in `group(axes)`."""
        assert self.coordinate is not None
        position = 0
        for axis in axes:
            position = position * self.shape[axis] + self.coordinate[axis]
        return position

    def axes_within(self, other: Mesh) -> tuple[int, ...] | None:
        """Which of the other mesh's axes this one's are, if it equals or is a slice of that."""
        if self.device_type != other.device_type:
            return None
        if (self.shape, self.ranks) == (other.shape, other.ranks):
            return self.axes
        related = c10d.root_of(self.device_mesh) == c10d.root_of(other.device_mesh)
        if not (related and self.names and set(self.names) <= set(other.names)):
            return None
        axes = tuple(other.names.index(name) for name in self.names)
        return axes if list(axes) == sorted(axes) else None

    def __reduce__(self) -> tuple[object, ...]:
        """A model's pins hold their mesh."""
        return _unpickled, (self.device_type, self.shape, self.ranks, self.names, self.local_axes)

    def __deepcopy__(self, memo: object) -> Mesh:
        return self

    def __repr__(self) -> str:
        ranks = list(self.ranks) if self.size <= 8 else f"{self.ranks[0]}..{self.ranks[-1]}"
        return f"{'x'.join(map(str, self.shape))} {self.device_type} mesh of ranks {ranks}"


def _own_card() -> dict[str, Any]:
    card: dict[str, Any] = {"host": socket.gethostname()}
    if name := os.environ.get("TSHARD_PROFILE"):
        try:
            card["links"] = asdict(find_profile(name))
        except (OSError, ValueError) as error:
            card["error"] = str(error)
    return card


def _cards_of(ranks: Sequence[int]) -> list[dict[str, Any]]:
    cards = c10d.default_store().multi_get([f"tshard/rank/{rank}" for rank in ranks])
    return [json.loads(card) for card in cards]


class _Cluster(NamedTuple):
    profile: CostProfile
    ranks_per_host: int | None  # Only the fake back end cannot find out.


class World:
    """What this rank knows of its job. It lasts as long as the default process group."""

    def __init__(self, group: c10d.Group) -> None:
        self.group = group
        self.meshes: dict[DeviceMesh, Mesh] = {}
        self.assumed: dict[DeviceMesh, _Cluster] = {}
        self.answers: Counter[tuple[int, ...]] = Counter()  # Told to outsiders, by a mesh's ranks.
        self.lanes: dict[tuple[c10d.Group, Lane], c10d.Group] = {}  # By the mesh's own group.
        self.names_in_graphs: dict[Mesh, str] = {}
        self.meshes_in_graphs: dict[str, Mesh] = {}
        self.watchdog = Watchdog(group, self._groups_in_use)
        self.warmed_groups: set[str] = set()
        self._devices: dict[str, torch.device] = {"cpu": torch.device("cpu")}
        if dist.get_backend() != "fake":
            # Once only: if a card changed, some ranks might read the old one and some the new.
            c10d.default_store().set(f"tshard/rank/{dist.get_rank()}", json.dumps(_own_card()))
            self.watchdog.start()

    def _groups_in_use(self) -> list[c10d.Group]:
        """Those of the training loop. A background save's runs at its own pace, and is left out."""
        meshes = [mesh for mesh in [*self.meshes.values()] if mesh.coordinate is not None]
        return [self.group, *(group for mesh in meshes for group in mesh.groups_of_axes)]

    def device_of(self, device_type: str) -> torch.device:
        """This rank's device. Only the main thread's current device tells: others start at 0."""
        if device_type == "cpu":
            return self._devices["cpu"]
        current = torch.get_device_module(device_type).current_device()
        if threading.current_thread() is threading.main_thread() or current != 0:
            self._devices[device_type] = torch.device(device_type, current)
        elif device_type not in self._devices:
            self._devices[device_type] = c10d.device_in_use(self.group, device_type)
        return self._devices[device_type]

    def assume_cluster(
        self, device_mesh: DeviceMesh, profile: CostProfile, ranks_per_host: int | None = None
    ) -> None:
        """Plans are cached by `Mesh`, so from here on the mesh and its slices get new ones."""
        for known in {*self.meshes, *self.assumed}:
            if device_mesh in (known, c10d.root_of(known)):
                self.meshes.pop(known, None)
                self.assumed.pop(known, None)
        self.assumed[device_mesh] = _Cluster(profile, ranks_per_host)

    def forget_clusters(self) -> None:
        if self.assumed:
            self.assumed.clear()
            self.meshes.clear()

    def find_group(self, name: str) -> tuple[Mesh, Axes] | None:
        """A mesh in use, and those of its axes, whose process group has this name."""
        for mesh in self.meshes.values():
            if mesh.coordinate is not None:
                own = {(axis,): mesh.device_mesh.get_group(axis) for axis in mesh.axes}
                for axes, group in (*own.items(), *mesh._groups.items()):
                    if group.group_name == name:
                        return mesh, axes
        return None


_world_of = lru_cache(maxsize=1)(World)


def current_world() -> World:
    return _world_of(dist.group.WORLD)


def mesh_of(device_mesh: DeviceMesh | None) -> Mesh:
    """The one `Mesh` of a DeviceMesh; by default, of the one entered with `with`."""
    if not isinstance(device_mesh, DeviceMesh):
        if device_mesh is not None:
            raise TypeError(f"expected a DeviceMesh, not {device_mesh!r}; see init_device_mesh")
        device_mesh = c10d.current_mesh()
    world = current_world()
    mesh = world.meshes.get(device_mesh)
    if mesh is None:
        mesh = world.meshes[device_mesh] = Mesh(device_mesh, world)
    return mesh


def mesh_in(spec: Spec) -> Mesh:
    """The mesh of a live tensor's spec."""
    return spec.mesh  # type: ignore[return-value]


def mesh_like(
    device_type: str, shape: Sequence[int], ranks: Sequence[int], names: Sequence[str]
) -> Mesh:
    """A mesh that was stored as plain values: one in use if that fits, or else a new one."""
    wanted = (device_type, tuple(shape), tuple(ranks), tuple(names))
    for mesh in current_world().meshes.values() if dist.is_initialized() else ():
        if (mesh.device_type, mesh.shape, mesh.ranks, mesh.names) == wanted:
            return mesh
    grid = torch.tensor(ranks, device="cpu").view(*shape)
    return mesh_of(DeviceMesh(device_type, grid, mesh_dim_names=tuple(names) or None))


def _unpickled(*description: Any) -> Mesh:
    return mesh_like(*description[:-1]).with_local_axes(description[-1])


def common_mesh(meshes: Sequence[Mesh]) -> Mesh | None:
    """A mesh of which all these are slices."""
    local_first = sorted(meshes, key=lambda mesh: not mesh.local_axes)
    for candidate in (*local_first, mesh_of(c10d.root_of(meshes[0].device_mesh))):
        if all(mesh.axes_within(candidate) is not None for mesh in meshes):
            return candidate
    return None
