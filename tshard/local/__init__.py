"""What a rank runs on its shards. For most ops that is the op itself.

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
