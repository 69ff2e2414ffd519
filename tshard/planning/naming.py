"""Names for the tensors that go into and out of a model: `input:input_ids`, `output:logits`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from tshard._torch.subclass import pytree

PLAIN = (bool, int, float, str, type(None))
Change = Callable[[str, Tensor], Any]


def name_leaves(tree: object, prefix: str) -> tuple[dict[str, Any], Any]:
    """The leaves of a nest by name, and its structure. A lone tensor is number 0."""
    pairs, structure = pytree.tree_flatten_with_path(tree)
    names = (".".join(str(step).strip(".[]'") for step in path) for path, _ in pairs)
    return {
        f"{prefix}:{n or 0}": leaf for n, (_, leaf) in zip(names, pairs, strict=True)
    }, structure


def name_inputs(
    model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """A call's leaves under the names of `forward`'s parameters, however they were passed."""
    return name_leaves(_by_name(model, args) | dict(kwargs), "input")[0]


def replace_leaves(tree: object, prefix: str, change: Change) -> Any:
    named, structure = name_leaves(tree, prefix)
    new = [change(name, leaf) if isinstance(leaf, Tensor) else leaf for name, leaf in named.items()]
    return pytree.tree_unflatten(new, structure)


def replace_inputs(
    model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object], change: Change
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = replace_leaves(_by_name(model, args), "input", change)
    return tuple(positional.values()), replace_leaves(dict(kwargs), "input", change)


def _by_name(model: nn.Module, args: Sequence[object]) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters.values() if args else ()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return {names[i] if i < len(names) else str(i): item for i, item in enumerate(args)}
