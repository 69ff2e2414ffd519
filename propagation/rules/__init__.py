"""The built-in rules, one file per family of ops. Importing this registers them."""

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
