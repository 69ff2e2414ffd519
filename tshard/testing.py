"""Check a sharding rule on real numbers: every strategy against the op on whole tensors."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tshard.comm.agreement import gather_objects
from tshard.comm.mesh import Mesh, mesh_of
from tshard.kernels.backend import compute_dtype
from tshard.local.site import Deferred, Site, function_at
from tshard.propagation.call import Call, leaves, map_leaves
from tshard.propagation.choices import combine, partial_choices
from tshard.propagation.placements import REDUCE_OPS, Partial
from tshard.propagation.propagate import assemble
from tshard.propagation.registry import overloads_of, parts_of
from tshard.propagation.rule import Choice, Part
from tshard.propagation.schemas import CustomOp, Op, OpPacket
from tshard.propagation.spec import Coordinate, Spec
from tshard.propagation.strategies import OpStrategy, Strategy, TupleStrategy
from tshard.propagation.topology import Topology
from tshard.tools.shards import region_of, settled, shard_of

__all__ = ["check_rule"]

_PARTIALS = [Partial(reduce_op) for reduce_op in REDUCE_OPS]
_Outcome = list[Tensor | None] | str  # One rank's results and written operands, or its error.


def check_rule(
    op: Op | OpPacket | CustomOp,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    mesh: DeviceMesh | int | Sequence[int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> list[Strategy]:
    """Check an op's sharding rule, by running every strategy against the op on whole tensors.

    Each factor is sharded plainly, in groups and in units, and each pending reduction that the rule
    lets through arrives as unequal terms. The arguments are left as they are.

    Args:
        op: A custom op, or one from `torch.ops`.
        args: Its arguments, with plain tensors. Small, random ones of unequal sizes show most.
        kwargs: Its keyword arguments.
        mesh: A DeviceMesh, whose ranks must all make this call with the same values. Or else a
            shape, whose ranks take turns in this process. By default, shapes are picked to give
            even, uneven and empty shards, and then 2x2.
        rtol: The relative tolerance. The default suits each result's dtype.
        atol: The absolute tolerance. The default is about `rtol` times a result's largest value.

    Returns:
        The strategies that ran.

    Raises:
        AssertionError: If a strategy gives a wrong result. It names the first such strategy.
        TypeError: If `op` has several overloads, or `args` is not a sequence with plain tensors.
        ValueError: If the op has no rule for this call.

    Example:
        ```python
        check_rule(torch.ops.aten.mm.default, (torch.randn(5, 3), torch.randn(3, 4)))
        ```
    """
    overloads = overloads_of(op)
    if len(overloads) != 1:
        raise TypeError(f"{op} has several overloads; pass one of {[str(o) for o in overloads]}")
    if isinstance(args, Tensor) or any(hasattr(t, "placements") for t in leaves(args, Tensor)):
        raise TypeError("check_rule takes a tuple of arguments, with plain tensors")
    sample = _Sample(overloads[0], args, kwargs or {}, rtol, atol)
    with torch.no_grad(), torch.random.fork_rng(sample.gpus):
        if isinstance(mesh, DeviceMesh):
            return sample.check(mesh_of(mesh))
        shapes = sample.telling_shapes() if mesh is None else [mesh]
        return [s for shape in shapes for s in sample.check(_Imagined(shape, sample.device_type))]


class _Imagined(Topology):
    """A mesh whose ranks take turns in this process."""

    def __init__(self, shape: int | Sequence[int], device_type: str) -> None:
        super().__init__(shape)
        self.device_type, self.axes = device_type, tuple(range(self.ndim))


class _NotYet(Exception):
    """A rank wants statistics from one that has not had its turn."""


class _Turn(Site):
    """A rank's attempt to run. It leaves its statistics on a board, for the others' next turns."""

    board: dict[tuple[int, Coordinate], Tensor]
    exchanges = 0

    def stack(self, statistics: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
        self.exchanges += 1
        self.board[self.exchanges, self.here] = statistics.clone()
        keys = [
            (self.exchanges, at) for at in self.mesh.peers(self.here, axes or self.exchange_axes)
        ]
        if not all(key in self.board for key in keys):
            raise _NotYet
        return torch.stack([self.board[key] for key in keys])


class _Sample:
    """One call of an op on whole tensors, against which the strategies are checked."""

    def __init__(
        self, op: Op, args: Any, kwargs: Any, rtol: float | None, atol: float | None
    ) -> None:
        self.op, self.rtol, self.atol = op, rtol, atol
        self.arguments = map_leaves(
            lambda t: t.detach().resolve_conj().resolve_neg(), (tuple(args), dict(kwargs)), Tensor
        )
        self.wholes: list[Tensor] = list(leaves(self.arguments, Tensor))
        self.gpus = sorted({t.device.index for t in self.wholes if t.is_cuda})
        self.device_type = "cuda" if self.gpus else "cpu"

    def plan(self, mesh: Topology) -> tuple[Call, Sequence[Part]]:
        specs = map_leaves(
            lambda t: Spec(mesh, t.shape, None, t.dtype, t.stride()), self.arguments, Tensor
        )
        call = Call(self.op, *specs)
        parts = parts_of(call)
        if not parts:
            raise ValueError(f"{call} has no rule to check; give it one with tshard.register_rule")
        return call, parts

    def telling_shapes(self) -> list[int | tuple[int, ...]]:
        """For each factor, the fewest ranks that leave it uneven, and that leave one empty."""
        call, parts = self.plan(_Imagined(1, self.device_type))
        counts = {2, 3}
        for size in {size for part in parts for size in _factor_sizes(call, part).values() if size}:
            counts.add(next((n for n in range(2, size) if size % -(-size // n)), 2))
            counts.add(next(n for n in itertools.count(2) if -(-size // n) * (n - 1) >= size))
        return [*sorted(counts), (2, 2)]

    def run(self, call: Call, function: Any, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """The results, then the operands that were written, from one state of the generators."""
        stand_ins = iter(tensors)
        args, kwargs = map_leaves(lambda _: next(stand_ins), self.arguments, Tensor)
        args, kwargs = map_leaves(lambda g: g.clone_state(), (args, kwargs), torch.Generator)
        torch.default_generator.manual_seed(0)
        for index in self.gpus:
            torch.cuda.default_generators[index].manual_seed(0)
        returned = function(*args, **kwargs)
        results: list[Tensor | None] = []
        if not call.written or returned is not None:
            tree = call.result_tree
            pairs = [(tree, returned)]
            if isinstance(tree, (list, tuple)):
                pairs = list(zip(tree, returned, strict=True))
            results = [item for spec, item in pairs if isinstance(spec, Spec)]
        results = [item() if isinstance(item, Deferred) else item for item in results]
        return [*results, *(tensors[i] for i in call.written)]

    def check(self, mesh: Topology) -> list[Strategy]:
        """Try every strategy on one mesh, and raise at the first that is wrong."""
        call, parts = self.plan(mesh)
        copies = [t.clone() if i in call.written else t for i, t in enumerate(self.wholes)]
        expected = self.run(call, self.op, copies)
        every = [list(_strategies(call, part)) for part in parts]
        # The elements of a list go through their strategies out of step, so their layouts mix.
        for turn in range(max(map(len, every))):
            chosen = [own[(turn + i) % len(own)] for i, own in enumerate(every)]
            if problem := self.try_out(call, chosen, expected):
                shown = "; ".join(str(strategy).partition("  (")[0] for strategy in chosen)
                rules = " and ".join(dict.fromkeys(f"`{part.rule}`" for part in parts))
                raise AssertionError(
                    f"the rule {rules} of {self.op} is wrong\n  call:     {call}\n"
                    f"  strategy: {shown}, on a mesh of shape {mesh.shape}\n  problem:  {problem}"
                )
        return [strategy for own in every for strategy in own]

    def try_out(
        self, call: Call, chosen: Sequence[Strategy], expected: Sequence[Tensor | None]
    ) -> str | None:
        """Run one strategy for each part of the call on all ranks. Say what is wrong, if any is."""
        mesh: Any = call.mesh
        selection = assemble(call, TupleStrategy([OpStrategy([s]) for s in chosen]))
        layouts, wholes = list(call.operands), list(self.wholes)
        for strategy in chosen:
            assert strategy.part is not None
            for own, operand in enumerate(strategy.part.operands):
                layouts[operand] = strategy.input_specs[own]
                if own in strategy.part.rule.unread:  # Then other values must do as well.
                    wholes[operand] = torch.ones_like(wholes[operand])

        def outcome(site: Site) -> _Outcome:
            pairs = enumerate(zip(wholes, layouts, strict=True))
            shards = [shard_of(whole, spec, site.here, seed) for seed, (whole, spec) in pairs]
            try:
                return self.run(call, function_at(site), shards)
            except _NotYet:
                raise
            except Exception as error:
                shapes = [list(shard.shape) for shard in shards]
                return f"on shards of shapes {shapes} it raised {type(error).__name__}: {error}"

        everyone = mesh.peers((0,) * mesh.ndim, mesh.axes)
        outcomes: dict[Coordinate, _Outcome] = {}
        if not isinstance(mesh, Mesh):
            # Ranks take turns. One that needs another's statistics gives up, and runs again from
            # the start in the next round, by when those are on the board.
            board: dict[tuple[int, Coordinate], Tensor] = {}
            while waiting := [here for here in everyone if here not in outcomes]:
                progress = len(board) + len(outcomes)
                for here in waiting:
                    turn = _Turn(call, selection, mesh, here)
                    turn.board = board
                    with contextlib.suppress(_NotYet):
                        outcomes[here] = outcome(turn)
                if progress == len(board) + len(outcomes):
                    outcomes |= dict.fromkeys(waiting, "it waits for a rank that never answers")
        elif mesh.coordinate is None:
            return None
        else:  # Every rank judges all of them, so all raise or none does.
            own_outcome = map_leaves(
                Tensor.cpu, outcome(Site(call, selection, mesh, mesh.coordinate)), Tensor
            )
            outcomes = dict(
                zip(everyone, gather_objects(own_outcome, mesh, "check_rule"), strict=True)
            )

        for here, found in outcomes.items():
            if isinstance(found, str):
                return f"at mesh coordinate {here}, {found}"
        specs = {f"result {i}": spec for i, spec in enumerate(selection.output_specs)}
        specs = specs if len(expected) > len(call.written) else {}
        specs |= {f"written operand {i}": layouts[i] for i in call.written}
        for i, ((name, spec), whole) in enumerate(zip(specs.items(), expected, strict=True)):
            shards: Any = {here: found[i] for here, found in outcomes.items()}
            if whole is not None and (problem := self.compare(call, whole.cpu(), spec, shards)):
                return f"{name} {problem}"
        return None

    def compare(
        self, call: Call, whole: Tensor, spec: Spec, shards: dict[Coordinate, Tensor]
    ) -> str | None:
        """Say how all ranks' shards of a result differ from their parts of `whole`, if they do."""
        if whole.shape != spec.shape and not spec.is_replicated:
            return f"has shape {list(whole.shape)}, but the op's fake kernel gives {spec}"
        regions = {here: region_of(whole, spec, here) for here in shards}
        for here, shard in shards.items():
            if shard is None or shard.shape != regions[here].shape:
                found = "is missing" if shard is None else f"has shape {list(shard.shape)}"
                return f"{found} at mesh coordinate {here}, not {list(regions[here].shape)}"
        if call.schema.name.startswith(("empty", "new_empty")):
            return None
        dtype = compute_dtype(whole.dtype)
        for here, shard in settled(
            {k: v.to("cpu", dtype) for k, v in shards.items()}, spec
        ).items():
            region = regions[here].to(dtype)
            if torch.equal(shard, region):
                continue
            wrong = shard != region
            if dtype.is_floating_point or dtype.is_complex:
                wrong = ~torch.isclose(shard, region, *self.tolerances(whole), equal_nan=True)
            if wrong.any():
                return (
                    f"differs at mesh coordinate {here} in {int(wrong.sum())} of {wrong.numel()} "
                    f"elements, such as {shard[wrong][0].item()} for {region[wrong][0].item()}"
                )
        return None

    def tolerances(self, whole: Tensor) -> tuple[float, float]:
        """A sum in another order is off by a little of its terms' size, not of its own."""
        floats = [t for t in (whole, *self.wholes) if t.is_floating_point() or t.is_complex()]
        eps = max(torch.finfo(t.dtype).eps for t in floats)
        sizes = [t.to(compute_dtype(t.dtype)).abs().nan_to_num(0, 0) for t in floats]
        largest = [float(size.max()) if size.numel() else 0.0 for size in sizes]
        rtol = eps**0.6 if self.rtol is None else self.rtol
        return rtol, rtol * largest[0] + 4 * eps * max(largest) if self.atol is None else self.atol


