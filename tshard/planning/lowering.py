"""A model that runs its plan's program: one autograd node, and no dispatch for each op."""

from __future__ import annotations

import warnings
import zlib
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from tshard import events
from tshard._torch.autograd import Context, Function
from tshard.comm.agreement import gather_objects, require_same
from tshard.comm.mesh import Mesh, mesh_in, mesh_of
from tshard.core.redistribution import moved
from tshard.core.tensor import ShardedTensor, value_of, wrap
from tshard.core.value import Value
from tshard.parallel.place_params import place_parameters, resolve_plan
from tshard.parallel.state import states_in
from tshard.planning.applying import check_fit
from tshard.planning.capture import Capture, capture
from tshard.planning.frozen import FrozenState
from tshard.planning.naming import PLAIN, name_inputs
from tshard.planning.program import Program, Registers, with_same_masks
from tshard.planning.progress import progress
from tshard.planning.records import COMPLETED, PlanRecord, describe_tensor
from tshard.planning.solving import TIME_LIMIT, on_first_rank, solve, summarise
from tshard.propagation.graph.encoding import decode, fingerprint
from tshard.propagation.graph.graph import Node, Output, Role
from tshard.propagation.graph.prediction import traffic
from tshard.propagation.spec import Spec, packed
from tshard.transfer.eager import fit, narrowed

_MOST_VARIANTS = 8
_MOST_IMPURE_CALLS = 3  # Fewer may just be filling caches.


