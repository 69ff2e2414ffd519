"""What `explain` records, as plain values, and as a table."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tshard.display import pages
from tshard.display.pictures import draw
from tshard.display.units import show_bytes, show_count, show_seconds
from tshard.propagation.placements import Placement, describe
from tshard.propagation.spec import Shape, Spec
from tshard.tools.origins import Line

_MOST_ITEMS = 3  # Of a bucket's tensors, or a list op's operands, in one row.


class Move(NamedTuple):
    """One tensor's change of layout."""

    shape: Shape
    dtype: str
    mesh_shape: Shape
    before: tuple[Placement, ...]
    after: tuple[Placement, ...]

    @classmethod
    def between(cls, source: Spec, target: Spec) -> Move:
        dtype = str(source.dtype).removeprefix("torch.")
        shape = tuple(source.shape)
        return cls(shape, dtype, source.mesh.shape, source.placements, target.placements)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} {describe(self.before)} -> {describe(self.after)}"


class Alternative(NamedTuple):
    """Another way to run an op. Eager mode considers only some, with an eye on later ops."""

    layouts: str
    cost: float  # Seconds for one call.
    chosen_cost: float  # The same for the way that ran.
    was_considered: bool

    def __str__(self) -> str:
        costs = f"{show_seconds(self.cost)} against {show_seconds(self.chosen_cost)}"
        return f"{self.layouts}, {costs}{'' if self.was_considered else '; needs a redistribute'}"


@dataclass(frozen=True)
class Record:
    """One collective, fallback or repeated op. The guide to debugging has the fields."""

    kind: str
    op: str | None
    reason: str
    operands: tuple[str, ...] = ()
    axes: tuple[int | str, ...] = ()
    moves: tuple[Move, ...] = ()
    nbytes: int = 0
    cost: float = 0.0
    alternative: Alternative | None = None
    line: Line | None = None
    caller: Line | None = None
    module: str | None = None
    is_backward: bool = False


class _Group(NamedTuple):
    """Entries that have one cause, such as the same line in each layer."""

    entry: Record
    calls: int
    nbytes: int
    cost: float

    @property
    def figures(self) -> tuple[str, str, str]:
        if not self.entry.axes:  # What a fallback sends is in the rows of its collectives.
            return "-", str(self.calls), "-"
        sent = "-" if self.entry.kind == "repeat" else show_bytes(self.nbytes)
        return show_seconds(self.cost), str(self.calls), sent

    @property
    def title(self) -> str:
        entry = self.entry
        axes = ", ".join(axis if isinstance(axis, str) else f"axis {axis}" for axis in entry.axes)
        title = f"{entry.kind} over {axes}" if axes else f"fallback: {entry.kind}"
        return title + f" for {entry.op}" * bool(entry.op) + ", in backward" * entry.is_backward

    @property
    def details(self) -> list[tuple[str, str]]:
        entry = self.entry
        details = {
            "at": entry.line and f"{entry.line}  {entry.line.source}".strip(),
            "called from": entry.caller and f"{entry.caller}  {entry.caller.source}".strip(),
            "module": entry.module,
            "operands": _some(entry.operands),
            "moves": _some(entry.moves),
            "why": entry.reason,
            "alternative": entry.alternative,
        }
        return [(label, str(text)) for label, text in details.items() if text]


def _some(items: Sequence[object]) -> str:
    rest = len(items) - _MOST_ITEMS
    return "; ".join(map(str, items[:_MOST_ITEMS])) + f"; and {rest} more" * (rest > 0)


@dataclass(repr=False)
class Report:
    """The collectives, fallbacks and repeated work of one rank, each in the order that they ran.

    `explain` and `dry_run` make reports. Print one for a table with the dearest cause first.

    Attributes:
        collectives: An entry for each collective.
        fallbacks: An entry for each op that had no rule, and so was decomposed or gathered.
        peak_bytes: The most bytes of tensors that the rank held. Only a dry run sets it.
        repeats: An entry for each op that several ranks computed alike.
        blocks: For the blocks that may run on plain shards: how many calls went each way, and why.
    """

    collectives: list[Record] = field(default_factory=list)
    fallbacks: list[Record] = field(default_factory=list)
    peak_bytes: int | None = None  # Of tensors, in a dry run.
    repeats: list[Record] = field(default_factory=list)
    blocks: Counter[str] = field(default_factory=Counter)

    @property
    def nbytes(self) -> int:
        """What this rank sent to others."""
        return sum(entry.nbytes for entry in self.collectives)

    @property
    def cost(self) -> float:
        """The predicted seconds, if no collective overlaps another."""
        return math.fsum(entry.cost for entry in self.collectives)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, with a picture of each change of layout."""
        pages.save(path, "tshard report", self._body())

    def __repr__(self) -> str:
        groups = self._groups()
        lines = [self._summary(), *self._ways()]
        if groups:
            lines += ["", f"{'predicted':>9}  {'calls':>5}  {'sent':>10}  cause"]
        for group in groups:
            lines.append("{:>9}  {:>5}  {:>10}  {}".format(*group.figures, group.title))
            lines += [f"{label:>15}: {text}" for label, text in group.details]
            lines.append("")
        return "\n".join(lines).rstrip()

    def _repr_html_(self) -> str:
        return pages.fragment(self._body())

    def _summary(self) -> str:
        memory = "" if self.peak_bytes is None else f" Peak memory: {show_bytes(self.peak_bytes)}."
        wasted = show_seconds(math.fsum(entry.cost for entry in self.repeats))
        repeats = f" Work that other ranks repeat: {wasted}." if self.repeats else ""
        return (
            f"{show_count(len(self.collectives), 'collective')}, sending {show_bytes(self.nbytes)} "
            f"in a predicted {show_seconds(self.cost)}; "
            f"{show_count(len(self.fallbacks), 'fallback')}.{repeats}{memory}"
        )

    def _ways(self) -> list[str]:
        return [f"{show_count(calls, 'call')} of {way}." for way, calls in self.blocks.items()]

    def _groups(self) -> list[_Group]:
        """The entries by cause, dearest first."""
        alike: dict[Record, list[Record]] = {}
        for entry in (*self.collectives, *self.fallbacks, *self.repeats):
            # Layers count as one: "layers.3.mlp" becomes "layers.*.mlp".
            pattern = entry.module and re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.module)
            alike.setdefault(replace(entry, module=pattern), []).append(entry)
        groups = [
            _Group(
                common if len({entry.module for entry in entries}) > 1 else entries[0],
                len(entries),
                sum(entry.nbytes for entry in entries),
                math.fsum(entry.cost for entry in entries),
            )
            for common, entries in alike.items()
        ]
        return sorted(groups, key=lambda group: -group.cost)

    def _body(self) -> pages.Html:
        rows = [
            [*group.figures, pages.join([pages.tag("b", group.title), *_html_details(group)])]
            for group in self._groups()
        ]
        table = pages.table(["Predicted", "Calls", "Sent", "Cause"], rows, figures=(0, 1, 2))
        paragraphs = [pages.tag("p", line) for line in (self._summary(), *self._ways())]
        return pages.join([*paragraphs, table if rows else ""])


def _html_details(group: _Group) -> list[pages.Html]:
    parts = [pages.definitions(group.details)]
    for move in group.entry.moves[:1]:
        pictures = [draw(move.shape, move.mesh_shape, side) for side in (move.before, move.after)]
        parts.append(pages.folded("Who holds what, before and after", [p.html for p in pictures]))
    return parts
