"""The fused head and loss, known as fused linear cross-entropy.

Logits [T, V] are the largest tensor of a training step. Here rows go through the head in pieces,
and a kernel turns each piece into its loss and, in place, its gradient. With the vocabulary split
over n ranks, a piece is [T/p, V/n], and the ranks all-gather three numbers for each row.

Read `fused`, then `head`, which puts it into a transformers model.
"""
