"""Lowering: a graph and its strategies as one rank's list of local ops and reshards.

The program is a small register machine. Each value of the graph has a register, which holds this
rank's plain shard. An instruction reshards its operands, runs one local op, stores the results, and
frees the registers that it was the last to read. All choices are made when the program is built.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tshard._torch import subclass
from tshard.comm.mesh import Mesh, mesh_in
from tshard.core.dispatch.op_plan import needs_dense
from tshard.local.site import Deferred, function_for
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.graph.costs import route
from tshard.propagation.graph.graph import Graph, Node, Output, Role
from tshard.propagation.graph.memory import HANDED_OUT, spare_values
from tshard.propagation.policy import shortlist
from tshard.propagation.propagate import Selection
from tshard.propagation.schemas import SHAPED_VIEWS
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import OpStrategy, Strategy
from tshard.transfer import transfer_of
from tshard.transfer.eager import fit, in_order

Registers = list[Any]  # This rank's shard of each value, while that is needed.
Instruction = Callable[[Registers], None]
Reshard = Callable[[Tensor], Tensor]


def with_same_masks(
    graph: Graph, strategies: Mapping[Node, Strategy], repeats: Mapping[Node, Node]
) -> dict[Node, Strategy]:
    """Attention draws masks by shard, so backward and recomputation keep forward's shards."""
    result = dict(strategies)
    for node in graph.nodes:
        operation, first = node.operation, repeats.get(node)
        if (
            first
            and first.operation is operation
            and operation.call
            and operation.call.get("dropout_p")
        ):
            result[node] = result[first]
        elif operation.part.kept is not None:
            operands = list(result[node].input_specs)
            kept = node.operands[operation.part.kept]
            # Go back to the forward op that made the operand, and take the layout it had there.
            while kept.node.role is Role.HOLD or kept.node.operation.is_view:
                kept = kept.node.operands[0]
            made = result[kept.node].output_specs[kept.index]
            operands[operation.part.kept] = operands[operation.part.kept].with_placements(
                made.placements
            )
            result[node] = shortlist(operation.part, operands, operation.results).best
    return result


