"""Setting a model's tensor parallel layers up: regions, plain blocks and sequence parallel."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from tshard.comm.mesh import Axes, Mesh
from tshard.parallel.fsdp.param_groups import Blocks, choose_blocks
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.tensor import pins, plain_blocks, promise, regions
from tshard.parallel.wrappers import unwrapped
from tshard.propagation.placements import REPLICATE, Layout, Shard


class TensorLayers:
    """It is made before the model changes, since it may refuse, and attached afterwards."""

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        layouts: Mapping[str, Layout],
        gathered: Axes,
        vouched: Blocks | bool,
    ) -> None:
        self._model, self._mesh = model, mesh
        self._axes = [axis for axis in mesh.axes if axis not in gathered and mesh.shape[axis] > 1]
        self._split_dims: dict[Tensor, int] = {
            parameter: placement.dim
            for name, parameter in model.named_parameters()
            for placement in (layouts[name][axis] for axis in self._axes)
            if isinstance(placement, Shard) and parameter.ndim == 2
        }
        splitting = {a for layout in layouts.values() for a in self._axes if layout[a].is_shard()}
        # If not, an axis is left for context parallel.
        self.splits_all_axes = all(a in splitting or mesh.shape[a] == 1 for a in mesh.inner_axes)
        self._named = [] if isinstance(vouched, bool) else choose_blocks(model, vouched)
        self._trusts_transformers = vouched is not False

    def require_split(self) -> None:
        if len(self._axes) != 1 or not self._split_dims:
            raise ValueError(
                "shard_module: sequence_parallel needs a plan that splits the blocks' linear "
                "layers along one mesh axis, such as the model's tp_plan"
            )

    def attach(self, hooks: ModelHooks, pinned: ModelHooks, by_position: bool) -> None:
        model, split_dims = self._model, self._split_dims
        if not split_dims or self._mesh.coordinate is None:
            return
        theirs = promise.vouched_by_transformers(model, split_dims)
        stacked = [*map(unwrapped, choose_blocks(model, None) or _lone_layers(model))]
        vouched = [block for block in stacked if block in theirs and self._trusts_transformers]
        vouched = [*dict.fromkeys([*map(unwrapped, self._named), *vouched])]
        found = regions.find_regions(model, split_dims)
        if by_position:
            self._split_by_position(pinned, [*dict.fromkeys([*stacked, *vouched])])
        in_blocks = {module for block in vouched for module in block.modules()}
        for region in found:
            if region.module in in_blocks or (region.columns and region.rows):
                regions.attach(region, hooks)
        is_first = True
        for block in vouched:
            below = {*block.modules()}
            if own := [region for region in found if region.module in below]:
                plain_blocks.attach(plain_blocks.PlainBlock(block, own, is_first), hooks)
                is_first = False

    def _split_by_position(self, hooks: ModelHooks, blocks: list[nn.Module]) -> None:
        """The residual stream is split by position, and each region sees all of it."""
        mesh, (axis,) = self._mesh, self._axes
        for block in blocks:
            pins.split_positions(hooks, mesh, axis, block, before=Shard(1))
            for child in map(unwrapped, block.children()):
                if any(parameter in self._split_dims for parameter in child.parameters()):
                    pins.split_positions(hooks, mesh, axis, child, REPLICATE, Shard(1))


def _lone_layers(model: nn.Module) -> list[nn.Module]:
    """A stack of one layer has no class that repeats."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return next((list(each) for each in lists if len(each) == 1), [])
