"""Telling tshard's hooks on a model from the user's."""

from __future__ import annotations

from functools import partial
from typing import Any


def as_pin(hook: partial[Any]) -> partial[object]:
    """Mark a hook that only lays out tensors. The planner runs on whole ones, and leaves it out."""
    vars(hook)["is_pin"] = True
    return hook


def is_pin(hook: object) -> bool:
    return isinstance(hook, partial) and "is_pin" in vars(hook)
