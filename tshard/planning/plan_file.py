"""A plan as versioned JSON. People may edit all of it but `solution`, which an edit voids."""

from __future__ import annotations

import ast
import hashlib
import json
import os
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from tshard.core.layouts import make_spec
from tshard.planning.records import Entry, PlanRecord, Solution, describe_tensor
from tshard.propagation.documents import read_document, write_document
from tshard.propagation.graph.prediction import Traffic
from tshard.propagation.placements import Layout, Partial, Placement, Replicate, Shard, describe
from tshard.propagation.topology import Topology

FORMAT, VERSION = "tshard-plan", 1

# Limits on what is read, so that a damaged or hostile file cannot take all memory or time.
_MOST_BYTES = 16 << 20
_LONGEST_FIELD = 1000
_MOST_AXES = 16
_TENSORS = ("parameters", "inputs", "outputs")
_PLACEMENTS: dict[str, Any] = {
    name: kind for kind in (Shard, Replicate, Partial) for name in (kind.__name__, kind.__name__[0])
}
_SOLUTION_TYPES = {
    **dict.fromkeys(("made_for", "status", "graph", "strategies"), str),
    **dict.fromkeys(("collectives", "notes"), list),
    "step_time": (int, float),
    "peak_memory": int,
}


def write_plan(plan: PlanRecord, path: str | os.PathLike[str]) -> None:
    body = _settings(plan)
    body["submodule_inputs"] = {name: describe(p) for name, p in plan.submodule_inputs.items()}
    if plan.solution is not None:
        collectives = [each._asdict() for each in plan.solution.collectives]
        solution = plan.solution._asdict() | {"collectives": collectives}
        body["solution"] = {"made_for": _digest(plan), **solution}
    write_document(path, FORMAT, VERSION, body)


def _settings(plan: PlanRecord) -> dict[str, object]:
    """All that the solution depends on."""
    tensors = {
        section: {
            name: {"tensor": describe_tensor(dtype, shape), "placements": describe(placements)}
            for name, (dtype, shape, placements) in getattr(plan, section).items()
        }
        for section in _TENSORS
    }
    limits = {"memory_budget": plan.memory_budget, "optimizer_states": plan.optimizer_states}
    return {"mesh": list(plan.mesh_shape), **limits, **tensors}


def _digest(plan: PlanRecord) -> str:
    """A hash of the settings. A stored solution is used only if it was made for the same hash."""
    return hashlib.sha256(json.dumps(_settings(plan), sort_keys=True).encode()).hexdigest()[:16]


def read_plan(path: str | os.PathLike[str]) -> PlanRecord:
    document = read_document(path, FORMAT, VERSION, _MOST_BYTES)
    optional = ["memory_budget", "optimizer_states", "outputs", "submodule_inputs", "solution"]
    with _inside(f"{path}"):
        _check_keys(document, ["mesh", "parameters", "inputs"], optional)
        with _inside('"mesh"'):
            if len(_expect(document["mesh"], list)) > _MOST_AXES:
                raise ValueError(f"{len(document['mesh'])} axes are too many")
            mesh = Topology([_count(size, 1) for size in document["mesh"]])
        with _inside('"memory_budget"'):
            budget = document.get("memory_budget")
            budget = None if budget is None else _count(budget, 1)
        with _inside('"optimizer_states"'):
            states = _count(document.get("optimizer_states", 2), 0)
        sections: dict[str, Any] = {}
        for section in (*_TENSORS, "submodule_inputs"):
            sections[section] = {}
            with _inside(f'"{section}"'):
                for name, item in _expect(document.get(section, {}), dict).items():
                    with _inside(f'"{name}"'):
                        read = _entry if section in _TENSORS else _layout
                        sections[section][name] = read(item, mesh)
        plan = PlanRecord(
            mesh.shape, memory_budget=budget, optimizer_states=states, solution=None, **sections
        )
        if document.get("solution") is None:
            return plan
        with _inside('"solution" (which you may delete)'):
            return replace(plan, solution=_solution(document["solution"], _digest(plan)))


