"""Compile a program, keep its graphs, and compare it with plain torch and with eager mode."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from tests.oracle import assert_same, place
from tshard import ShardedTensor, events


class Compiled:
    """As `aot_eager`, with a record of the graphs."""

    def __init__(self, program, fullgraph=True, dynamic=False):
        torch._dynamo.reset()
        self.graphs, self.compilations = [], 0
        backend = aot_autograd(
            fw_compiler=self._keep,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )

        def counted(graph, inputs):
            self.compilations += 1
            return backend(graph, inputs)

        self.function = torch.compile(
            program, backend=counted, fullgraph=fullgraph, dynamic=dynamic
        )

    def _keep(self, graph, inputs):
        assert not any(isinstance(n.meta.get("val"), ShardedTensor) for n in graph.graph.nodes)
        self.graphs.append(graph)
        return make_boxed_func(graph)

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)

    def ops(self, namespace):
        targets = [node.target for graph in self.graphs for node in graph.graph.nodes]
        return [op._opname for op in targets if getattr(op, "namespace", None) == namespace]

    @property
    def collectives(self):
        return [name for name in self.ops("_c10d_functional") if name != "wait_tensor"]


def run(program, inputs, gradients):
    """The results, the inputs afterwards, and their gradients."""
    inputs = [x.detach().requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    torch.manual_seed(0)
    results = program(*inputs)
    results = list(results) if isinstance(results, (list, tuple)) else [results]
    if gradients:
        sum(result.sin().sum() for result in results if result.requires_grad).backward()
    return [*results, *inputs, *(x.grad for x in inputs if x.grad is not None)]


def check(program, mesh, *placed, gradients=True, compiled=None, plain=None):
    """`placed` pairs each input with its placements, or with None if it stays plain."""

    def inputs():
        return [x.clone() if at is None else place(x.clone(), mesh, at) for x, at in placed]

    compiled = compiled or Compiled(program)
    expected = run(plain or program, [x.clone() for x, _ in placed], gradients)
    assert_same(run(compiled, inputs(), gradients), expected, [at for _, at in placed])
    return compiled


def eager_collectives(program, *args):
    with events.watch() as seen:
        program(*args)
    return len(seen)