class LoweredModel(nn.Module):
    """Call it as the model, which is `module`. It returns ShardedTensors.

    The first call captures the model. So does the first after a change of training mode,
    autocast, `requires_grad`, a plain argument or Python state; if the ops then differ from the
    plan's, their strategies are found anew for the same layouts. A call that itself changes Python
    state runs the model as it is. `plan` is the plan of the latest call, and `bytes_sent` what this
    rank sends in one forward and backward of it.
    """

    def __init__(self, plan: PlanRecord, model: nn.Module, device_mesh: DeviceMesh | None) -> None:
        super().__init__()
        sharded = (p.device_mesh for p in model.parameters() if isinstance(p, ShardedTensor))
        device_mesh = device_mesh or plan.device_mesh or next(sharded, None)
        if device_mesh is None:
            raise ValueError("this plan knows only a mesh's shape; call plan.lower(model, mesh)")
        self._mesh = mesh = mesh_of(device_mesh)
        if mesh.coordinate is None:
            raise ValueError(f"this rank is outside the {mesh}, so it cannot run a plan on it")
        if any(state.options.local_axes for state in states_in(model)):
            raise ValueError("a lowered plan runs one joined batch; shard without local_batch")
        check_fit(plan, model, mesh)
        if not all(_lies(p, mesh, plan[name]) for name, p in model.named_parameters()):
            place_parameters(model, mesh, resolve_plan(model, mesh, dict(plan)), 0)
        self.module, self.plan, self._given = model, plan, plan
        self.bytes_sent: int | None = None
        self._variants: list[tuple[object, FrozenState, _Variant]] = []
        self._impure_calls = 0  # In a row.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = name_inputs(self.module, args, kwargs)
        self._check_inputs(inputs)
        state = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        device_type = self._mesh.device_type
        key = (
            torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
            torch.get_default_dtype(),
            tuple([(t.requires_grad, t.dtype, t.shape) for t in state.values()]),
            frozenset(
                (name, item.requires_grad if isinstance(item, Tensor) else repr(item))
                for name, item in inputs.items()
            ),
        )
        variant = self._variant_for(key, args, kwargs)
        if variant is None:
            return self.module(*args, **kwargs)
        self.plan, self.bytes_sent = variant.plan, variant.bytes_sent
        named, constants = state | inputs, variant.captured.constants
        sources = [constants[n] if n in constants else named[n.name] for n in variant.sources]
        outputs = _Step.apply(variant, *sources)
        return variant.captured.rebuild(
            {node.name: output for node, output in zip(variant.outputs, outputs, strict=True)}
        )

    def _check_inputs(self, inputs: dict[str, Any]) -> None:
        expected = {name: entry[:2] for name, entry in self._given.inputs.items()}
        found = {n: (t.dtype, tuple(t.shape)) for n, t in inputs.items() if isinstance(t, Tensor)}
        if found != expected:
            planned, given = (
                ", ".join(f"{name} {describe_tensor(*kind)}" for name, kind in sorted(side.items()))
                for side in (expected, found)
            )
            raise ValueError(
                f"this plan was made for {planned}, but got {given}. Pad the inputs, make a plan "
                "for these, or call the model itself, which takes any shape"
            )
        for name, item in inputs.items():
            if not isinstance(item, (Tensor, *PLAIN)):
                raise TypeError(
                    f"a lowered model takes tensors and plain values, but {name} is a "
                    f"{type(item).__name__}; call the model itself"
                )

    def _variant_for(self, key: object, args: Any, kwargs: Any) -> _Variant | None:
        """None if the model must run as it is."""
        for known, frozen, variant in self._variants:
            if known == (key, _grad_mode(frozen)) and frozen.holds():
                return variant
        if self._impure_calls >= _MOST_IMPURE_CALLS:
            return None
        check_fit(self._given, self.module, self._mesh)
        frozen = FrozenState(self.module)
        records = _grad_mode(frozen) is not False
        captured = capture(self.module, self._mesh, args, kwargs, self._mesh.device, records)
        self._impure_calls = self._impure_calls + 1 if captured.changes_state else 0
        if self._impure_calls == _MOST_IMPURE_CALLS:
            warnings.warn(
                f"{type(self.module).__name__}.forward changes Python state in each call, which a "
                "plan cannot do, so it runs without one; keep such state in buffers",
                stacklevel=events.user_frame()[1],
            )
        if captured.changes_state:
            return None
        variant = self._lower(captured)
        self._variants = [((key, _grad_mode(frozen)), frozen, variant), *self._variants]
        del self._variants[_MOST_VARIANTS:]
        return variant

    def _lower(self, captured: Capture) -> _Variant:
        mesh, plan = self._mesh, self._given
        assert mesh.coordinate is not None
        graph = captured.graph
        chosen = zlib.crc32(plan.solution.strategies.encode()) if plan.solution else 0
        everyone = gather_objects(
            f"graph {fingerprint(graph)}, plan {chosen:x}", mesh, "plan.lower"
        )
        require_same("plan.lower", everyone, mesh, "give all the same model and plan")
        if plan.solution is None or plan.solution.graph != fingerprint(graph):
            solved = on_first_rank(mesh, lambda: _solve_again(self._given, captured))
            plan = replace(plan, **vars(solved))
        assert plan.solution is not None
        strategies = decode(graph, plan.solution.strategies)
        strategies = with_same_masks(graph, strategies, captured.repeats)
        solution = summarise(captured, strategies, plan.status, plan.optimizer_states)
        return _Variant(
            captured,
            Program(graph, strategies, captured.repeats),
            replace(plan, solution=solution),
            sum(each.bytes_sent for each in traffic(graph, strategies, mesh.coordinate)),
            graph.with_role(Role.PARAMETER, Role.BUFFER, Role.CONSTANT, Role.INPUT),
            *map(graph.with_role, (Role.OUTPUT, Role.UPDATE, Role.SEED, Role.GRADIENT)),
        )


def _grad_mode(frozen: FrozenState) -> bool | None:
    """Whether gradients are recorded, if the user's code asks. Else one graph serves both."""
    return torch.is_grad_enabled() if "is_grad_enabled" in frozen.names else None


def _lies(tensor: Tensor, mesh: Mesh, placements: object) -> bool:
    if not isinstance(tensor, ShardedTensor):
        return False
    return tensor._value.spec.mesh is mesh and tensor.placements == placements


