"""Tensor parallel (Megatron style) and sequence parallel, with DTensor's API.

Each style shards one module over n ranks, and converts the tensors that cross its edge. For
activations [B, S, D], with the default layouts:

    ColwiseParallel    [B, S, D] -> [B, S, F/n]    backward all-reduces the input's gradient
    RowwiseParallel    [B, S, F/n] -> [B, S, D]    forward all-reduces the result
    SequenceParallel   [B, S/n, D] -> [B, S/n, D]  backward all-reduces the parameters' gradients

With sequence parallel, the layouts at the edges are `Shard(1)`, and each all-reduce of activations
becomes an all-gather and a reduce-scatter.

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
    """Shard a module in place by your own function, and replicate what that leaves plain.

    Args:
        module: The module.
        device_mesh: The mesh. By default, that of the enclosing `with mesh:`.
        partition_fn: Called as `partition_fn(name, submodule, mesh)` for the module and each
            submodule. It replaces the parameters that it wants sharded.
        input_fn: Called as `input_fn(module, inputs, mesh)` before each call, as a forward pre-hook
            is. It may return new inputs.
        output_fn: Called as `output_fn(module, outputs, mesh)` after each call, as a forward hook
            is. It may return new outputs.

    Returns:
        The same module, in which every parameter and buffer is a `ShardedTensor`.

    Raises:
        ValueError: If `input_fn` or `output_fn` does not take three arguments.

    Example:
        ```python
        def by_rows(name, layer, mesh):
            if isinstance(layer, nn.Linear):
                weight = tshard.distribute_tensor(layer.weight, mesh, [Shard(0)])
                layer.weight = nn.Parameter(weight)

        tshard.distribute_module(model, mesh, by_rows)
        ```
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
    """How one tensor is converted as it enters or leaves a module.

    A plain tensor is taken to be this rank's shard in the layout `given`. It is redistributed to
    `wanted`, and with `is_local` goes on as a plain shard again.
    """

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
    """Pair each given layout with its wanted one."""
    sides = [side if isinstance(side, Sequence) else [side] for side in (given, wanted)]
    if len(sides[0]) != len(sides[1]) or (given is not None and wanted is None):
        raise ValueError(f"give one desired layout for each of {given}, not {wanted}")
    return [_Edge(one, other, is_local) for one, other in zip(*sides, strict=True)]


def _convert_all(mesh: DeviceMesh, edges: Sequence[_Edge], items: Sequence[object]) -> list[object]:
    if len(items) != len(edges):
        raise ValueError(f"{len(items)} tensors cross here, but there are {len(edges)} layouts")
    return [edge.convert(mesh, item) for edge, item in zip(edges, items, strict=True)]


def _first_input(mesh: DeviceMesh, edge: _Edge, module: nn.Module, args: Any) -> object:
    """A forward pre-hook that converts the first positional argument."""
    return edge.convert(mesh, args[0]), *args[1:]


def _outputs(
    mesh: DeviceMesh, edges: Sequence[_Edge], module: nn.Module, args: object, output: object
) -> object:
    """A forward hook that converts the result, or each item of a tuple of results."""
    items = _convert_all(mesh, edges, output if isinstance(output, tuple) else [output])
    return items[0] if len(items) == 1 else tuple(items)


class ParallelStyle(ABC):
    """The base class of the styles that `parallelize_module` applies to modules.

    A subclass defines `_apply(module, device_mesh)`, which changes the module in place and returns
    it.

    Attributes:
        src_data_rank: The rank whose parameter values are used. `parallelize_module` sets it.

    Example:
        ```python
        class Replicated(ParallelStyle):
            def _apply(self, module, device_mesh):
                return tshard.distribute_module(module, device_mesh)
        ```
    """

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
        """Place the parameters, replicating those not named, and hook the input and the output."""
        layouts = {
            name: (placements.get(name, REPLICATE),) for name, _ in module.named_parameters()
        }
        place_params.place_parameters(module, mesh_of(mesh), layouts, self.src_data_rank)
        module.register_forward_pre_hook(partial(_first_input, mesh, edges[0]))
        module.register_forward_hook(partial(_outputs, mesh, edges[1:]))
        return module


class _MatrixStyle(ParallelStyle):
    """What the column-parallel and row-parallel styles share."""

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self._input, self._output, self._is_local = input_layouts, output_layouts, use_local_output

    def _is_table(self, module: nn.Module) -> bool:
        """Whether the module is an `Embedding`, whose weight is a `Linear`'s transposed."""
        if not isinstance(module, (nn.Linear, nn.Embedding)):
            raise NotImplementedError(
                f"{type(self).__name__} takes a Linear or an Embedding, not a "
                f"{type(module).__name__}; shard_module places any parameter"
            )
        return isinstance(module, nn.Embedding)


