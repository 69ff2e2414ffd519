"""Plain torch on the whole tensor is the oracle. These helpers pair it with a sharded run."""

import itertools

import torch

from tshard import Partial, Replicate, Shard, ShardedTensor, distribute_tensor

# The real kernels, natively on a GPU and in Triton's interpreter elsewhere.
TRITON = {"TSHARD_KERNELS": "triton"}
if not torch.cuda.is_available():
    TRITON = {"TRITON_INTERPRET": "1", **TRITON}


def data(mesh, *shape, seed=0, dtype=torch.float64):
    """The same values on every rank, drawn without touching the global generator."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (values if dtype.is_floating_point else values * 4).to(mesh.device_type, dtype)


def place(whole, mesh, placements):
    """Like `distribute_tensor`, but the terms of a pending sum differ in size and sign."""
    placements = list(placements)
    settled = [Replicate() if p == Partial() else p for p in placements]
    tensor = distribute_tensor(whole.detach(), mesh, settled, src_data_rank=None)
    if settled == placements:
        return tensor
    local = tensor.to_local()
    for axis, placement in enumerate(placements):
        if placement == Partial():
            index, count = mesh.get_local_rank(axis), mesh.size(axis)
            local = local * count if index == 0 else -local
    return ShardedTensor.from_local(
        local, mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )


def layouts(mesh, ndim, partial=True):
    options = [Replicate(), *map(Shard, range(ndim)), *[Partial()] * partial]
    return list(itertools.product(options, repeat=mesh.ndim))


def everywhere(mesh, placement):
    return [placement] * mesh.ndim


def whole(item):
    if isinstance(item, (list, tuple)):
        return [whole(part) for part in item]
    return item.full_tensor() if isinstance(item, ShardedTensor) else item


def assert_same(actual, expected, note="", **tolerances):
    torch.testing.assert_close(
        whole(actual), whole(expected), equal_nan=True, msg=lambda m: f"{note}\n{m}", **tolerances
    )


def check(program, mesh, first, *others, partial=True, **tolerances):
    """Run a program with its first input in every layout. Compare results and mutated inputs."""
    for i, layout in enumerate(layouts(mesh, first.ndim, partial)):
        plain = [tensor.clone() for tensor in (first, *others)]
        sharded = [place(first, mesh, layout)]
        for j, other in enumerate(others):
            options = layouts(mesh, other.ndim, partial and other.is_floating_point())
            sharded.append(place(other, mesh, options[(i + j + 1) % len(options)]))
        note = [tensor.placements for tensor in sharded]
        torch.manual_seed(0)
        expected = program(*plain)
        torch.manual_seed(0)
        actual = program(*sharded)
        assert_same([actual, sharded], [expected, plain], note, **tolerances)


def with_gradients(program):
    """The program, also giving the gradients of its floating-point inputs."""

    def run(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        output = program(*inputs)
        output.sin().sum().backward()
        return [output, *(x.grad for x in inputs if x.requires_grad)]

    return run
