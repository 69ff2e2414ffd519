"""Expert parallel for your own experts, which are called as `experts(tokens, counts)`.

They are dressed as transformers' experts, each token with one choice of weight 1, and so share the
dispatch and combine of moe.py.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tshard._torch import dynamo
from tshard._torch.state_dicts import parameter_table
from tshard.comm.mesh import Axes, Mesh, mesh_in, mesh_of
from tshard.core.redistribution import to_local
from tshard.core.tensor import ShardedTensor, spec_of
from tshard.parallel import place_params
from tshard.parallel.expert import moe
from tshard.parallel.hooks import ModelHooks
from tshard.parallel.tensor.styles import ParallelStyle
from tshard.propagation.placements import REPLICATE, Shard


class ExpertParallel(ParallelStyle):
    """Expert parallel: each rank holds some of a module's experts, and tokens travel to them.

    The module is called as `experts(tokens, counts)`, with `tokens` sorted by expert and the number
    for each. It owns its parameters directly, and each has one slice for every expert along dim 0.
    On a rank it is then called with only its own experts, and `num_experts` is their number.

    In `shard_module`'s plan the experts are spread along the mesh axis named "ep", or else that of
    `fully_shard` or `local_batch`, or else the last. Under `parallelize_module` each rank passes
    its own plain tokens, and an expert's gradient is the sum over all of them.

    Raises:
        ValueError: If the module's parameters are not all its own and by expert.

    Example:
        ```py
        plan = {"layers.*.moe.experts": tshard.parallel.ExpertParallel()}
        tshard.shard_module(model, mesh, plan, local_batch=0, fully_shard=0)
        ```
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        layouts = dict.fromkeys(_weights_of(module), (Shard(0),))
        place_params.place_parameters(module, mesh_of(device_mesh), layouts, self.src_data_rank)
        vars(module)["forward"] = partial(_with_own_tokens, module, vars(module).get("forward"))
        return module


def _weights_of(module: nn.Module) -> list[str]:
    own = dict(module.named_parameters())
    if not own or any("." in name for name in own) or len({w.shape[:1] for w in own.values()}) > 1:
        shapes = {name: list(weight.shape) for name, weight in own.items()}
        raise ValueError(
            f"ExpertParallel needs parameters that the {type(module).__name__} owns directly, each "
            f"with a slice for every expert along dim 0; it has {shapes}"
        )
    return list(own)


def expand_plan(
    model: nn.Module, mesh: Mesh, plan: Mapping[str, object], data_axes: Axes
) -> tuple[Mapping[str, object], list[nn.Module]]:
    """The plan with placements for its `ExpertParallel` entries, and the modules that they name."""
    if not isinstance(plan, Mapping) or not any(
        isinstance(s, ParallelStyle) for s in plan.values()
    ):
        return plan, []
    axis = mesh.names.index("ep") if "ep" in mesh.names else (data_axes or mesh.axes)[-1]
    layout = [Shard(0) if each == axis else REPLICATE for each in mesh.axes]
    modules, expanded, experts = dict(model.named_modules()), dict[str, object](), []
    for pattern, wanted in plan.items():
        if isinstance(wanted, ExpertParallel):
            for path in place_params.matches(pattern, modules, "submodule"):
                experts.append(modules[path])
                names = [f"{path}.{name}".lstrip(".") for name in _weights_of(modules[path])]
                expanded.update(dict.fromkeys(names, layout))
        elif isinstance(wanted, ParallelStyle):
            raise TypeError(
                f"shard_module: give '{pattern}' placements, or pass its {type(wanted).__name__} "
                "to parallelize_module"
            )
        else:
            expanded[pattern] = wanted
    return expanded, experts


def route_sorted(hooks: ModelHooks, experts: list[nn.Module]) -> None:
    for module in experts:
        hooks.set(module, "forward", partial(_routed, module, vars(module).get("forward")))


def _one_choice_each(tokens: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    counts = counts.full_tensor() if isinstance(counts, ShardedTensor) else counts
    choices = torch.repeat_interleave(counts.long(), output_size=len(tokens))[:, None]
    return tokens, choices, torch.ones_like(choices, dtype=tokens.dtype)


def _run_sorted(
    module: nn.Module, own: moe.OwnForward, tokens: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """This rank's experts, on rows that have arrived by sender."""
    choices, experts = choices.flatten(), len(next(iter(parameter_table(module).values())))
    order = choices.argsort(stable=True)
    counts = choices.new_zeros(experts).index_add_(0, choices, torch.ones_like(choices))
    results: Tensor = moe.usual(module, own, tokens[order], counts)
    return results[order.argsort()] * weights


def _routed(module: nn.Module, own: moe.OwnForward, tokens: Tensor, counts: Tensor) -> Any:
    run = partial(_run_sorted, module, own)
    return moe.expert_parallel(module, run, *_one_choice_each(tokens, counts))


def _with_own_tokens(module: nn.Module, own: moe.OwnForward, tokens: Tensor, counts: Tensor) -> Any:
    weights = {name: w for name, w in parameter_table(module).items() if w is not None}
    if isinstance(tokens, ShardedTensor):
        return _routed(module, own, tokens, counts)
    spec = spec_of(next(iter(weights.values())))
    shards = {name: to_local(weight) for name, weight in weights.items()}
    run = partial(_run_sorted, module, own)
    experts = moe.LocalExperts(module, run, shards, spec, mesh_in(spec).axes)
    return experts.run(*_one_choice_each(tokens, counts))


dynamo.keep_from_dynamo(_routed)
dynamo.keep_from_dynamo(_with_own_tokens)
