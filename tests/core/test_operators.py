"""PyTorch's own operator samples, in random layouts, with first and second derivatives."""

import random

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests import operators
from tests.oracle import assert_same, layouts, place, whole

# Results that are uninitialised, random, sparse, or about storage or CUDA source code.
UNCOMPARABLE = """
    as_strided bernoulli cauchy dropout empty exponential fractional_max_pool geometric jiterator
    lowrank multi_head_attention multinomial normal rand resize_ rrelu scaled_dot sparse uniform
"""
SLICES = 16


def derivatives(op, leaves, structure, order):
    first, args, kwargs = tree_unflatten(leaves, structure)
    results = found = [whole(x) for x in tree_flatten(op(first, *args, **kwargs))[0]]
    inputs = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    for _ in range(order):
        live = [x for x in found if torch.is_tensor(x) and x.requires_grad and not x.is_complex()]
        if not live:
            break
        loss = sum(
            (x * torch.arange(x.numel(), device=x.device).cos().view(x.shape)).sum() for x in live
        )
        found = whole(torch.autograd.grad(loss, inputs, create_graph=order > 1, allow_unused=True))
        results = [*results, *found]
        # Torch's own formulas track an empty gradient for plain tensors but not for subclasses.
        found = [x for x in found if x is not None and x.numel()]
    return results


def compare(op, mesh, pick, trials):
    """Return how many samples were compared."""
    device, compared = mesh.device_type, 0
    differentiable = op.supports_autograd and torch.double in op.supported_backward_dtypes(device)
    samples = list(op.sample_inputs(device, torch.double, requires_grad=differentiable))
    for sample in pick.sample(samples, min(trials, len(samples))):
        leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
        tensors = [x for x in leaves if torch.is_tensor(x)]
        if any(x.layout != torch.strided or x.device.type != device for x in tensors):
            continue

        def copies(make, leaves=leaves):
            return [
                make(x.detach().contiguous()).requires_grad_(x.requires_grad)
                if torch.is_tensor(x)
                else x
                for x in leaves
            ]

        def shard(x):
            exact_terms = x.is_floating_point() and bool(
                (x == x.float()).all() and x.isfinite().all()
            )
            return place(x, mesh, pick.choice(layouts(mesh, x.ndim, exact_terms)))

        order = 2 if op.supports_gradgrad else 1
        try:
            expected = derivatives(op, copies(torch.clone), structure, order)
        except (RuntimeError, TypeError):  # Torch itself cannot run this sample.
            continue
        sharded = copies(shard)
        note = op.full_name, [(x.shape, x.placements) for x in sharded if torch.is_tensor(x)]
        try:
            actual = derivatives(op, sharded, structure, order)
        except Exception as error:
            raise AssertionError(note) from error
        assert_same(actual, expected, note, atol=1e-6, rtol=1e-6)
        compared += 1
    return compared


def sweep(mesh, part, trials):
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [
        op
        for op in op_db[part::SLICES]
        if not any(word in op.name for word in UNCOMPARABLE.split())
        and torch.double in op.supported_dtypes(mesh.device_type)
    ]
    counts = [compare(op, mesh, random.Random(op.full_name), trials) for op in ops]
    assert sum(map(bool, counts)) > 0.9 * len(ops)


pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.distributed(2)
@pytest.mark.parametrize("part", [0, 5, 10])
def test_one_sample_of_some_operators(mesh, part):
    sweep(mesh, part, trials=1)


@pytest.mark.slow
@pytest.mark.distributed(2, 3, (2, 2), timeout=900)
@pytest.mark.parametrize("part", range(SLICES))
def test_many_samples_of_each_operator(mesh, part):
    sweep(mesh, part, trials=8)


@pytest.mark.distributed(2)
def test_the_listed_operators_stay_sharded(mesh):
    lost, tried = operators.lost(mesh)
    assert not lost and tried > 350
