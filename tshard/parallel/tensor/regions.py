"""A region is a module with tensor parallel linear layers, such as an attention or an MLP.

Its *columns* are split by their outputs, and its *rows* by their inputs. tshard stands in for their
`forward`, in one of three ways:

- In a block that runs on plain shards they always use products.py.
- Elsewhere they do so only while the region runs on an input that is worth cutting into pieces.
  Each then takes and gives sharded tensors, so it is right whatever code lies between them.
- Otherwise they are torch's own, on the engine.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tshard._torch import autograd, dynamo
from tshard._torch.state_dicts import parameter_table
from tshard.comm.meetings import meet_unless_predicted
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.redistribution import join, redistribute, to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.kernels.backend import is_deterministic
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.tensor import pins
from tshard.parallel.tensor.group import TensorGroup
from tshard.parallel.tensor.products import Columns, Cut, ToSplit, row_product, to_whole
from tshard.propagation.placements import REPLICATE, Placement, Shard
from tshard.propagation.spec import Spec

COLUMN, ROW = 0, 1  # The dim of the weight that is split.


class Region:
    def __init__(self, module: nn.Module, columns: list[nn.Linear], rows: list[nn.Linear]) -> None:
        self.module, self.columns, self.rows = module, columns, rows
        width = columns[0].in_features if columns else None
        # Which columns are taken to read the same input as the first.
        self.together = [index for index, each in enumerate(columns) if each.in_features == width]
        self.cut: Cut | None = None  # Set while products.py is in use.
        self.is_plain = False
        # An activation checkpoint stops short of a block's last product only outside a graph.
        self.leaves_graph = False
        self.forget()

    def forget(self) -> None:
        """Drop what `enter` has computed."""
        self.source: Tensor | None = None
        self.split: Tensor | None = None  # The source, as the split part sees it.
        self.products: list[Tensor | None] = []
        self.carriers: list[Tensor] = []
        self.marks: object = None

    def enter(self, source: Tensor, local: Callable[[Tensor], Tensor]) -> None:
        """Go into the split part. `local` gives a tensor's shard."""
        cut, own = self.cut, _autocast(local(source))
        assert cut is not None
        self.forget()
        self.source = source
        if not (cut.by_position or (cut.pieces > 1 and torch.is_grad_enabled())):
            self.split = ToSplit.apply(own, cut) if own.requires_grad else own
            return
        weights = [_autocast(local(self.columns[index].weight)) for index in self.together]
        row = _autocast(local(self.rows[0].weight)) if self.rows else own.new_empty(0, 0)
        self.split, of_result, of_input, *products = Columns.apply(own, cut, row, *weights)
        self.carriers = [of_result, of_input] if row.requires_grad else []
        self.products = [None] * len(self.columns)
        for index, product in zip(self.together, products, strict=True):
            self.products[index] = product

    def column(self, index: int, source: Tensor, local: Callable[[Tensor], Tensor]) -> Tensor:
        cut, table = self.cut, parameter_table(self.columns[index])
        assert cut is not None
        weight, bias = table["weight"], table["bias"]
        bias = None if bias is None else local(bias)
        if cut.by_position:  # The region has entered, so all inside it is split.
            if source is not self.split:
                return linear(source, weight, bias)
        elif source is not self.source or self.marks != self._marks_of(source):
            self.enter(source, local)
            self.marks = self._marks_of(source)
        product = self.products[index] if self.products else None
        if product is None:
            assert self.split is not None
            return linear(self.split, local(weight), bias)
        self.products[index] = None  # Whoever gets it may write to it.
        return product if bias is None else product + _autocast(bias)

    def row(self, index: int, split: Tensor, weight: Tensor) -> Tensor:
        cut = self.cut
        assert cut is not None
        if cut.pieces == 1 and not cut.by_position:
            return to_whole(linear(split, weight), cut)
        split, carriers, self.carriers = _autocast(split), self.carriers, []
        fits = index == 0 and carriers and carriers[1].numel() == split.numel()
        return row_product(split, _autocast(weight), cut, carriers if fits else [])

    def _marks_of(self, source: Tensor) -> object:
        """They change with whatever would outdate `enter`'s results."""
        if torch.compiler.is_compiling():
            return None
        weights = [parameter_table(column).get("weight") for column in self.columns]
        versions = [(id(t), autograd.version_of(t)) for t in (source, *weights) if t is not None]
        return versions, torch.is_grad_enabled(), torch.is_autocast_enabled(source.device.type)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"cut": None}


