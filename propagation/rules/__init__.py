"""The built-in rules, one file per family of ops. Importing this registers them.

A rule is a function from a `Call` to a `Rule`, or to None if that call has none. In a rule a letter
is a factor that may be sharded, "" is a dim that must stay whole, and `(3, "k")` is a dim of three
groups of `k`. `rule.py` defines the notation, and `dims.py` has helpers for writing it.
"""

from tshard.propagation.rules import (
    batched,
    indexing,
    lists,
    networks,
    pointwise,
    products,
    reductions,
    views,
)

__all__ = [
    "batched",
    "indexing",
    "lists",
    "networks",
    "pointwise",
    "products",
    "reductions",
    "views",
]
