"""Copies from a GPU to the host.

The target of a `non_blocking` copy is undefined until the user waits for its stream, so nothing
here may read it.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tshard.local.site import Function, Site, local
from tshard.transfer.eager import fit


@local("_to_copy", any_size=True)
def to_host(site: Site) -> Function | None:
    """Cast and lay out on the device, so that the copy on the host is final as it arrives."""
    device = site.call.device
    if site.is_traced or device is None or device.type != "cpu" or site.mesh.device_type == "cpu":
        return None
    result = site.outputs[0]

    def run(shard: Tensor, **options: Any) -> Tensor:
        done_by_fit = {"dtype": None, "memory_format": None}
        copy: Tensor = site.op(fit(shard, result), **options | done_by_fit)
        return copy

    return run
