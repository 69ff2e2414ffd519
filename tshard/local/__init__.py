"""What a rank runs on its shards, once the operands are in the layouts that a strategy chose.

For most ops that is the op itself. The others have a *local form*: to turn sizes of the whole into
sizes of the shard, to exchange row statistics or halos, or to leave a correct term of a reduction.
`site` explains how to write one.

Importing this registers the local forms, one file per family of ops.
"""

from tshard.local import (
    attention,
    host_copies,
    networks,
    random,
    reductions,
    shapes,
    softmax,
    statistics,
)

__all__ = [
    "attention",
    "host_copies",
    "networks",
    "random",
    "reductions",
    "shapes",
    "softmax",
    "statistics",
]
