"""Random values do not depend on layout, provided that all ranks draw from the same stream."""

from __future__ import annotations

import torch

from tshard import events
from tshard.comm import collectives
from tshard.comm.mesh import Mesh
from tshard.core import checking
from tshard.propagation.schemas import Op


def check_generators(op: Op, mesh: Mesh, generator: torch.Generator | None) -> None:
    """At a mesh's first random op, and at every one under `TSHARD_CHECK=1`."""
    if (mesh.generators_agree and not checking.enabled) or mesh.coordinate is None:
        return
    if generator is None:
        module = torch if mesh.device_type == "cpu" else torch.get_device_module(mesh.device_type)
        seed, state = module.initial_seed(), module.get_rng_state()
    else:
        seed, state = generator.initial_seed(), generator.get_state()
    events.cause = "comparing the ranks' random generators"
    checking.require_same(
        f"{op} needs the same random generator state on every rank",
        collectives.gather_objects(f"seed {seed}, state {checking.fingerprint(state)[:8]}", mesh),
        mesh,
        "call torch.manual_seed with one seed everywhere; shards still get different numbers",
    )
    mesh.generators_agree = True