@contextmanager
def _inside(place: str) -> Iterator[None]:
    """Put the place in the file before the message of any `ValueError` from the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _expect(item: object, kind: Any) -> Any:
    if not isinstance(item, kind) or isinstance(item, bool):
        names = {dict: "an object", list: "a list", str: "a string", int: "a whole number"}
        raise ValueError(f"expected {names.get(kind, 'a number')}, not {reprlib.repr(item)}")
    return item


def _count(item: object, least: int) -> int:
    number = int(item) if isinstance(item, float) and item.is_integer() else _expect(item, int)
    if not least <= number < 2**63:
        raise ValueError(f"expected a whole number of at least {least}, not {reprlib.repr(item)}")
    return number


def _check_keys(item: Any, required: Sequence[str], optional: Sequence[str] = ()) -> None:
    known = [*required, *optional]
    if unknown := [key for key in _expect(item, dict) if key not in known]:
        raise ValueError(f"unknown key {reprlib.repr(unknown[0])}; the keys are {known}")
    if missing := [key for key in required if key not in item]:
        raise ValueError(f'the key "{missing[0]}" is missing')


def _entry(item: Any, mesh: Topology) -> Entry:
    _check_keys(item, ["tensor", "placements"])
    text = "".join(_expect(item["tensor"], str).split())
    match = len(text) < _LONGEST_FIELD and re.fullmatch(r"(\w+)\[(\d+(?:,\d+)*)?\]", text)
    dtype = vars(torch).get(match[1]) if match else None
    if not match or not isinstance(dtype, torch.dtype):
        raise ValueError(f"{reprlib.repr(text)} is not a tensor such as 'float32[64, 32]'")
    shape = tuple(_count(int(size), 0) for size in re.findall(r"\d+", match[2] or ""))
    return Entry.of(
        make_spec('"placements"', mesh, shape, _layout(item["placements"], mesh), dtype)
    )


def _layout(item: object, mesh: Topology) -> Layout:
    """From text such as `[S(0), R]` or `Shard(0), Replicate()`, or from a list of such parts."""
    parts = item if isinstance(item, list) else [item]
    text = ",".join(_expect(part, str) for part in parts).strip()
    try:
        tree = ast.parse(text if len(text) < _LONGEST_FIELD else "", mode="eval").body
        layout = tuple(map(_placement, getattr(tree, "elts", [tree])))
    except (SyntaxError, KeyError, TypeError, AttributeError, MemoryError, RecursionError):
        raise ValueError(
            f"{reprlib.repr(text)} is not a layout such as '[S(0), R]' or '[Shard(1, groups=3)]'"
        ) from None
    if any(placement.is_partial() for placement in layout):
        raise ValueError(f"{text}: these tensors cannot be Partial; shard or replicate them")
    if len(layout) != mesh.ndim:
        raise ValueError(f"{text} needs one placement for each of the {mesh.ndim} mesh axes")
    return layout


def _placement(tree: Any) -> Placement:
    """One placement from its syntax tree. Only literals are read, so no code in a file can run."""

    def literal(item: ast.expr) -> object:
        return item.id if isinstance(item, ast.Name) else ast.literal_eval(item)

    call: Any = tree if isinstance(tree, ast.Call) else ast.Call(tree, [], [])
    options = {option.arg: literal(option.value) for option in call.keywords}
    placement: Placement = _PLACEMENTS[call.func.id](*map(literal, call.args), **options)
    return placement


def _solution(item: Mapping[str, object], digest: str) -> Solution | None:
    _check_keys(item, list(_SOLUTION_TYPES))
    fields = {key: _expect(item[key], kind) for key, kind in _SOLUTION_TYPES.items()}
    if fields.pop("made_for") != digest:
        return None
    collectives = []
    for each in fields["collectives"]:
        _check_keys(each, Traffic._fields)
        axes = tuple(_count(axis, 0) for axis in _expect(each["axes"], list))
        counts = _count(each["calls"], 0), _count(each["bytes_sent"], 0)
        collectives.append(Traffic(_expect(each["collective"], str), axes, *counts))
    notes = tuple(_expect(note, str) for note in fields["notes"])
    fields.update(collectives=tuple(collectives), notes=notes)
    return Solution(**fields)