class ColwiseParallel(_MatrixStyle):
    """Column parallel: shard a `Linear` or an `Embedding` by its output features.

    Args:
        input_layouts: How a plain input lies. By default, `Replicate()`.
        output_layouts: The output's layout. By default, `Shard(-1)`.
        use_local_output: Whether to return this rank's shard as a plain tensor.

    Raises:
        NotImplementedError: When it is applied to any other kind of module.

    Example:
        ```python
        parallelize_module(mlp, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        ```
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        placements = {"weight": Shard(1 if self._is_table(module) else 0), "bias": Shard(0)}
        entry = _Edge(self._input or REPLICATE, REPLICATE, False, vars(module).get("in_features"))
        exit = _Edge(REPLICATE, self._output or Shard(-1), self._is_local)
        return self._shard(module, device_mesh, placements, (entry, exit))


class RowwiseParallel(_MatrixStyle):
    """Row parallel: shard a `Linear` by its input features, or an `Embedding` by its vocabulary.

    Each rank computes a term of the output, and the terms are summed into `output_layouts`.

    Args:
        input_layouts: How a plain input lies. By default, `Shard(-1)`. For an `Embedding` whose
            indices are the same on all ranks, pass `Replicate()`.
        output_layouts: The output's layout. By default, `Replicate()`, which takes an all-reduce. A
            `Shard` takes a reduce-scatter.
        use_local_output: Whether to return this rank's shard as a plain tensor.

    Raises:
        NotImplementedError: When it is applied to any other kind of module.

    Example:
        ```python
        parallelize_module(mlp.down, mesh, RowwiseParallel(output_layouts=Shard(1)))
        ```
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        is_table, width = self._is_table(module), vars(module).get("in_features")
        entry = _Edge(self._input or Shard(-1), REPLICATE if is_table else Shard(-1), False, width)
        exit = _Edge(REPLICATE, self._output or REPLICATE, self._is_local)
        return self._shard(
            module, device_mesh, {"weight": Shard(0 if is_table else 1)}, (entry, exit)
        )


class SequenceParallel(ParallelStyle):
    """Sequence parallel: replicate a module, such as a norm, and run it on each rank's positions.

    A plain input is taken to be this rank's positions already.

    Args:
        sequence_dim: The dim of the input that holds the positions.
        use_local_output: Whether to return this rank's shard as a plain tensor.

    Example:
        ```python
        parallelize_module(layer, mesh, {"norm": SequenceParallel()})
        ```
    """

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self._split, self._is_local = Shard(sequence_dim), use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        split = self._split
        edges = _Edge(split, split, False), _Edge(split, split, self._is_local)
        return self._shard(module, device_mesh, {}, edges)


class PrepareModuleInput(ParallelStyle):
    """Redistribute a module's inputs before each call, without sharding its parameters.

    Args:
        input_layouts: How each positional input lies if it is plain. None passes an input on as it
            is.
        desired_input_layouts: The layout to bring each of them to.
        input_kwarg_layouts: How keyword inputs lie if they are plain, by name.
        desired_input_kwarg_layouts: The layouts to bring those to, by name.
        use_local_output: Whether the module gets the converted inputs as plain shards.

    Raises:
        ValueError: If there is not one desired layout for each input layout, or, in a call, not one
            layout for each positional input.

    Example:
        ```python
        gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        parallelize_module(layer, mesh, {"attention": gather})
        ```
    """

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
    """Redistribute a module's outputs after each call, without sharding its parameters.

    Args:
        output_layouts: How each output lies if it is plain. None passes an output on as it is.
        desired_output_layouts: The layout to bring each of them to.
        use_local_output: Whether to return the converted outputs as plain shards.

    Raises:
        ValueError: If there is not one desired layout for each output layout, or, in a call, not
            one layout for each output.

    Example:
        ```python
        split = PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1))
        parallelize_module(model, mesh, {"embedding": split})
        ```
    """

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
    """Redistribute both the inputs and the outputs of a module, without sharding its parameters.

    Args:
        output_layouts: How each output lies if it is plain. None passes an output on as it is.
        desired_output_layouts: The layout to bring each output to.
        use_local_output: Whether to return the converted outputs as plain shards.
        use_local_input: Whether the module gets the converted inputs as plain shards.
        **inputs: The layout arguments of `PrepareModuleInput`.

    Raises:
        ValueError: If there is not one desired layout for each given layout.

    Example:
        ```python
        style = PrepareModuleInputOutput(
            input_layouts=Shard(1),
            desired_input_layouts=Replicate(),
            output_layouts=Replicate(),
            desired_output_layouts=Shard(1),
        )
        ```
    """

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
    """Apply tensor parallel styles to a module or to its submodules, in place.

    A name that matches no submodule gives a warning.

    Args:
        module: The module.
        device_mesh: A mesh of one axis, such as `mesh["tp"]`. By default, that of the enclosing
            `with mesh:`.
        parallelize_plan: One style for the module itself, or styles by submodule name. Each dotted
            part of a name is a glob pattern, so `*` stands for one part.
        src_data_rank: The rank whose parameter values are used. With None, each rank keeps a part
            of its own, and nothing is sent.

    Returns:
        The same module.

    Raises:
        ValueError: If the mesh has more than one axis.
        TypeError: If the plan holds anything but the styles of `tshard.parallel`.

    Example:
        ```python
        plan = {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], plan)
        ```
    """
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
    """A context that changes nothing, for programs written for DTensor.

    In tshard a cross-entropy on logits that are sharded by class never gathers them, with or
    without this context.

    Example:
        ```python
        with loss_parallel():
            F.cross_entropy(logits, labels).backward()
        ```
    """
    yield
