"""How often tshard and DTensor give one device's answer, and with how many collectives.

`PYTHONPATH=. python bench/conformance.py` runs both on 2 CPU ranks, and fails if tshard errs.
DTensor runs under `implicit_replication`, without which it refuses any plain tensor.
Attention is not fused, since DTensor has rules for the fused kernels of GPUs only.
"""

import copy
import itertools
import random
import sys
import warnings
from collections import Counter
from functools import cache, partial

import llamas
import steps
import torch
import torch.distributed.tensor as dtensor
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import tshard
from tests import models
from tests.core.test_operators import UNCOMPARABLE

LIBRARIES = {"tshard": tshard, "DTensor": dtensor}
SAMPLES = 4


def whole(item):
    return item.full_tensor() if hasattr(item, "full_tensor") else item


def place(library, mesh, tensor, dim):
    layout = [library.Replicate() if dim is None else library.Shard(dim)]
    return library.distribute_tensor(tensor.detach(), mesh, layout, src_data_rank=None)


def agree(found, expected, tolerance):
    try:
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    usable = [op for op in op_db if torch.double in op.supported_dtypes("cpu")]
    return [op for op in usable if not any(word in op.name for word in UNCOMPARABLE.split())]


def results_and_gradients(op, sample, make):
    arguments = tree_map_only(
        torch.Tensor,
        lambda x: make(x.detach().contiguous()).requires_grad_(x.requires_grad),
        (sample.input, sample.args, sample.kwargs),
    )
    results = [*map(whole, tree_leaves(op(arguments[0], *arguments[1], **arguments[2])))]
    inputs = [x for x in tree_leaves(arguments) if getattr(x, "requires_grad", False)]
    live = [x for x in results if getattr(x, "requires_grad", False) and not x.is_complex()]
    if not live:
        return results
    loss = sum((x * torch.arange(x.numel()).cos().view(x.shape)).sum() for x in live)
    return [*results, *map(whole, torch.autograd.grad(loss, inputs, allow_unused=True))]


def check_operator(index, name, mesh):
    """PyTorch's first samples, with each tensor replicated or cut along a random dim."""
    op, pick, verdict = operators()[index], random.Random(index), "not compared"
    trained = op.supports_autograd and torch.double in op.supported_backward_dtypes("cpu")

    def shard(x):
        return place(LIBRARIES[name], mesh, x, pick.choice([None, *range(x.ndim)]))

    for sample in itertools.islice(op.sample_inputs("cpu", torch.double, trained), SAMPLES):
        try:
            expected = results_and_gradients(op, sample, torch.clone)
        except Exception:  # Torch itself cannot run this sample.
            continue
        if not agree(results_and_gradients(op, sample, shard), expected, 1e-6):
            return "wrong"
        verdict = "right"
    return verdict


def with_placed_parameters(library, mesh, model, build, cuts_tables):
    plan, placed = models.plan_for(build, model, ["tp"]), {}  # Tied weights stay tied.
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter not in placed:
            is_cut = plan[name][0].is_shard() and (cuts_tables or parameter not in tables)
            shard = place(library, mesh, parameter, plan[name][0].dim if is_cut else None)
            placed[parameter] = nn.Parameter(shard)
        owner, _, own = name.rpartition(".")
        setattr(model.get_submodule(owner), own, placed[parameter])
    return model


def check_model(build, cuts_tables, name, mesh):
    """The loss and the gradients, with the weights cut as for tensor parallel."""
    plain, batch = build(), next(models.batches_for(build))
    twin, found = copy.deepcopy(plain), []
    for model in (with_placed_parameters(LIBRARIES[name], mesh, twin, build, cuts_tables), plain):
        loss = model(**batch).loss
        loss.backward()
        found.append([whole(loss), *(whole(p.grad) for p in model.parameters())])
    return "right" if agree(*found, 1e-4) else "wrong"


def _on_a_rank(check, mesh):
    with warnings.catch_warnings(), implicit_replication(), sdpa_kernel(SDPBackend.MATH):
        warnings.simplefilter("ignore")
        return check(mesh)


def on_ranks(check):
    return tshard.simulate(partial(_on_a_rank, check), 2, timeout=60, device_type="cpu")


def verdict_of(check):
    try:
        found = on_ranks(check)
    except Exception as error:
        return "hangs or crashes" if type(error).__name__ == "RankError" else "raises"
    return "wrong" if "wrong" in found else found[0]


def collectives_in_a_layer(way, mesh):
    """Forward and backward, as the difference between Llamas of two layers and of one."""

    def count(layers):
        size = llamas.SIZES["small"]._replace(layers=layers)
        model, losses = llamas.build(size, "cpu"), []
        if way == "DTensor, tuned by hand":
            model = llamas.DTensor(model, mesh).model
        else:
            model = with_placed_parameters(LIBRARIES[way], mesh, model, models.llama, False)

        def forward():
            logits = model(llamas.batch(size, "cpu")[0], use_cache=False).logits
            losses.append(whole(logits).sum())

        forward()  # Any one-time checks.
        phases = forward, lambda: losses[-1].backward()
        return [steps.observe(phase, mesh)["collectives"] for phase in phases]

    return " + ".join(str(two - one) for two, one in zip(count(2), count(1), strict=True))


def main():
    builds = list(models.TENSOR_PLANS)
    groups = {
        "Models": {build.__name__: partial(check_model, build, True) for build in builds},
        "With whole embeddings": {b.__name__: partial(check_model, b, False) for b in builds},
        "Operators": {op.full_name: partial(check_operator, i) for i, op in enumerate(operators())},
    }
    is_wrong = False
    for way in (*LIBRARIES, "DTensor, tuned by hand"):
        counts = on_ranks(partial(collectives_in_a_layer, way))[0]
        print(f"Collectives in a Llama layer, {way}: {counts}", flush=True)
    for (group, checks), name in itertools.product(groups.items(), LIBRARIES):
        found = {title: verdict_of(partial(check, name)) for title, check in checks.items()}
        verdicts = Counter(verdict for verdict in found.values() if verdict != "not compared")
        print(f"{group}, {name}: {dict(verdicts.most_common())}", flush=True)
        faults = [title for title in found if found[title] not in ("right", "not compared")]
        if faults and name == "tshard":
            print(f"tshard errs in {faults}")
            is_wrong = True
    return is_wrong


if __name__ == "__main__":
    import conformance  # By this name the ranks import the checks, and so keep their caches.

    sys.exit(conformance.main())