def _factor_sizes(call: Call, part: Part) -> dict[str, int]:
    specs = [*(call.operands[i] for i in part.operands), *(call.results[i] for i in part.results)]
    return {
        name: spec.shape[dim] // max(outer * inner, 1)
        for places, spec in zip(part.rule.places, specs, strict=True)
        for name, (dim, outer, inner) in places.items()
    }


def _strategies(call: Call, part: Part) -> Iterator[Strategy]:
    """Each distinct strategy of a rule: replicated, partial, and each factor cut in three ways."""
    rule = part.rule
    choices: list[Choice] = [rule.replicate(), *partial_choices(rule, _PARTIALS)]
    for name, size in _factor_sizes(call, part).items():
        choices += [rule.shard(name)] * (size > 0)
        divisor = next((n for n in range(2, math.isqrt(size) + 1) if size % n == 0), None)
        if divisor:
            choices += [rule.shard(name, groups=divisor), rule.shard(name, unit=divisor)]
    layouts = [[call.operands[i]] for i in part.operands]
    results, seen = [call.results[i] for i in part.results], set()
    for picks in itertools.product(choices, repeat=call.mesh.ndim):
        strategy = combine(part, picks, layouts, results)
        if strategy and (key := (strategy.input_specs, strategy.output_specs)) not in seen:
            seen.add(key)
            yield strategy
