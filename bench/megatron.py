"""Megatron's tensor parallelism by hand, on transformers' Llama: plain tensors and collectives."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn

COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
ROWS = ("o_proj", "down_proj")


def all_reduce(tensor, group, op="sum"):
    """Eager mode reduces in place, so the tensor must be the caller's own."""
    if torch.compiler.is_compiling():
        return functional.all_reduce(tensor, op, group)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), group)
    return tensor


class Enter(torch.autograd.Function):
    """Into a parallel region: the ranks' gradients add up."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return all_reduce(gradient.contiguous(), ctx.group), None


class Leave(torch.autograd.Function):
    """Out of a parallel region: the ranks' results add up."""

    @staticmethod
    def forward(ctx, x, group):
        if not torch.compiler.is_compiling():
            ctx.mark_dirty(x)
        return all_reduce(x, group)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class CrossEntropy(torch.autograd.Function):
    """The mean loss, from each rank's share of the vocabulary."""

    @staticmethod
    def forward(ctx, logits, targets, first, group):
        shifted = logits - all_reduce(logits.amax(1, keepdim=True), group, "max")
        columns = (targets - first).unsqueeze(1)
        held = (columns >= 0) & (columns < logits.shape[1])
        columns = columns * held
        picked = shifted.gather(1, columns) * held
        weights = shifted.exp_()
        picked, total = all_reduce(torch.stack([picked, weights.sum(1, keepdim=True)]), group)
        ctx.save_for_backward(weights, total, columns, held)
        return (total.log() - picked).mean()

    @staticmethod
    def backward(ctx, gradient):
        weights, total, columns, held = ctx.saved_tensors
        scale = gradient / weights.shape[0]
        return (weights * (scale / total)).scatter_add_(1, columns, -scale * held), None, None, None


class Embedding(nn.Module):
    def __init__(self, weight, first, group):
        super().__init__()
        self.weight, self.first, self.group = weight, first, group

    def forward(self, ids):
        rows = ids - self.first
        held = (rows >= 0) & (rows < self.weight.shape[0])
        return Leave.apply(F.embedding(rows * held, self.weight) * held.unsqueeze(-1), self.group)


class RowLinear(nn.Module):
    def __init__(self, weight, group):
        super().__init__()
        self.weight, self.group = weight, group

    def forward(self, x):
        product = F.linear(x.flatten(0, -2), self.weight)
        return Leave.apply(product, self.group).view(*x.shape[:-1], -1)


def _enter(group, module, args, output):
    return Enter.apply(output, group) if torch.is_grad_enabled() else output


class Megatron:
    def __init__(self, model, mesh):
        self.model, self.group, self.ranks = model, mesh.get_group(), mesh.size()
        rank, group = mesh.get_local_rank(), self.group

        def share(linear, dim):
            part = linear.weight.detach().chunk(self.ranks, dim)[rank]
            return nn.Parameter(part.clone(memory_format=torch.contiguous_format))

        for name, module in list(model.named_modules()):
            if name.endswith(COLUMNS):
                module.weight = share(module, 0)
            elif name.endswith(ROWS):
                model.set_submodule(name, RowLinear(share(module, 1), group))
            elif name.endswith("norm"):  # Each norm feeds one parallel region.
                module.register_forward_hook(partial(_enter, group))
        table = share(model.model.embed_tokens, 0)
        self.first = rank * len(table)
        model.model.embed_tokens = Embedding(table, self.first, group)
        model.lm_head.weight = table

    def loss(self, ids, targets):
        logits = self.model(ids, use_cache=False).logits
        return CrossEntropy.apply(logits.flatten(0, 1), targets.flatten(), self.first, self.group)

    def forward_backward(self, ids, targets):
        loss = self.loss(ids, targets)
        loss.backward()
        return loss.detach()

    def greedy(self, logits):
        best, columns = logits.max(-1)
        own = torch.stack([best, (columns + self.first).to(best.dtype)])
        everyone = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(everyone, own, self.group)
        best, tokens = torch.stack(everyone, 1)
        return tokens.gather(0, best.argmax(0, keepdim=True))[0].long()
