"""A graph and its strategies as one rank's list of local ops and reshards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from tshard import events, local
from tshard._torch import subclass
from tshard.comm.mesh import Mesh
from tshard.core.conversions import fit
from tshard.core.operands import takes_gaps
from tshard.core.value import is_dense
from tshard.propagation.call import leaves, map_leaves
from tshard.propagation.graph.costs import route
from tshard.propagation.graph.graph import Graph, Node, Role, Value
from tshard.propagation.graph.memory import HANDED_OUT, spare_values
from tshard.propagation.propagate import Selection
from tshard.propagation.spec import Spec
from tshard.propagation.strategies import OpStrategy, Strategy
from tshard.transfer import in_order, transfer_of

Registers = list[Any]  # This rank's shard of each value, while that is needed.
Instruction = Callable[[Registers], None]
Reshard = Callable[[Tensor], Tensor]


class Program:
    """The caller fills the registers of parameters, inputs and seeds, and empties the results'."""

    def __init__(self, graph: Graph, strategies: Mapping[Node, Strategy]) -> None:
        assert isinstance(graph.mesh, Mesh) and graph.mesh.coordinate is not None
        self.graph, self.strategies, self._here = graph, strategies, graph.mesh.coordinate
        values = [value for node in graph.nodes for value in node.results]
        self.register = {value: index for index, value in enumerate(values)}
        self._spare = spare_values(graph)
        self.forward = self._compile(graph.nodes[: graph.backward_start])
        self.backward = self._compile(graph.nodes[graph.backward_start :])

    def spec(self, value: Value) -> Spec:
        return self.strategies[value.node].output_specs[value.index]

    def _compile(self, nodes: Sequence[Node]) -> list[Instruction]:
        return [self._instruction(node) for node in nodes if node.operands or node.role is Role.OP]

    def _instruction(self, node: Node) -> Instruction:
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

        return run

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
                events.cause = cause
                return transfer([shard], borrow, is_spare)[0]

            return reshard

        reshards = [*map(reshard_by, route(source, target))]
        if not reshards:
            return [Tensor.clone] * (needs_own and not is_spare)
        if borrow and operation.call and is_dense(source) and not takes_gaps(operation.call):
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
            kernel = local.function_for(operation.call, selection)
        call = _with_shards(kernel, operation.args, operation.kwargs)
        geometries = [
            (spec.local_shape(self._here), spec.local_strides(self._here), spec.dtype)
            for spec in strategy.output_specs
        ]
        tree = operation.call.result_tree if operation.call else operation.results[0]
        if isinstance(tree, Spec) and operation.is_view:
            return lambda shards: (call(shards),)
        if isinstance(tree, Spec):
            geometry = _, strides, dtype = geometries[0]

            def single(shards: list[Tensor]) -> Sequence[Tensor]:
                shard = call(shards)
                if shard.stride() == strides and shard.dtype is dtype:
                    return (shard,)
                return (
                    in_order(shard() if isinstance(shard, local.Deferred) else shard, *geometry),
                )

            return single
        places = [i for i, item in enumerate(tree) if isinstance(item, Spec)]

        def several(shards: list[Tensor]) -> Sequence[Tensor]:
            results = call(shards)
            if operation.is_view:
                return results  # type: ignore[no-any-return]
            # A fake kernel may promise a result that the real one omits, or misjudge its shape.
            return [
                in_order(shard, *each) if shard is not None and shard.shape == each[0] else shard
                for shard, each in zip([results[i] for i in places], geometries, strict=True)
            ]

        return several


def _with_shards(
    kernel: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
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
