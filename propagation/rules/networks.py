"""Normalisation, recurrent cells, embedding and classification loss."""

from __future__ import annotations

from tshard.propagation.call import Call
from tshard.propagation.registry import rule
from tshard.propagation.rule import Dim, Rule
from tshard.propagation.rules.dims import LETTERS, along, letters

NO_REDUCTION, MEAN = 0, 1  # Torch's codes for a loss's `reduction`.


@rule("_fused_rms_norm _fused_rms_norm_backward native_layer_norm native_layer_norm_backward")
def layer_norm(call: Call) -> Rule | None:
    """By row, which needs no communication, or by feature, which exchanges each row's moments."""
    if call.input.numel == 0:
        return None
    ndim = call.input.ndim
    lead = ndim - len(call.normalized_shape)
    dims, features, rows = letters(ndim), LETTERS[lead:ndim], letters(ndim, range(lead, ndim))
    named = {"input": dims, "grad_out": dims, "mean": rows, "rstd": rows}
    is_backward = call.schema.name.endswith("_backward")
    return call.rule(
        [dims, features, features] if is_backward else [dims, rows, rows],
        {**named, "weight": features, "bias": features},
        exchanged=features,
    )


@rule("native_group_norm native_group_norm_backward")
def group_norm(call: Call) -> Rule | None:
    """Where space is cut it swaps statistics. So does the decomposition of its backward."""
    cut = [dim for dim in range(2, call.input.ndim) if call.input.axes_of(dim)]
    is_backward = call.schema.name.endswith("_backward")
    if call.input.numel == 0 or (cut and is_backward):
        return None
    channels: Dim = ("g", call.C // call.group)
    space = [LETTERS[-dim] if dim in cut else "" for dim in range(2, call.input.ndim)]
    dims = ["b", channels, *space]
    named = {"input": dims, "grad_out": dims, "weight": [channels], "bias": [channels]}
    return call.rule(
        [dims, [channels], [channels]] if is_backward else [dims, "bg", "bg"],
        {**named, "mean": "bg", "rstd": "bg"},
        exchanged="".join(space),
    )


@rule("_weight_norm_interface _weight_norm_interface_backward")
def weight_norm(call: Call) -> Rule:
    """By the one dim that has a norm for each index."""
    return along(call, set(range(call.operands[0].ndim)) - {call.dim})


@rule("_thnn_fused_gru_cell _thnn_fused_gru_cell_backward")
@rule("_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl")
def recurrent_cell(call: Call) -> Rule:
    """By sample. The vectors are biases and their gradients."""
    return along(call, [1])


@rule("embedding")
def embedding(call: Call) -> Rule:
    """With the rows `V` sharded, each rank looks up those that it holds, and zeros for the rest."""
    batch = letters(call.indices.ndim)
    return Rule(["VH", batch], [[*batch, "H"]])


@rule("embedding_dense_backward")
def embedding_backward(call: Call) -> Rule:
    """With the tokens sharded, the table's gradient is a pending sum. Its rows `V` may be cut."""
    if call.scale_grad_by_freq:  # Counting how often each row occurs takes all the indices.
        batch = [""] * call.indices.ndim
        return Rule([[*batch, "H"], batch], [["", "H"]])
    dims = letters(call.indices.ndim)
    return Rule([[*dims, "H"], dims], ["VH"])


@rule("nll_loss_backward nll_loss_forward")
def nll_loss(call: Call) -> Rule | None:
    """By sample `b` or class `c`. A mean over sharded samples swaps its sum and total weight."""
    batch = "b" * (call.self.ndim - 1)
    if call.target.ndim != len(batch) or call.self.numel == 0:
        return None
    losses = batch if call.reduction == NO_REDUCTION else ""
    named = {"self": batch + "c", "target": batch, "grad_output": losses}
    if call.schema.name == "nll_loss_backward":
        unread = [call.owners.index("total_weight")] * (call.reduction != MEAN)
        return call.rule([batch + "c"], named, unread=unread)
    return call.rule(
        [losses, ""],
        named,
        exchanged=batch * (call.reduction == MEAN),
        independent={1: "c" + losses},
    )
