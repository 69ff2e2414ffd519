"""Tensor parallel and sequence parallel, as in Megatron-LM.

A column-parallel layer holds [out/n, in] of its weight, and turns [B, S, in] into [B, S, out/n].
The row-parallel layer after it holds [out, in/n], and leaves a pending sum of shape [B, S, out].

    tensor parallel     an all-reduce of [B, S, out] settles that sum
    sequence parallel   a reduce-scatter to [B, S/n, out] does, and an all-gather follows the norm

The engine finds these collectives from the weights' placements alone. This folder has the two ways
to say more: `pins` fix an activation's layout, and `styles` are DTensor's API.
"""
