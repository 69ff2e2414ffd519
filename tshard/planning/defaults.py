"""Example inputs for a transformers model, and the plan of `shard_module(model, mesh)`."""

from __future__ import annotations

import inspect
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from tshard.comm.mesh import Mesh
from tshard.planning.capture import NotCapturable, capture
from tshard.planning.progress import progress
from tshard.planning.records import PlanRecord
from tshard.planning.solving import TIME_LIMIT, on_first_rank, solve
from tshard.propagation.graph.graph import Role
from tshard.propagation.graph.search import MemoryBudgetError
from tshard.propagation.graph.solver import require_scipy
from tshard.propagation.placements import REPLICATE, Layout, Shard

_SHORT_SEQUENCE = 16  # Tokens in the sample that the default plan is made for.
_STATES = 100  # So many that only sharded weights, and never activations, can meet a budget.
_SAVING = 0.99  # Of the memory that sharding the other matrices would save.


def example_inputs(model: Any, batch: int, length: int) -> dict[str, Any]:
    """Keyword arguments for a training step, on meta. `length` counts tokens."""
    kind, config = getattr(model, "main_input_name", None), getattr(model, "config", None)
    if config is None or kind not in (
        "input_ids",
        "pixel_values",
        "input_features",
        "input_values",
    ):
        raise TypeError(
            f"the inputs of a {type(model).__name__} are not known, as those of most transformers "
            "models are; pass example inputs to tshard.make_plan, and use that plan"
        )
    limit = getattr(config, "max_position_embeddings", None) or length
    tokens = torch.empty(
        batch, min(length, limit) if limit > 0 else length, dtype=torch.int64, device="meta"
    )
    inputs: dict[str, Any] = {kind: tokens}
    if kind != "input_ids":
        inputs[kind] = tokens.new_empty(batch, *_signal_shape(kind, config), dtype=model.dtype)
    accepted = inspect.signature(model.forward).parameters
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens
    if "labels" in accepted and model.get_output_embeddings() is not None:
        inputs["labels"] = tokens
    return inputs


def _signal_shape(kind: str, config: Any) -> tuple[int, ...]:
    """The shape of one sample that is not text: an image, a spectrogram, or raw audio."""
    if kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        return config.num_channels, *((size, size) if isinstance(size, int) else size)
    if kind == "input_features":
        return config.num_mel_bins, 2 * config.max_source_positions
    return (16_000,)  # One second at 16 kHz.


def default_layouts(model: nn.Module, mesh: Mesh) -> dict[str, Layout]:
    """Spreads most of the weights, in the way that costs one short, replicated sample least."""
    require_scipy()
    inputs = example_inputs(model, 1, _SHORT_SEQUENCE)
    try:
        return dict(on_first_rank(mesh, lambda: _spread_weights(model, mesh, inputs)))
    except NotCapturable as error:
        warnings.warn(f"{error}. For now each matrix is sharded by rows", stacklevel=3)
        return {name: (Shard(0),) * mesh.ndim for name, p in model.named_parameters() if p.ndim > 1}


def _spread_weights(model: nn.Module, mesh: Mesh, inputs: dict[str, Any]) -> PlanRecord:
    """Search under a budget that only a plan which shards nearly all matrices can meet."""
    with progress("capturing the model") as report:
        try:
            captured = capture(model, mesh, (), inputs, mesh.device)
        except Exception as error:  # The inputs are a guess; CLIP, for one, needs more.
            raise NotCapturable(
                f"shard_module found no plan for a {type(model).__name__} called with "
                f"{list(inputs)} ({error}); try tshard.make_plan with your own inputs"
            ) from error
        kept = _kept_whole(model) | {node.name for node in captured.graph.with_role(Role.INPUT)}
        layouts = dict.fromkeys(sorted(kept), (REPLICATE,) * mesh.ndim)
        # The peak memory with everything replicated.
        whole = solve(captured, layouts, None, _STATES, None, report).peak_memory or 0
        trained = {gradient.name for gradient in captured.graph.with_role(Role.GRADIENT)}
        # The bytes that sharding can divide. A trained matrix also has a gradient and its states.
        matrices = sum(
            p.numel() * p.itemsize * (2 + _STATES if name in trained else 1)
            for name, p in model.named_parameters()
            if p.ndim > 1 and name not in kept
        )
        budget = max(int(whole - _SAVING * matrices * (1 - 1 / mesh.size)), 1)
        try:
            return solve(captured, layouts, budget, _STATES, TIME_LIMIT, report)
        except MemoryBudgetError as error:
            return solve(captured, layouts, int(error.least * 1.05), _STATES, TIME_LIMIT, report)


def _kept_whole(model: Any) -> set[str]:
    """Small matrices outside the repeated layers, with their biases; a tenth of all at most.

    Sharding one saves little, and eager mode would carry its layout through every layer.
    """
    matrices = {name: p for name, p in model.named_parameters() if p.ndim > 1}
    repeats = Counter(p.shape for p in matrices.values())
    head = getattr(model.get_output_embeddings(), "weight", None)  # It shards the logits.
    room, kept = sum(p.numel() for p in matrices.values()) / 10, set()
    for name, p in sorted(matrices.items(), key=lambda item: item[1].numel()):
        # One outside may share the layers' shape, as BERT's last dense layer does.
        is_outside = not any(map(str.isdigit, name.split(".")))
        is_like_head = head is not None and p.shape == head.shape
        if (repeats[p.shape] == 1 or is_outside) and not is_like_head and p.numel() <= room:
            room -= p.numel()
            kept.add(name)
    owners = {name.rpartition(".")[0] for name in kept}
    vectors = (name for name, p in model.named_parameters() if p.ndim == 1)
    return kept | {name for name in vectors if name.rpartition(".")[0] in owners}
