"""Which rank holds what: a grid for the terminal, for rich and for notebooks."""

from __future__ import annotations

import colorsys
import importlib.util
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tshard.core.layouts import as_placements, make_spec
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.display import pages
from tshard.propagation.placements import Partial, describe
from tshard.propagation.spec import Coordinate, Spec
from tshard.propagation.topology import Topology

MOST_ROWS, MOST_COLUMNS = 16, 8  # Of a picture's grid. Further ones are shown as "...".


def draw(
    tensor: ShardedTensor | Sequence[int],
    mesh_shape: int | Sequence[int] | None = None,
    placements: Sequence[object] | None = None,
) -> Picture:
    """Draw which rank holds which part of a tensor.

    Nothing is communicated, and a bare shape needs no process group.

    Args:
        tensor: A `ShardedTensor`, or the shape of a whole tensor.
        mesh_shape: With a shape, the size of each mesh axis.
        placements: With a shape, one for each mesh axis. By default, all are `Replicate()`.

    Returns:
        A picture. `print` it, call its `show()` for colours, or make it the last value of a
            notebook cell.

    Raises:
        TypeError: If it gets neither a `ShardedTensor` alone, nor a shape with a mesh shape.
        ValueError: If the placements do not fit the shapes.

    Example:
        ```python
        print(tshard.draw((5, 4), (2, 2), [Shard(0), Shard(1)]))
        ```
    """
    if isinstance(tensor, ShardedTensor) and mesh_shape is None and placements is None:
        return picture_of(spec_of(tensor))
    is_shape = isinstance(tensor, Sequence) and all(type(n) is int and n >= 0 for n in tensor)
    if not is_shape or mesh_shape is None:
        raise TypeError(
            "draw takes a ShardedTensor alone, or a shape, a mesh shape and placements, as in "
            f"draw((5, 4), (2,), [Shard(0)]); got a {type(tensor).__name__} and {mesh_shape}"
        )
    mesh = Topology(mesh_shape)
    layout = as_placements(placements, mesh)
    return picture_of(make_spec("draw", mesh, tuple(tensor), layout, torch.float32))


class _Cell(NamedTuple):
    text: str
    colour: str = ""


