"""Gradients of sharded tensors: their layouts, their reductions, and torch.func."""
