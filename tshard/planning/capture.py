"""Runs a model's forward and backward on fake tensors, and keeps the ops as one graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tshard._torch import dynamo
from tshard._torch.subclass import DEPENDS_ON_DATA, DispatchMode, FakeTensor, FakeTensorMode, pytree
from tshard.parallel.state import owner_of
from tshard.planning.frozen import FrozenState
from tshard.planning.naming import PLAIN, name_leaves, replace_inputs
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.graph.graph import Graph, Node, Output, Role
from tshard.propagation.graph.sharing import build_graph
from tshard.propagation.graph.tape import Cell, Tape
from tshard.propagation.meta import meta_kernel
from tshard.propagation.registry import find_rule
from tshard.propagation.schemas import Op, composite_kernel, decomposition, schema_of
from tshard.propagation.spec import Spec, dense_strides
from tshard.propagation.topology import Topology

_T = TypeVar("_T")
_composite_kernel = cache(composite_kernel)


class NotCapturable(ValueError):
    """The model's ops depend on its data, so it is not one graph."""


class Capture(NamedTuple):
    graph: Graph
    constants: dict[Node, Tensor]
    submodule_inputs: dict[Output, list[str]]  # The submodules that take it as their first tensor.
    differentiable: frozenset[str]  # Of the outputs.
    loss: str | None  # The name of the output that backward starts from; None if from all.
    rebuild: Callable[[Mapping[str, Tensor]], Any]  # From the tensors to what the model returns.
    saved_outputs: frozenset[str]  # Backward reads these, so they must not be written.
    repeats: dict[Node, Node]  # Random ops that a checkpoint runs again, and their first runs.
    changes_state: bool = False  # Forward changes Python state, which no graph can do.


def capture(
    model: nn.Module,
    mesh: Topology,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    device: torch.device,
    records_gradients: bool = True,
    param_dtype: torch.dtype | None = None,
) -> Capture:
    """The step that `model(*args, **kwargs)` and its backward make.

    It touches no data, and leaves the model as it was.
    """
    untouched = FrozenState(model)
    try:
        with torch.inference_mode(False), torch.random.fork_rng([]):
            # The planner runs on whole tensors, so tshard's own hooks are left out for the while.
            modules = set(model.modules())
            for state in {*filter(None, map(owner_of, modules))}:
                for module, handle in (*state.hooks.handles, *state.pins.handles):
                    if module in modules:
                        handle.remove()
            unpinned = FrozenState(model)
            with torch.set_grad_enabled(records_gradients):
                captured = _capture(model, mesh, args, kwargs, device, param_dtype)
            return captured._replace(changes_state=unpinned.restore() or captured.changes_state)
    finally:
        untouched.restore()


def _capture(
    model: nn.Module,
    mesh: Topology,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    device: torch.device,
    param_dtype: torch.dtype | None,
) -> Capture:
    recorder, fakes = _Recorder(mesh, device), FakeTensorMode(allow_non_fake_inputs=True)

    def stand_in(tensor: Tensor, role: Role, name: str) -> Tensor:
        strides = tensor.stride() if role is not Role.INPUT else dense_strides(tensor.shape)
        with fakes:
            fake = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
        recorder.bring_in(fake.requires_grad_(tensor.requires_grad), role, name)
        return fake

    parameters = dict(model.named_parameters())
    state = {
        f"model.{name}": stand_in(tensor, role, name)
        for role, named in (
            (Role.PARAMETER, parameters.items()),
            (Role.BUFFER, model.named_buffers()),
        )
        for name, tensor in named
    }
    call = replace_inputs(
        model, args, kwargs, lambda name, tensor: stand_in(tensor, Role.INPUT, name)
    )
    try:
        with fakes, recorder:
            if param_dtype is not None:
                state |= _cast({f"model.{n}": state[f"model.{n}"] for n in parameters}, param_dtype)
                call = _cast(call, param_dtype)
            captured: Capture = torch.func.functional_call(_Step(model, recorder), state, call)
    except DEPENDS_ON_DATA as error:
        raise NotCapturable(
            f"{type(model).__name__} cannot be planned: {error.func} makes its ops or shapes "
            "depend on data. Give shard_module the placements instead, which needs no graph"
        ) from error
    return captured