def _autocast(tensor: Tensor) -> Tensor:
    """What autocast would hand to a product. It does not reach into a Function's backward."""
    device = tensor.device.type
    if device == "meta" or tensor.dtype is torch.float64 or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device))


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _usual(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _run_column(region: Region, index: int, module: nn.Linear, input: Tensor) -> Tensor:
    cut = region.cut
    if cut is None:
        return _usual(module, input)  # type: ignore[no-any-return]
    if not region.is_plain:
        return _column_on_engine(region, index, module, input)
    if cut.by_position or torch.is_grad_enabled():
        return region.column(index, input, _itself)
    table = parameter_table(module)
    return linear(input, table["weight"], table["bias"])


def _run_row(region: Region, index: int, module: nn.Linear, input: Tensor) -> Tensor:
    if region.cut is None:
        return _usual(module, input)  # type: ignore[no-any-return]
    if not region.is_plain:
        return _row_on_engine(region, index, module, input)
    table = parameter_table(module)
    run = _row_outside_graph if region.leaves_graph else Region.row
    result, bias = run(region, index, input, table["weight"]), table["bias"]
    return result if bias is None else result + _autocast(bias)


def _row_outside_graph(region: Region, index: int, split: Tensor, weight: Tensor) -> Tensor:
    return region.row(index, split, weight)


def _run_region(region: Region, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    cut = region.cut
    if region.is_plain:
        if cut is not None and cut.by_position:  # Its code must see the whole length.
            name = "" if args else next(iter(kwargs))
            region.enter(args[0] if args else kwargs[name], _itself)
            args = (region.split, *args[1:]) if args else args
            kwargs = kwargs if args else {**kwargs, name: region.split}
        result = forward(*args, **kwargs)
        if region.source is not None:
            region.forget()
        return result
    if cut is not None or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    region.cut = _cut_on_engine(region, args[0] if args else next(iter(kwargs.values()), None))
    try:
        return forward(*args, **kwargs)
    finally:
        if region.cut is not None:
            region.cut = None
            region.forget()


# On the engine.


def group_of(mesh: Mesh) -> TensorGroup:
    groups = mesh.own(_Groups)
    if groups.only is None:
        groups.only = TensorGroup(mesh)
    return groups.only


class _Groups:
    only: TensorGroup | None = None


def split_of(weight: object, dim: int) -> Spec | None:
    """The weight's spec, if it is split evenly along this dim, over a mesh of one axis."""
    if type(weight) is not ShardedTensor or weight._value.is_traced:
        return None
    spec = weight._value.spec
    is_split = spec.mesh.ndim == 1 and spec.placements[0].is_shard(dim) and spec.is_even
    return spec if is_split and not mesh_in(spec).local_axes else None


def _is_whole_on(mesh: object, tensor: object) -> bool:
    if type(tensor) is ShardedTensor:
        return tensor._value.spec.mesh is mesh and not tensor._value.spec.shard_axes
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _cut_on_engine(region: Region, source: Any) -> Cut | None:
    spec = split_of(parameter_table(region.rows[0]).get("weight"), ROW) if region.rows else None
    if spec is None or not (region.columns and _is_whole_on(spec.mesh, source) and source.ndim > 1):
        return None
    group = group_of(mesh_in(spec))
    pieces = group.pieces_for(source.numel() * source.element_size())
    if pieces == 1 or is_deterministic() or autograd.is_transforming():
        return None
    weights = [split_of(parameter_table(each).get("weight"), COLUMN) for each in region.columns]
    if not all(weights) or any(map(pins.has_pins, region.module.modules())):
        return None
    meet_unless_predicted(group.mesh, (0,), group.mesh.group((0,)))
    return Cut(group, pieces, by_position=False)


def _shard_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor
    is_pending = spec_of(tensor).partial_axes
    return to_local(redistribute(tensor, None, [REPLICATE]) if is_pending else tensor)


def _as_features(placement: Placement, dim: int) -> Shard:
    assert isinstance(placement, Shard)
    return Shard(dim, placement.groups, placement.unit)


def _column_on_engine(region: Region, index: int, module: nn.Linear, source: Tensor) -> Tensor:
    table = parameter_table(module)
    spec, bias = split_of(table.get("weight"), COLUMN), table.get("bias")
    is_bias_alike = bias is None or (spec and getattr(bias, "placements", ()) == spec.placements)
    is_first_kind = module.in_features == region.columns[0].in_features
    if not (spec and is_bias_alike and is_first_kind and _is_whole_on(spec.mesh, source)):
        return _usual(module, source)  # type: ignore[no-any-return]
    own, shape = region.column(index, source, _shard_of), (*source.shape[:-1], spec.shape[0])
    layout = [_as_features(spec.placements[0], len(shape) - 1)]
    return join(own, Spec(spec.mesh, shape, layout, own.dtype))


def _row_on_engine(region: Region, index: int, module: nn.Linear, split: Tensor) -> Tensor:
    table = parameter_table(module)
    spec, bias = split_of(table.get("weight"), ROW), table.get("bias")
    its = spec_of(split) if type(split) is ShardedTensor and split.ndim > 1 else None
    if not (spec and its and its.mesh is spec.mesh) or its.placements != (
        _as_features(spec.placements[0], its.ndim - 1),
    ):
        return _usual(module, split)  # type: ignore[no-any-return]
    own = region.row(index, _shard_of(split), _shard_of(table["weight"]))
    result: Tensor = join(own, Spec(spec.mesh, own.shape, None, own.dtype))
    return result if bias is None else result + _autocast(bias)


def find_regions(model: nn.Module, split_dims: Mapping[Tensor, int]) -> list[Region]:
    """`split_dims` has, for each weight that tensor parallel splits, the dim."""
    regions, seen = [], set[nn.Module]()
    for module in model.modules():
        layers: dict[int | None, list[nn.Linear]] = {COLUMN: [], ROW: [], None: []}
        for child in module.children():
            is_linear = type(child) is nn.Linear and "forward" not in vars(child)
            if is_linear and isinstance(child, nn.Linear) and child not in seen:
                layers[split_dims.get(child.weight)].append(child)
                seen.add(child)
        if layers[COLUMN] or layers[ROW]:
            regions.append(Region(module, layers[COLUMN], layers[ROW]))
    return regions


def attach(region: Region, hooks: ModelHooks) -> None:
    own = vars(region.module).get("forward") or partial(_usual, region.module)
    hooks.set(region.module, "forward", partial(_run_region, region, own))
    for run, layers in ((_run_column, region.columns), (_run_row, region.rows)):
        for index, layer in enumerate(layers):
            hooks.set(layer, "forward", partial(run, region, index, layer))


for _function in (_row_outside_graph, _cut_on_engine, _column_on_engine, _row_on_engine):
    dynamo.keep_from_dynamo(_function)
