"""One call of an op, with specs in place of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import torch

from tshard.propagation.elementwise_meta import elementwise_result
from tshard.propagation.meta import meta_kernel
from tshard.propagation.rule import Dims, Rule
from tshard.propagation.schemas import Op, schema_of
from tshard.propagation.spec import Spec

_META = torch.device("meta")
_NESTS = list, tuple, dict

# True while the planner runs an op on whole-sized meta tensors, to learn its results' shapes. No
# real rank would allocate those, so a dry run leaves them out of its count of memory.
is_inferring_shapes: ContextVar[bool] = ContextVar("is_inferring_shapes", default=False)


class InvalidCall(RuntimeError):
    """The op's meta kernel refuses these arguments."""


def leaves(tree: object, kind: Any) -> Iterator[Any]:
    """The instances of `kind` in nested lists, tuples and dicts, in order."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, _NESTS):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, kind):
                yield item
            elif isinstance(item, _NESTS):
                yield from leaves(item, kind)


def map_leaves(function: Callable[[Any], object], tree: object, kind: Any) -> Any:
    """A copy of the nest in which each instance of `kind` has gone through `function`."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item, kind) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, item, kind) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def to_meta(spec: Spec) -> torch.Tensor:
    """A whole tensor of the spec's shape, strides and dtype, without memory."""
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=_META)


class Call:
    """One call of an op as a rule sees it, with a `Spec` in place of each tensor.

    The op's arguments are attributes, named as in its schema and with their defaults: `call.dim`,
    say.

    Args:
        op: One overload, such as `torch.ops.aten.sum.dim_IntList`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Attributes:
        operands (tuple[Spec, ...]): The specs among the arguments, flattened in order.

    Raises:
        ValueError: If no argument is a `Spec`, or the specs lie on different meshes.

    Example:
        ```python
        call = Call(torch.ops.aten.cumsum.default, (Spec(Topology(2), (8, 4)), 1), {})
        call.dim, call.results[0].shape  # 1, (8, 4)
        ```
    """

    def __init__(self, op: Op, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.op, self.schema = op, schema_of(op)
        self.args, self.kwargs = tuple(args), dict(kwargs)
        self.given = dict(zip(self.schema.arguments, args, strict=False)) | self.kwargs
        self.operands: tuple[Spec, ...] = tuple(leaves(self.given, Spec))
        if not self.operands:
            raise ValueError(f"{op} needs at least one Spec among its arguments")
        self.mesh = self.operands[0].mesh
        if any(spec.mesh is not self.mesh for spec in self.operands):
            raise ValueError(f"{self}: the operands lie on unrelated meshes; use one mesh for all")

    def __getattr__(self, name: str) -> Any:
        for values in (self.given, self.schema.defaults):
            if name in values:
                return values[name]
        raise AttributeError(f"{self.op} has no argument {name!r}: {self.schema.arguments}")

    def get(self, name: str, default: object = None) -> Any:
        """An argument by name, or `default` if this overload has no such argument."""
        return self.given.get(name, self.schema.defaults.get(name, default))

    @cached_property
    def owners(self) -> list[str]:
        """The argument that each operand belongs to."""
        return [name for name, value in self.given.items() for _ in leaves(value, Spec)]

    @cached_property
    def written(self) -> tuple[int, ...]:
        """The operands that the op changes."""
        if not self.schema.written:
            return ()
        return tuple(i for i, name in enumerate(self.owners) if name in self.schema.written)

    @cached_property
    def _on_meta(self) -> Any:
        """What the op returns for whole tensors on the meta device: shapes and strides, no data."""
        args, kwargs = map_leaves(to_meta, (self.args, self.kwargs), Spec)
        if "device" in kwargs:
            kwargs |= {"device": _META, "pin_memory": None}
        token = is_inferring_shapes.set(True)
        try:
            return meta_kernel(self.op)(*args, **kwargs)
        except NotImplementedError:
            raise
        except Exception as error:
            raise InvalidCall(f"{self}: {error}") from error
        finally:
            is_inferring_shapes.reset(token)

    @cached_property
    def result_tree(self) -> Any:
        """What the op returns, with replicated specs as tensors. Raises if the call is invalid."""
        is_simple = not (self.kwargs or self.schema.written or self.schema.is_view)
        is_pointwise = self.op.namespace == "aten" and torch.Tag.pointwise in self.op.tags
        if is_simple and is_pointwise and not any(isinstance(arg, _NESTS) for arg in self.args):
            return elementwise_result(self.op, self.args, self._meta_specs)
        return self._meta_specs()

    def _meta_specs(self) -> Any:
        return map_leaves(
            lambda t: Spec(self.mesh, t.shape, None, t.dtype, t.stride()),
            self._on_meta,
            torch.Tensor,
        )

    @property
    def shifts(self) -> list[int]:
        """How many elements after its base's first each result of a view starts."""
        return [result.storage_offset() for result in leaves(self._on_meta, torch.Tensor)]

    @cached_property
    def results(self) -> tuple[Spec, ...]:
        """The specs of the whole results, flattened in order. They are all replicated."""
        return tuple(leaves(self.result_tree, Spec))

    def rule(self, outputs: Sequence[Dims], named: Mapping[str, Dims], **options: Any) -> Rule:
        """A rule from dims by argument name. Absent tensors drop out; unnamed ones stay whole."""
        inputs = [
            named.get(name, [""] * spec.ndim)
            for name, spec in zip(self.owners, self.operands, strict=True)
        ]
        tree = self.result_tree
        returned = tree if isinstance(tree, (list, tuple)) else [tree]
        kept = [i for i, result in enumerate(returned) if isinstance(result, Spec)]
        ignored = options.pop("independent", {})
        return Rule(
            inputs,
            [outputs[i] if i < len(outputs) else [""] * returned[i].ndim for i in kept],
            independent={kept.index(i): names for i, names in ignored.items() if i in kept},
            **options,
        )

    def __repr__(self) -> str:
        shown = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{self.op}({', '.join(shown)})"