def _cast(tree: _T, dtype: torch.dtype) -> _T:
    cast: _T = pytree.tree_map_only(
        Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, tree
    )
    return cast


class _Step(nn.Module):
    """Backward runs inside the call too, since a checkpointed block reads its parameters again."""

    def __init__(self, model: nn.Module, recorder: _Recorder) -> None:
        super().__init__()
        self.model, self.recorder = model, recorder

    def forward(self, args: Any, kwargs: Any) -> Capture:
        recorder, tape = self.recorder, self.recorder.tape
        buffers = dict(self.model.named_buffers())
        state = [*self.model.parameters(), *buffers.values()]
        storages = [tensor.untyped_storage() for tensor in state]
        with ExitStack() as hooks:
            for name, module in list(self.model.named_modules())[1:]:
                note = partial(recorder.note_call, name)
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            returned, structure = name_leaves(self.model(*args, **kwargs), "output")
        outputs = {name: leaf for name, leaf in returned.items() if isinstance(leaf, Tensor)}
        if not outputs:
            raise ValueError(f"{type(self.model).__name__} returns no tensor, so it has no plan")
        marks = {name: recorder.hand_out(out, Role.OUTPUT, name) for name, out in outputs.items()}
        for name, buffer in self.model.named_buffers():
            if buffers.get(name) is not buffer:
                raise ValueError(f"a plan cannot follow the assignment to {name}; use copy_()")
        # `buffer.data = new` is no op that a graph could hold, so such a model runs as it is.
        repoints = any(t.untyped_storage() is not s for t, s in zip(state, storages, strict=True))
        recorder.note_updates()
        backward_start = len(tape.nodes)
        recorder.storages_read.clear()

        loss = _find_loss(outputs)
        roots = {n: out for n, out in outputs.items() if out.requires_grad and loss in (n, None)}
        trained = {
            node: tensor for node, tensor in recorder.sources.items() if tensor.requires_grad
        }
        if roots and trained:
            seeds = [torch.empty_like(output) for output in roots.values()]
            for name, seed in zip(roots, seeds, strict=True):
                recorder.bind(seed, tape.mark(Role.SEED, recorder.spec(seed), name, marks[name]))
            for node, tensor in trained.items():
                tensor.register_hook(partial(recorder.note_gradient, node))
            torch.autograd.grad([*roots.values()], [*trained.values()], seeds, allow_unused=True)

        # Objects such as a cache hold fake tensors, so they come back as None.
        others = {n: x if isinstance(x, PLAIN) else None for n, x in returned.items()}

        def rebuild(tensors: Mapping[str, Tensor]) -> Any:
            return pytree.tree_unflatten((others | dict(tensors)).values(), structure)

        graph = build_graph(recorder.mesh, tape.nodes[:backward_start], tape.nodes[backward_start:])
        constants = {node: recorder.sources[node] for node in graph.with_role(Role.CONSTANT)}
        differentiable = frozenset(name for name, out in outputs.items() if out.requires_grad)
        read = recorder.storages_read
        saved = frozenset(
            name for name, out in outputs.items() if id(out.untyped_storage()) in read
        )
        found = graph, constants, recorder.takers(), differentiable, loss, rebuild, saved
        return Capture(*found, recorder.repeats, changes_state=repoints)


def _find_loss(outputs: Mapping[str, Tensor]) -> str | None:
    """The output called `loss`, or else the first if it is the only differentiable scalar."""
    scalars = [name for name, out in outputs.items() if out.ndim == 0 and out.requires_grad]
    if "output:loss" in scalars:
        return "output:loss"
    return scalars[0] if scalars == list(outputs)[:1] else None


