"""A mesh as the planner sees it: its shape, and how fast each axis is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from functools import cached_property

from tshard.propagation.profiles import H100_NVLINK, CostProfile, Link, slowest


class Topology:
    """A mesh without ranks: a shape, and the speed of each axis.

    It needs no process group. Specs can meet in an op only if they have the same `Topology` object.

    Args:
        shape: The number of ranks, or the size of each axis.
        profile: The cluster's links. An axis takes `across_hosts` if it ever leaves a host.
        hosts: The number of ranks per host, or the host of each rank in row-major order. By default
            all ranks share one.
        links: Each axis's link, in place of what `profile` and `hosts` would give.

    Raises:
        ValueError: If a size is not positive, there are over 2**20 ranks, or `hosts` or `links`
            does not fit the shape.

    Example:
        ```python
        mesh = Topology((4, 8), H100_NVLINK, hosts=8)  # Only the first axis crosses hosts.
        ```
    """

    device_type = "cuda"
    # Whether the back end sums equal pieces itself, so that uneven ones are padded. A live mesh
    # knows; without that, pieces go by all-to-all in their own sizes.
    has_reduce_scatter = False
    most_ranks: float = 1 << 20  # Above any cluster. Costs and pictures take memory for each rank.

    def __init__(
        self,
        shape: int | Sequence[int],
        profile: CostProfile = H100_NVLINK,
        hosts: int | Sequence[Hashable] | None = None,
        links: Sequence[Link] | None = None,
    ) -> None:
        self.shape = (shape,) if isinstance(shape, int) else tuple(shape)
        self.ndim = len(self.shape)
        self.size = math.prod(self.shape)
        if not self.shape or min(self.shape) < 1:
            raise ValueError(f"a mesh needs at least one axis, and positive sizes; got {shape}")
        if self.size > self.most_ranks:
            raise ValueError(f"a mesh has at most {self.most_ranks:,} ranks, not {self.size:,}")
        if isinstance(hosts, int):
            if hosts < 1:
                raise ValueError(f"a host holds at least one rank; got hosts={hosts}")
            hosts = [rank // hosts for rank in range(self.size)]
        if hosts is not None and len(hosts) != self.size:
            raise ValueError(f"got {len(hosts)} hosts for {self.size} ranks; give one per rank")
        if links is not None and len(links) != self.ndim:
            raise ValueError(f"got {len(links)} links for {self.ndim} axes; give one per axis")
        self._profile, self._hosts, self._links = profile, hosts, links
        self._joint_links: dict[tuple[int, ...], Link] = {}

    def survey(self) -> tuple[CostProfile, Sequence[Hashable] | None]:
        """The profile, and the host of each rank. A live mesh overrides this to ask its ranks."""
        return self._profile, self._hosts

    @cached_property
    def links(self) -> tuple[Link, ...]:
        """The link of each mesh axis."""
        if self._links is not None:
            return tuple(self._links)
        profile, hosts = self.survey()
        return tuple(
            profile.across_hosts
            if hosts and self._leaves_host(axis, hosts)
            else profile.within_host
            for axis in range(self.ndim)
        )

    def _leaves_host(self, axis: int, hosts: Sequence[Hashable]) -> bool:
        """Whether any two neighbours along the axis are on different hosts."""
        step = math.prod(self.shape[axis + 1 :])
        return any(
            hosts[rank] != hosts[rank - step]
            for rank in range(self.size)
            if rank // step % self.shape[axis]
        )

    def link(self, axes: tuple[int, ...]) -> Link:
        """A collective over several axes runs at the pace of the slowest."""
        link = self._joint_links.get(axes)
        if link is None:
            link = self._joint_links[axes] = slowest([self.links[axis] for axis in axes])
        return link

    def count(self, axes: Sequence[int]) -> int:
        """How many ranks differ only along `axes`."""
        return math.prod([self.shape[axis] for axis in axes])

    def peers(self, coordinate: Sequence[int], axes: Sequence[int]) -> list[tuple[int, ...]]:
        """The coordinates that differ from this one only along `axes`, in row-major order."""
        ranges = [range(self.shape[a]) if a in axes else (i,) for a, i in enumerate(coordinate)]
        return list(itertools.product(*ranges))

    def __repr__(self) -> str:
        return f"Topology({'x'.join(map(str, self.shape))})"
