"""Expert parallel, for mixtures of experts (MoE): experts stay, and tokens travel.

Each rank holds [E/n, ...] of the experts' weights. For T tokens that each choose k experts:

    dispatch   an all-to-all of the counts, which the host waits for, then of the rows, [T * k, D]
    combine    an all-to-all of the experts' results, [T * k, D], and their weighted sum, [T, D]

`moe` finds the experts in a model, and `token_dispatch` moves the tokens.
"""