@dataclass(frozen=True, repr=False)
class Picture:
    """Each cell names the ranks that hold a block. The first row and column give its indices."""

    title: str
    grid: list[list[_Cell]]
    notes: list[str]

    def show(self) -> None:
        """Print it, in colour if rich is installed (`pip install rich`)."""
        if importlib.util.find_spec("rich") is None:
            print(self)
        else:
            importlib.import_module("rich").print(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write it as one self-contained page."""
        pages.save(path, "tshard layout", self.html)

    def __repr__(self) -> str:
        widths = [max(len(cell.text) for cell in cells) for cells in zip(*self.grid, strict=True)]
        rule = " " * sum(widths[:1]) + " +" + "".join("-" * (w + 2) + "+" for w in widths[1:])
        lines = [self.title]
        for i, row in enumerate(self.grid):
            label, *cells = (cell.text.center(w) for cell, w in zip(row, widths, strict=True))
            lines += [(" | " if i else "   ").join([label, *cells, ""]).rstrip(), rule]
        return "\n".join([*lines, *self.notes])

    def __rich__(self) -> Any:
        from rich import box, console, table, text

        header, *rows = self.grid or [[]]
        grid = table.Table(box=box.SQUARE, show_lines=True, padding=0)
        for cell in header:
            grid.add_column(text.Text(f" {cell.text} "), justify="center", overflow="fold")
        for row in rows:
            styles = [cell.colour and f"#111111 on {cell.colour}" for cell in row]
            grid.add_row(*(text.Text(f" {c.text} ", s) for c, s in zip(row, styles, strict=True)))
        return console.Group(text.Text(self.title, "bold"), grid, *map(text.Text, self.notes))

    @property
    def html(self) -> pages.Html:
        def cell(row: int, column: int) -> pages.Html:
            text, colour = self.grid[row][column]
            style = colour and f"background: {colour}"
            return pages.tag("td" if row and column else "th", text, style=style)

        rows = [
            pages.tag("tr", *(cell(i, j) for j in range(len(row))))
            for i, row in enumerate(self.grid)
        ]
        notes = [pages.tag("p", note) for note in self.notes]
        caption = pages.tag("figcaption", self.title)
        return pages.tag("figure", caption, pages.tag("table", *rows), *notes)

    def _repr_html_(self) -> str:
        return pages.fragment(self.html)


class _Run(NamedTuple):
    """Consecutive indices of a dim, and the index along each of its axes that holds them."""

    label: str
    holder: dict[int, int]


def picture_of(spec: Spec) -> Picture:
    """The grid for a spec, with a cell for each block that has one set of holders."""
    mesh = spec.mesh
    title = f"{list(spec.shape)} as {describe(spec.placements)}"
    title += f" on {' x '.join(map(str, mesh.shape))} ranks"
    if not spec.numel:
        return Picture(title, [], ["The tensor has no elements."])
    coordinates = mesh.peers((0,) * mesh.ndim, range(mesh.ndim))
    ranks = dict(zip(coordinates, getattr(mesh, "ranks", range(mesh.size)), strict=True))

    # Columns run along one dim and rows along the others that are sharded; a matrix looks like one.
    sharded = [dim for dim in range(spec.ndim) if spec.axes_of(dim)]
    across = sharded[-1:] if spec.ndim > 2 and len(sharded) > 1 else list(range(spec.ndim))[-1:]
    down = [dim for dim in sharded if dim not in across] or [0] * (spec.ndim > 1)
    rows, columns = _lines(spec, down, MOST_ROWS), _lines(spec, across, MOST_COLUMNS)

    corner = " \\ ".join(", ".join(f"dim {dim}" for dim in dims) for dims in (down, across) if dims)
    grid = [[_Cell(corner), *(_Cell(column.label if column else "...") for column in columns)]]
    for row in rows:
        cells = [
            _holders(spec, row.holder | column.holder, ranks) if row and column else _Cell("...")
            for column in columns
        ]
        grid.append([_Cell(row.label if row else "..."), *cells])
    idle = [rank for at, rank in ranks.items() if 0 in spec.local_shape(at)]
    return Picture(title, grid, [f"Ranks that hold nothing: {_listed(idle)}"] if idle else [])


def _lines(spec: Spec, dims: list[int], most: int) -> list[_Run | None]:
    """The rows or the columns. None stands for those that are left out."""
    per_dim = [list(itertools.islice(_runs(spec, dim), most + 1)) for dim in dims]
    lines: list[_Run | None] = [
        _Run(
            ", ".join(run.label for run in runs),
            {axis: index for run in runs for axis, index in run.holder.items()},
        )
        for runs in itertools.islice(itertools.product(*per_dim), most + 1)
    ]
    return lines if len(lines) <= most else [*lines[:most], None]


def _runs(spec: Spec, dim: int) -> Iterator[_Run]:
    """Cut a dim into its runs of consecutive indices that have one holder, in order."""
    axes, sizes = spec.axes_of(dim), [factor.size for factor in spec.factors[dim]]
    held = {at: spec.spans(dim, at) for at in spec.mesh.peers((0,) * spec.mesh.ndim, axes)}
    steps = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    start = 0
    while start < spec.shape[dim]:
        # The index `start` as one index into each of the dim's factors.
        digits = [start // step % size for step, size in zip(steps, sizes, strict=True)]
        at, spans = next(
            (at, spans)
            for at, spans in held.items()
            if all(0 <= d - first < n for d, (_, first, n) in zip(digits, spans, strict=True))
        )
        # The run ends with the innermost factor that this rank does not hold in full.
        cut = max((i for i, (size, _, n) in enumerate(spans) if n < size), default=0)
        stop = start + spans[cut][2] * steps[cut]
        yield _Run(f"{start}:{stop}", {axis: at[axis] for axis in axes})
        start = stop


def _holders(spec: Spec, holder: dict[int, int], ranks: dict[Coordinate, int]) -> _Cell:
    """Replicas are listed; the terms of a pending reduction are shown as that reduction."""
    mesh = spec.mesh
    first = tuple(holder.get(axis, 0) for axis in range(mesh.ndim))
    copying = [axis for axis, p in enumerate(spec.placements) if p.is_replicate()]
    terms = [
        _listed([ranks[at] for at in mesh.peers(term, copying)])
        for term in mesh.peers(first, spec.partial_axes)
    ]
    kinds = dict.fromkeys(p.reduce_op for p in spec.placements if isinstance(p, Partial))
    shown = "; ".join(terms if len(terms) <= 4 else [*terms[:2], "...", terms[-1]])
    # Steps of the golden ratio keep the hues of nearby shards apart.
    shard = sum(holder[a] * mesh.count([b for b in holder if b > a]) for a in holder)
    rgb = colorsys.hls_to_rgb((0.58 + shard * 0.618) % 1, 0.82, 0.7)
    colour = "#" + "".join(f"{round(255 * part):02x}" for part in rgb)
    return _Cell(f"{'/'.join(kinds)}({shown})" if kinds else shown, colour)


def _listed(ranks: list[int]) -> str:
    """Ranks as short text: "0,1,2", or "0,2,...,14" for more than four."""
    if len(ranks) <= 4:
        return ",".join(map(str, ranks))
    is_regular = len({b - a for a, b in itertools.pairwise(ranks)}) == 1
    count = "" if is_regular else f" ({len(ranks)} ranks)"
    return f"{ranks[0]},{ranks[1]},...,{ranks[-1]}{count}"
