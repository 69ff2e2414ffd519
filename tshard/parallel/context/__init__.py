"""Context parallel: attention over a sequence that is sharded by position, as [B, H, S/n, D].

    Ulysses              an all-to-all to [B, H/n, S, D], attention, and an all-to-all back
    chunked all-gather   queries stay; keys and values arrive in n all-gathers of [B, H, S/n, D]
                         each, beside the compute, and the results merge by their log-sum-exp
    replicated K and V   queries stay, and each rank already has all keys and values

`propagation/context.py` chooses among them by cost. `attention` catches the call, and
`all_gather_kv` runs the second method.
"""
