"""DTensor's way to parallelise: each style shards one module, and converts what crosses its edge.

Between two such modules a plain tensor may be one rank's shard, so no input is compared.
"""

from __future__ import annotations

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.mesh import mesh_of
from tshard.core.creation import distribute_tensor
from tshard.core.layouts import as_placements
from tshard.core.tensor import ShardedTensor
from tshard.parallel import place_params
from tshard.propagation.placements import REPLICATE, Placement, Shard

_M = TypeVar("_M", bound=nn.Module)
Layouts = Placement | Sequence[Placement | None] | None  # One for each tensor; None passes it on.


def distribute_module(
    module: _M,
    device_mesh: DeviceMesh | None = None,
    partition_fn: Callable[[str, nn.Module, DeviceMesh], object] | None = None,
    input_fn: Callable[..., object] | None = None,
    output_fn: Callable[..., object] | None = None,
) -> _M:
    """Let `partition_fn(name, submodule, mesh)` shard what it likes, and replicate the rest.

    `input_fn(module, inputs, mesh)` and `output_fn(module, outputs, mesh)` run around each call.
    """
    mesh = mesh_of(device_mesh)
    for function in filter(None, (input_fn, output_fn)):
        try:
            inspect.signature(function).bind(module, (), device_mesh)
        except TypeError:
            raise ValueError(f"{function} must take a module, its tensors and a mesh") from None
    for name, submodule in list(module.named_modules()) if partition_fn else ():
        assert partition_fn is not None
        partition_fn(name, submodule, mesh.device_mesh)
    plain = [name for name, p in module.named_parameters() if not isinstance(p, ShardedTensor)]
    place_params.place_parameters(module, mesh, dict.fromkeys(plain, as_placements(None, mesh)), 0)
    for buffer, names in place_params.names_by_tensor(module).items():
        if not isinstance(buffer, ShardedTensor):
            whole = distribute_tensor(buffer, mesh.device_mesh, src_data_rank=None)
            place_params.replace_tensor(module, names, whole)
    if input_fn is not None:
        module.register_forward_pre_hook(lambda m, args: input_fn(m, args, mesh.device_mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda m, _, out: output_fn(m, out, mesh.device_mesh))
    return module


class _Edge(NamedTuple):
    """A plain tensor is a shard in the layout `given`. It goes on in `wanted`, perhaps plain."""

    given: Placement | None
    wanted: Placement | None
    is_local: bool
    width: int | None = None  # Of the whole's last dim, if the shards may be uneven.

    def convert(self, mesh: DeviceMesh, tensor: object) -> Any:
        if self.given is None:
            return tensor
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{self.given} describes a tensor, not a {type(tensor).__name__}")
        if not isinstance(tensor, ShardedTensor):
            is_cut = self.width and (
                self.given.is_shard(-1) or self.given.is_shard(tensor.ndim - 1)
            )
            shape = (*tensor.shape[:-1], self.width or 0) if is_cut else None
            tensor = ShardedTensor.from_local(tensor, mesh, [self.given], shape=shape)
        if self.wanted is not None:
            tensor = tensor.redistribute(mesh, [self.wanted])
        return tensor.to_local() if self.is_local else tensor


def _edges(given: Layouts, wanted: Layouts, is_local: bool) -> list[_Edge]:
    sides = [side if isinstance(side, Sequence) else [side] for side in (given, wanted)]
    if len(sides[0]) != len(sides[1]) or (given is not None and wanted is None):
        raise ValueError(f"give one desired layout for each of {given}, not {wanted}")
    return [_Edge(one, other, is_local) for one, other in zip(*sides, strict=True)]


def _convert_all(mesh: DeviceMesh, edges: Sequence[_Edge], items: Sequence[object]) -> list[object]:
    if len(items) != len(edges):
        raise ValueError(f"{len(items)} tensors cross here, but there are {len(edges)} layouts")
    return [edge.convert(mesh, item) for edge, item in zip(edges, items, strict=True)]


def _first_input(mesh: DeviceMesh, edge: _Edge, module: nn.Module, args: Any) -> object:
    return edge.convert(mesh, args[0]), *args[1:]


def _outputs(
    mesh: DeviceMesh, edges: Sequence[_Edge], module: nn.Module, args: object, output: object
) -> object:
    items = _convert_all(mesh, edges, output if isinstance(output, tuple) else [output])
    return items[0] if len(items) == 1 else tuple(items)


class ParallelStyle(ABC):
    """What `parallelize_module` applies to a module. A subclass defines `_apply`."""

    src_data_rank: int | None = 0

    @abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module: ...

    def _shard(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        placements: Mapping[str, Placement],
        edges: tuple[_Edge, _Edge],
    ) -> nn.Module:
        layouts = {
            name: (placements.get(name, REPLICATE),) for name, _ in module.named_parameters()
        }
        place_params.place_parameters(module, mesh_of(mesh), layouts, self.src_data_rank)
        module.register_forward_pre_hook(partial(_first_input, mesh, edges[0]))
        module.register_forward_hook(partial(_outputs, mesh, edges[1:]))
        return module


class _MatrixStyle(ParallelStyle):
    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self._input, self._output, self._is_local = input_layouts, output_layouts, use_local_output

    def _is_table(self, module: nn.Module) -> bool:
        if not isinstance(module, (nn.Linear, nn.Embedding)):
            raise NotImplementedError(
                f"{type(self).__name__} takes a Linear or an Embedding, not a "
                f"{type(module).__name__}; shard_module places any parameter"
            )
        return isinstance(module, nn.Embedding)


class ColwiseParallel(_MatrixStyle):
    """Splits a layer's outputs. By default it takes a whole input and gives the rank's columns."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        placements = {"weight": Shard(1 if self._is_table(module) else 0), "bias": Shard(0)}
        entry = _Edge(self._input or REPLICATE, REPLICATE, False, vars(module).get("in_features"))
        exit = _Edge(REPLICATE, self._output or Shard(-1), self._is_local)
        return self._shard(module, device_mesh, placements, (entry, exit))


class RowwiseParallel(_MatrixStyle):
    """Splits a layer's inputs. By default it takes the rank's columns and gives the whole sum."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        is_table, width = self._is_table(module), vars(module).get("in_features")
        entry = _Edge(self._input or Shard(-1), REPLICATE if is_table else Shard(-1), False, width)
        exit = _Edge(REPLICATE, self._output or REPLICATE, self._is_local)
        return self._shard(
            module, device_mesh, {"weight": Shard(0 if is_table else 1)}, (entry, exit)
        )


class SequenceParallel(ParallelStyle):
    """Replicates a module, such as a norm, and runs it on each rank's positions."""

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self._split, self._is_local = Shard(sequence_dim), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        split = self._split
        edges = _Edge(split, split, False), _Edge(split, split, self._is_local)
        return self._shard(module, device_mesh, {}, edges)


class PrepareModuleInput(ParallelStyle):
    """Says how a module's plain inputs lie, and brings them to the desired layouts."""

    def __init__(
        self,
        *,
        input_layouts: Layouts = None,
        desired_input_layouts: Layouts = None,
        input_kwarg_layouts: Mapping[str, Placement] | None = None,
        desired_input_kwarg_layouts: Mapping[str, Placement] | None = None,
        use_local_output: bool = False,
    ) -> None:
        edges = _edges(input_layouts, desired_input_layouts, use_local_output)
        self._edges, wanted = None if input_layouts is None else edges, desired_input_kwarg_layouts
        self._named = {
            name: _Edge(given, (wanted or {}).get(name), use_local_output)
            for name, given in (input_kwarg_layouts or {}).items()
        }

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.register_forward_pre_hook(partial(self._convert, device_mesh), with_kwargs=True)
        return module

    def _convert(self, mesh: DeviceMesh, module: nn.Module, args: Any, kwargs: Any) -> object:
        named = {k: edge.convert(mesh, kwargs[k]) for k, edge in self._named.items() if k in kwargs}
        items = args if self._edges is None else _convert_all(mesh, self._edges, args)
        return tuple(items), kwargs | named


class PrepareModuleOutput(ParallelStyle):
    """The same for its outputs."""

    def __init__(
        self,
        *,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
    ) -> None:
        self._edges = _edges(output_layouts, desired_output_layouts, use_local_output)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.register_forward_hook(partial(_outputs, device_mesh, self._edges))
        return module


class PrepareModuleInputOutput(ParallelStyle):
    """Both of these. It passes the arguments that it does not name to `PrepareModuleInput`."""

    def __init__(
        self,
        *,
        output_layouts: Layouts,
        desired_output_layouts: Layouts,
        use_local_output: bool = True,
        use_local_input: bool = False,
        **inputs: Any,
    ) -> None:
        self._first = PrepareModuleInput(**inputs, use_local_output=use_local_input)
        self._edges = _edges(output_layouts, desired_output_layouts, use_local_output)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        module.register_forward_hook(partial(_outputs, device_mesh, self._edges))
        return self._first._apply(module, device_mesh)


def parallelize_module(
    module: _M,
    device_mesh: DeviceMesh | None = None,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle] | None = None,
    *,
    src_data_rank: int | None = 0,
) -> _M:
    """Apply a style to the module, or styles to submodules by name, where `*` is one part of it."""
    mesh = mesh_of(device_mesh)
    if mesh.ndim != 1:
        raise ValueError(f"parallelize_module takes one axis, such as mesh['tp'], not a {mesh}")
    plan = (
        {"": parallelize_plan} if isinstance(parallelize_plan, ParallelStyle) else parallelize_plan
    )
    if plan is None:
        warnings.warn("parallelize_module got no plan, and does nothing", stacklevel=2)
    elif not (
        isinstance(plan, Mapping) and all(isinstance(s, ParallelStyle) for s in plan.values())
    ):
        raise TypeError(f"parallelize_module takes tshard.parallel's styles, not {plan!r}")
    for pattern, style in (plan or {}).items():
        found: list[nn.Module] = [module]
        for part in pattern.split(".") if pattern else ():
            found = [c for m in found for name, c in m.named_children() if fnmatchcase(name, part)]
        if not found:
            warnings.warn(f"parallelize_module: '{pattern}' matches no submodule", stacklevel=2)
        style.src_data_rank = src_data_rank
        for submodule in found:
            style._apply(submodule, mesh.device_mesh)
    return module


@contextmanager
def loss_parallel() -> Iterator[None]:
    """Changes nothing: a loss on logits that are split by class never gathers them."""
    yield