class _Recorder(DispatchMode):
    def __init__(self, mesh: Topology, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mesh, self.device, self.tape = mesh, device, Tape()
        self.sources: dict[Node, Tensor] = {}
        self.calls: dict[str, list[Output]] = {}  # The first tensor of each call of a submodule.
        self.storages_read: dict[int, object] = {}  # By id.
        self.repeats: dict[Node, Node] = {}
        self._draws: dict[int, Node] = {}  # By the state of the generator before each.
        self._cells: dict[int, tuple[Tensor, Cell]] = {}  # Holds the tensor, to keep its id taken.

    def spec(self, tensor: Tensor) -> Spec:
        return Spec(self.mesh, tensor.shape, None, tensor.dtype, tensor.stride())

    def bind(self, tensor: Tensor, cell: Cell) -> None:
        self._cells[id(tensor)] = tensor, cell

    def bring_in(self, tensor: Tensor, role: Role, name: str) -> None:
        self.bind(tensor, self.tape.mark(role, self.spec(tensor), name))
        self.sources[self.tape.nodes[-1]] = tensor

    def hand_out(self, tensor: Tensor, role: Role, name: str, like: Node | None = None) -> Node:
        return self.tape.mark(role, self.cell(tensor), name, like).value.node

    def note_call(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        first = next((item for item in (*args, *kwargs.values()) if isinstance(item, Tensor)), None)
        if first is not None:
            self.calls.setdefault(name, []).append(self.tape.read(self.cell(first)))

    def takers(self) -> dict[Output, list[str]]:
        """Leaves out submodules that run twice, and those inside another that takes the same."""
        takers: dict[Output, list[str]] = {}
        for name, (value, *again) in self.calls.items():
            if not again and not any(
                name.startswith(f"{outer}.") for outer in takers.get(value, ())
            ):
                takers.setdefault(value, []).append(name)
        return takers

    def note_gradient(self, source: Node, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.hand_out(gradient, Role.GRADIENT, source.name, source)

    def note_updates(self) -> None:
        for node, tensor in self.sources.items():
            if self.cell(tensor).value.node is node:
                continue
            if node.role is not Role.BUFFER:
                raise ValueError(f"forward writes to the {node}, and a plan may write only buffers")
            self.hand_out(tensor, Role.UPDATE, node.name, node)

    def cell(self, tensor: Tensor) -> Cell:
        if id(tensor) not in self._cells:
            if isinstance(tensor, FakeTensor) or tensor.requires_grad:
                raise ValueError(
                    f"the model uses a tensor of shape {list(tensor.shape)} that a plan cannot "
                    "follow; make it a parameter, a buffer or an input"
                )
            self.bring_in(tensor, Role.CONSTANT, "")
        return self._cells[id(tensor)][1]

    def __torch_dispatch__(self, op: Op, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        # As in eager mode: an op without a rule is decomposed, unless it draws random numbers.
        rewrite = _composite_kernel(op)
        if not (rewrite or find_rule(op) or torch.Tag.nondeterministic_seeded in op.tags):
            rewrite = decomposition(op) if list(leaves(args, Tensor)) else None
        if rewrite:
            with self:
                if (result := rewrite(*args, **kwargs)) is not NotImplemented:
                    return result
        cell_args, cell_kwargs = map_leaves(self.cell, (args, kwargs), Tensor)
        result = meta_kernel(op)(*args, **kwargs)
        tensors = list(leaves(result, Tensor))
        if tensors or schema_of(op).written:
            first_new = len(self.tape.nodes)
            made = self.tape.record(
                op, cell_args, cell_kwargs, map_leaves(self.spec, result, Tensor)
            )
            for tensor, cell in zip(tensors, made, strict=False):
                self.bind(tensor, cell)
            if torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None:
                self._note_draw(
                    next(n for n in self.tape.nodes[first_new:] if n.operation.op is op)
                )
        if not schema_of(op).is_view:
            storages = [tensor.untyped_storage() for tensor in leaves((args, kwargs), Tensor)]
            self.storages_read.update((id(storage), storage) for storage in storages)
        return result

    def _note_draw(self, node: Node) -> None:
        """Each draw moves the CPU's generator, so one that was reset shows in the next."""
        with dynamo.untraced():
            state = int(torch.randint(2**62, (), device="cpu"))
        if self._draws.setdefault(state, node) is not node:
            self.repeats[node] = self._draws[state]