def _solve_again(plan: PlanRecord, captured: Capture) -> PlanRecord:
    entries = {**plan.parameters, **plan.inputs, **plan.outputs}
    layouts = {name: entry.placements for name, entry in entries.items()}
    limit = None if plan.status == COMPLETED else TIME_LIMIT
    with progress("fitting the plan to this model") as report:
        return solve(captured, layouts, plan.memory_budget, plan.optimizer_states, limit, report)


class _Variant(NamedTuple):
    captured: Capture
    program: Program
    plan: PlanRecord
    bytes_sent: int
    sources: list[Node]
    outputs: list[Node]
    updates: list[Node]
    seeds: list[Node]
    gradients: list[Node]

    def put(self, registers: Registers, node: Node, tensor: Tensor) -> None:
        value = Output(node)
        registers[self.program.register[value]] = _shard_of(tensor, self.program.spec(value))

    def take(self, registers: Registers, node: Node) -> Value:
        value = Output(node)
        index, spec = self.program.register[value], packed(self.program.spec(value))
        shard, registers[index] = registers[index], None
        return Value(spec, fit(shard, spec))


def _shard_of(tensor: Tensor, spec: Spec) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return fit(moved(value_of(tensor), spec).local, spec)
    whole = tensor.detach()
    here = mesh_in(spec).coordinate
    assert here is not None
    return fit(whole if spec.is_replicated else narrowed(whole, spec, here), spec)


class _Step(Function):
    @staticmethod
    def forward(ctx: Context, variant: _Variant, *sources: Tensor) -> tuple[Tensor, ...]:
        program = variant.program
        registers: Registers = [None] * program.size
        tensors = dict(zip(variant.sources, sources, strict=True))
        updated = {node.like: node for node in variant.updates}
        for node, tensor in tensors.items():
            # Backward may want the value from before the update.
            variant.put(registers, node, tensor.clone() if node in updated else tensor)
        with torch.autocast(program.graph.mesh.device_type, enabled=False):
            for instruction in program.forward:
                instruction(registers)
        for buffer, node in updated.items():
            assert buffer is not None
            tensors[buffer].copy_(variant.take(registers, node).local)
        outputs = {node: wrap(variant.take(registers, node)) for node in variant.outputs}
        ctx.variant, ctx.registers = variant, registers
        ctx.is_plain = [not isinstance(tensor, ShardedTensor) for tensor in sources]
        # Saved only so that torch notices a write to one of them before backward.
        ctx.save_for_backward(
            *[t for node, t in tensors.items() if node.role is not Role.BUFFER],
            *[t for node, t in outputs.items() if node.name in variant.captured.saved_outputs],
        )
        ctx.set_materialize_grads(False)
        differentiable = variant.captured.differentiable
        ctx.mark_non_differentiable(
            *[t for n, t in outputs.items() if n.name not in differentiable]
        )
        return tuple(outputs.values())

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        variant, registers, ctx.registers = ctx.variant, ctx.registers, None
        if registers is None:
            raise RuntimeError("a lowered model frees its activations in backward; call it again")
        _ = ctx.saved_tensors
        program, given = variant.program, dict(zip(variant.outputs, gradients, strict=True))
        seeds = {seed: given.pop(seed.like) for seed in variant.seeds}
        instructions, skipped = program.backward(frozenset(s for s in seeds if seeds[s] is None))
        for seed, gradient in seeds.items():
            if gradient is not None:
                variant.put(registers, seed, gradient)
        if others := [node.name for node, gradient in given.items() if gradient is not None]:
            raise RuntimeError(
                f"this plan's backward starts from {variant.captured.loss} alone, but {others} got "
                "a gradient too; compute the whole loss inside the model"
            )
        with torch.autocast(program.graph.mesh.device_type, enabled=False):
            for instruction in instructions:
                instruction(registers)
        reached = [node for node in variant.gradients if node not in skipped]
        found = {node.like: wrap(variant.take(registers, node)) for node in reached}
        results = [found.get(node) for node in variant.sources]
        return None, *[
            result.full_tensor() if is_plain and result is not None else result
            for result, is_plain in zip(results, ctx.is_plain, strict=True)
        ]
