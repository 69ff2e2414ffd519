"""Link speeds: presets, and the file that `tshard calibrate` writes.

This is the alpha-beta cost model: a collective takes a latency, plus its bytes over a bandwidth.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from tshard.propagation.documents import read_document, write_document

FORMAT, VERSION = "tshard-cost-profile", 2
COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter")


@dataclass(frozen=True)
class Link:
    """The speed of collectives between some ranks, as a latency and a bandwidth.

    Args:
        latency: Seconds to start a collective.
        bandwidth: Bytes per second that one rank can send.
        latencies: The latency of each kind of collective that has its own, by name: "all_gather",
            "all_reduce", "all_to_all" or "reduce_scatter".

    Raises:
        ValueError: If a number is not positive and finite, or a name is unknown.

    Example:
        ```python
        link = Link(latency=10e-6, bandwidth=100e9)
        link.seconds(1e6)  # 20 microseconds
        ```
    """

    latency: float
    bandwidth: float
    latencies: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        own = self.latencies
        if not isinstance(own, Mapping) or own.keys() - set(COLLECTIVES):
            raise ValueError(
                f"a link's latencies map some of {COLLECTIVES} to seconds, not {own!r}"
            )
        object.__setattr__(self, "latencies", dict(own))
        numbers = {"latency": self.latency, "bandwidth": self.bandwidth}
        for name, value in (numbers | {f"latency of {k}": v for k, v in own.items()}).items():
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise ValueError(f"a link's {name} must be a positive number, not {value!r}")

    def seconds(self, volume: float, collective: str = "") -> float:
        """Predict the time of one collective.

        Args:
            volume: The bytes that the busiest rank sends or receives.
            collective: Its kind. One that is not in `latencies` takes `latency`.

        Returns:
            The latency plus `volume / bandwidth`, in seconds.
        """
        return self.latencies.get(collective, self.latency) + volume / self.bandwidth

    @property
    def least_latency(self) -> float:
        """The seconds that no collective on this link can beat."""
        return min([self.latency, *self.latencies.values()])


def slowest(links: list[Link]) -> Link:
    """A collective over several links runs at this one's pace."""
    named = sorted({name for link in links for name in link.latencies})
    latencies = {name: max(link.seconds(0, name) for link in links) for name in named}
    return Link(max(x.latency for x in links), min(x.bandwidth for x in links), latencies)


@dataclass(frozen=True)
class CostProfile:
    """A cluster's link speeds, by which tshard chooses among strategies.

    `tshard calibrate` measures one, and `set_profile` applies it to a mesh.

    Args:
        within_host: The link between ranks on one host.
        across_hosts: The link between ranks on different hosts.

    Example:
        ```python
        profile = CostProfile(Link(10e-6, 300e9), Link(30e-6, 25e9))
        profile.save("cluster.json")
        ```
    """

    within_host: Link
    across_hosts: Link

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile as a JSON file, in the format's current version.

        Args:
            path: The file. One that exists is replaced.

        Raises:
            OSError: If the file cannot be written.
        """
        links = asdict(self)
        for link in links.values():
            if not link["latencies"]:
                del link["latencies"]
        write_document(path, FORMAT, VERSION, links)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> CostProfile:
        """Read a profile that `save` or `tshard calibrate` wrote, in this or an earlier release.

        Args:
            path: The file.

        Returns:
            The profile.

        Raises:
            OSError: If the file cannot be read.
            ValueError: If it is not a valid profile, or is of a later version than this tshard
                reads.
        """
        document = read_document(path, FORMAT, VERSION, max_bytes=1 << 16)
        names = ["within_host", "across_hosts"]
        if unknown := sorted(set(document) - set(names)):
            raise ValueError(f"{path}: unknown keys {unknown}; a profile has {names}")
        links = []
        for name in names:
            fields = document.get(name)
            required = {"latency", "bandwidth"}
            if not isinstance(fields, dict) or fields.keys() - {"latencies"} != required:
                raise ValueError(
                    f'{path}: "{name}" must hold just "latency" and "bandwidth", '
                    'and may hold "latencies"'
                )
            try:
                links.append(Link(**fields))
            except ValueError as error:
                raise ValueError(f'{path}: in "{name}", {error}') from None
        return cls(*links)


# Bandwidths are bus bandwidths reported for nccl-tests. Latencies are those of an eight-rank ring
# in NCCL's tuning model: 6.6 us, plus 0.6 us per NVLink hop or 2.7 us per network hop.
_NVLINK = Link(latency=10.8e-6, bandwidth=370e9)
_NDR = Link(latency=25.5e-6, bandwidth=47e9)

H100_NVLINK = CostProfile(within_host=_NVLINK, across_hosts=_NDR)
"""The preset "h100-nvlink": NVLink within a host, and NDR InfiniBand across hosts."""

INFINIBAND = CostProfile(within_host=_NDR, across_hosts=_NDR)
"""The preset "infiniband": NDR InfiniBand between any two ranks."""

CPU = CostProfile(within_host=Link(200e-6, 1.5e9), across_hosts=Link(400e-6, 1e9))
"""The preset "cpu": round figures for gloo on loopback, and on 10 Gb Ethernet across hosts."""

PRESETS = {"h100-nvlink": H100_NVLINK, "infiniband": INFINIBAND, "cpu": CPU}


def find_profile(name_or_path: CostProfile | str | os.PathLike[str]) -> CostProfile:
    """A preset by name, or a saved profile."""
    if isinstance(name_or_path, CostProfile):
        return name_or_path
    if not isinstance(name_or_path, (str, os.PathLike)):
        raise TypeError(f"give a CostProfile, a preset's name or a file, not {name_or_path!r}")
    if isinstance(name_or_path, str) and name_or_path in PRESETS:
        return PRESETS[name_or_path]
    if not os.path.isfile(name_or_path):
        raise ValueError(
            f"cost profile '{name_or_path}' is neither a file nor one of {', '.join(PRESETS)}"
        )
    return CostProfile.load(name_or_path)
