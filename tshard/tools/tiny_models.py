"""Models in plain torch for `tshard doctor --full`, which cannot count on transformers."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tshard.propagation.placements import Shard

VOCABULARY, WIDTH, HIDDEN, LAYERS = 256, 64, 128, 3

# Megatron's layouts: the vocabulary is split, and each MLP by columns and then by rows.
TENSOR_PLAN = {
    "embedding.weight": Shard(0),
    "*.up.*": Shard(0),
    "*.down.weight": Shard(1),
    "head.weight": Shard(0),
}
EXPERT_PLAN = {"*.experts.*": Shard(0)}


class LanguageModel(nn.Module):
    """Maps tokens to their loss. It has MLP layers, or MoE layers if there are `experts`."""

    def __init__(self, experts: int = 0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(MoE(experts) if experts else MLP() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden, tokens)
        return F.cross_entropy(self.head(hidden).float(), targets)


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        update: Tensor = self.down(F.gelu(self.up(self.norm(hidden))))
        return hidden + update


class MoE(nn.Module):
    """A token's id picks its two experts. With top-k, rounding alone could change a choice."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 2), Experts(experts)

    def forward(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        choices = torch.stack([tokens, tokens + 1], 1) % self.experts.num_experts
        update: Tensor = self.experts(hidden, choices, self.router(hidden).softmax(1))
        return hidden + update


class Experts(nn.Module):
    """Has transformers' experts interface, by which `shard_module` recognises experts."""

    has_gate = True

    def __init__(self, count: int) -> None:
        super().__init__()
        self.num_experts = count
        self.gate_up_proj = nn.Parameter(torch.randn(count, WIDTH, 2 * WIDTH) / WIDTH**0.5)
        self.down_proj = nn.Parameter(torch.randn(count, WIDTH, WIDTH) / WIDTH**0.5)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Each expert runs every token, and weighs by zero those that did not choose it."""
        shares = hidden.new_zeros(len(hidden), self.num_experts).scatter_add(1, choices, weights)
        outputs = self._apply_gate(hidden @ self.gate_up_proj) @ self.down_proj
        return (outputs * shares.T.unsqueeze(2)).sum(0)