class Program:
    """The caller fills the registers of parameters, inputs and seeds, and empties the results'."""

    def __init__(
        self, graph: Graph, strategies: Mapping[Node, Strategy], repeats: Mapping[Node, Node]
    ) -> None:
        assert isinstance(graph.mesh, Mesh) and graph.mesh.coordinate is not None
        self.graph, self.strategies, self._here = graph, strategies, graph.mesh.coordinate
        values = [value for node in graph.nodes for value in node.results]
        self.register = {value: index for index, value in enumerate(values)}
        self._spare, self._repeats = spare_values(graph), repeats
        # The generator's state before each random op that is run again has a register too.
        self._states = {node: len(values) + i for i, node in enumerate(set(repeats.values()))}
        self.size = len(values) + len(self._states)
        self.forward = self._compile(graph.nodes[: graph.backward_start], set())
        self.backward = cache(self._backward)

    def spec(self, value: Output) -> Spec:
        return self.strategies[value.node].output_specs[value.index]

    def _backward(self, absent: frozenset[Node]) -> tuple[list[Instruction], set[Node]]:
        """The backward pass without some seeds, and the nodes that only those would have reached.

        Autograd never runs such nodes, and on zeros they might give NaN.
        """
        nodes = self.graph.nodes[self.graph.backward_start :]
        seeded = {node for node in nodes if node.role is Role.SEED}
        live = seeded - absent
        for node in nodes:
            sources = [value.node for value in node.operands]
            for reached in (seeded, live):
                if not reached.isdisjoint(sources):
                    reached.add(node)
        return self._compile(nodes, seeded - live), seeded - live

    def _compile(self, nodes: Sequence[Node], skipped: set[Node]) -> list[Instruction]:
        return [
            self._zeros(node, skipped) if node in skipped else self._instruction(node)
            for node in nodes
            if node.operands or node.role is Role.OP or node in skipped
        ]

    def _zeros(self, node: Node, skipped: set[Node]) -> Instruction:
        """Stands for a node that is skipped, where some reader of it is not."""
        readers, device = self.graph.readers, mesh_in(node.operation.results[0]).device
        needed = [v for v in node.results if any(reader not in skipped for reader, _ in readers[v])]

        def run(registers: Registers) -> None:
            for value in needed:
                spec = self.spec(value)
                zeros = torch.zeros(spec.local_shape(self._here), dtype=spec.dtype, device=device)
                registers[self.register[value]] = fit(zeros, spec)

        return run

    def _replaying(self, node: Node, instruction: Instruction) -> Instruction:
        """The instruction, with the generator as it was at the first run of its random op."""
        slot = self._states[self._repeats.get(node, node)]
        generator = mesh_in(node.operation.results[0]).generator

        def first(registers: Registers) -> None:
            registers[slot] = generator.get_state()
            instruction(registers)

        def again(registers: Registers) -> None:
            now = generator.get_state()
            generator.set_state(registers[slot])
            instruction(registers)
            generator.set_state(now)

        return again if node in self._repeats else first

    def _instruction(self, node: Node) -> Instruction:
        """The instruction that runs one node."""
        reads = [self.register[value] for value in node.operands]
        writes = [self.register[value] for value in node.results]
        readers = self.graph.readers
        frees = [self.register[v] for v in node.operands if readers[v][-1][0] is node]
        if node.role not in HANDED_OUT:
            frees += [self.register[value] for value in node.results if not readers[value]]
        changes = [
            (slot, reshard) for slot in range(len(reads)) for reshard in self._reshards(node, slot)
        ]
        function = self._function(node) if node.role is Role.OP else None

        def run(registers: Registers) -> None:
            shards = [registers[index] for index in reads]
            for slot, reshard in changes:
                shards[slot] = reshard(shards[slot])
            for index, shard in zip(writes, function(shards) if function else shards, strict=True):
                registers[index] = shard
            for index in frees:
                registers[index] = None

        return self._replaying(node, run) if node in self._states or node in self._repeats else run

    def _reshards(self, node: Node, slot: int) -> list[Reshard]:
        """What an operand goes through: its transfers, or a copy if it must not be shared."""
        operation, value = node.operation, node.operands[slot]
        source, target = self.spec(value), self.strategies[node].input_specs[slot]
        if slot in operation.rule.unread:
            shape = target.local_shape(self._here)
            is_alike = shape == source.local_shape(self._here)
            return [] if is_alike else [lambda shard: shard.new_zeros(()).expand(shape)]
        is_written = operation.call is not None and slot in operation.call.written
        # This op addresses memory, so its operand must start where that does.
        needs_own = is_written or node.role in HANDED_OUT or "as_strided" in str(operation.op)
        is_spare, cause = value in self._spare, f"a reshard for {node} in a lowered plan"
        borrow = not (needs_own or operation.is_view)

        def reshard_by(move: tuple[Spec, Spec]) -> Reshard:
            transfer = transfer_of(move)

            def reshard(shard: Tensor) -> Tensor:
                return transfer([shard], cause, borrow, is_spare)[0]

            return reshard

        reshards = [*map(reshard_by, route(source, target))]
        if not reshards:
            return [Tensor.clone] if needs_own and not is_spare else []
        if borrow and operation.call and needs_dense(operation.call, source):
            reshards.append(lambda shard: fit(shard, target))
        return reshards

    def _function(self, node: Node) -> Callable[[list[Tensor]], Sequence[Tensor]]:
        """From the operands' shards to the results' shards."""
        operation, strategy = node.operation, self.strategies[node]
        if operation.call is None:
            kernel = subclass.kernel_of(operation.op)
        else:
            considered = OpStrategy([strategy])
            selection = Selection(strategy.input_specs, strategy.output_specs, 0.0, considered)
            kernel = function_for(operation.call, selection)
        call = _with_shards(kernel, operation.args, operation.kwargs)
        geometries = [
            (spec.local_shape(self._here), spec.local_strides(self._here), spec.dtype)
            for spec in strategy.output_specs
        ]
        tree = operation.call.result_tree if operation.call else operation.results[0]
        if operation.op in SHAPED_VIEWS:
            # Overlapping windows that have moved lie otherwise than the whole's, and need a copy.
            return lambda shards: (shards[0].reshape(geometries[0][0]),)
        if isinstance(tree, Spec) and operation.is_view:
            return lambda shards: (call(shards),)
        if isinstance(tree, Spec):
            geometry = _, strides, dtype = geometries[0]

            def single(shards: list[Tensor]) -> Sequence[Tensor]:
                shard = call(shards)
                if shard.stride() == strides and shard.dtype is dtype:
                    return (shard,)
                return (in_order(shard() if isinstance(shard, Deferred) else shard, *geometry),)

            return single
        places = [i for i, item in enumerate(tree) if isinstance(item, Spec)]

        def several(shards: list[Tensor]) -> Sequence[Tensor]:
            results: Sequence[Tensor] = call(shards)
            if operation.is_view:
                return results
            # A fake kernel may promise a result that the real one omits, or misjudge its shape.
            return [
                in_order(shard, *each) if shard is not None and shard.shape == each[0] else shard
                for shard, each in zip([results[i] for i in places], geometries, strict=True)
            ]

        return several


def _with_shards(
    kernel: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> Callable[[list[Tensor]], Any]:
    """The call, with shards in place of its specs."""
    count = len(list(leaves((args, kwargs), Spec)))
    if all(isinstance(argument, Spec) for argument in args[:count]) and count <= len(args):
        rest = args[count:]
        return lambda shards: kernel(*shards, *rest, **kwargs)

    def call(shards: list[Tensor]) -> Any:
        given = iter(shards)
        local_args, local_kwargs = map_leaves(lambda _: next(given), (args, kwargs), Spec)
        return kernel(*local_args, **local_kwargs)

    return call
