"""Data parallel training: DDP, FSDP (ZeRO-3) and HSDP, on one scheduler.

Parameters travel in groups, usually one for each transformer block. For a weight of shape [N, K] on
n ranks:

    DDP    each rank holds [N, K]     backward: all-reduce of the gradient, [N, K]
    FSDP   each rank holds [N/n, K]   forward and backward: all-gather to [N, K]
                                      backward: reduce-scatter of the gradient to [N/n, K]
    HSDP   FSDP along one mesh axis, and DDP along another: the reduce-scatter is followed by an
           all-reduce of [N/n, K]

A group's all-gather runs while the group before it computes, and its reduction while the next
group's backward does. Read `param_groups`, `all_gather`, `reduce_grads`, `group_call`, `scheduler`
and `hooks`, in that order.
"""
