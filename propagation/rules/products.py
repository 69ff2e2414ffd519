"""Matrix products, convolutions and attention.

For `mk,kn->mn`, sharding `m` is data or sequence parallel, sharding `n` is column parallel, and
sharding `k` is row parallel, which leaves a pending sum.
"""

from __future__ import annotations

from dataclasses import replace

from tshard.propagation.call import Call
from tshard.propagation.registry import rule
from tshard.propagation.rule import Dim, Dims, Part, Rule
from tshard.propagation.rules.dims import broadcast
from tshard.propagation.spec import Spec
from tshard.propagation.windows import windowed_dims

_PRODUCTS = {
    "_int_mm": "mk,kn->mn",
    "bmm": "bmk,bkn->bmn",
    "dot": "k,k->",
    "mm": "mk,kn->mn",
    "mv": "mk,k->m",
    "vdot": "k,k->",
}
_PRODUCTS_WITH_BIAS = {
    "_addmm_activation": "mk,kn->mn",
    "addbmm": "bmk,bkn->mn",
    "addmm": "mk,kn->mn",
    "addmv": "mk,k->m",
    "addr": "m,n->mn",
    "baddbmm": "bmk,bkn->bmn",
}


@rule(" ".join(_PRODUCTS))
def product(call: Call) -> Rule:
    return Rule.einsum(_PRODUCTS[call.schema.name])


@rule(" ".join(_PRODUCTS_WITH_BIAS))
def product_with_bias(call: Call) -> Rule:
    """`bias + product`. With `k` sharded the bias is an addend, so that it counts once."""
    bare = Rule.einsum(_PRODUCTS_WITH_BIAS[call.schema.name])
    bias = broadcast(call.self.shape, bare.outputs[0], call.results[0].shape)
    if call.schema.name == "_addmm_activation":  # It needs the whole sum.
        return replace(bare, inputs=[bias, *bare.inputs]).without("k")
    return replace(bare, inputs=[bias, *bare.inputs], addends=[0])


@rule("_scaled_mm _scaled_mm_v2")
def scaled_product(call: Call) -> Rule | None:
    """An fp8 product with one scale for each tensor, or for each row and column."""
    left, right, result = call.self, call.mat2, call.results[0]
    scales = [
        s for s, name in zip(call.operands, call.owners, strict=True) if name[:-1] == "scale_"
    ]
    if len(scales) != 2 or list(call.get("contraction_dim", ())) not in ([], [1, 0]):
        return None
    # The fp8 kernels need both sizes to be multiples of 16, so shards are cut in such units.
    k, n = (
        (name, 16) if size % 16 == 0 else "" for name, size in zip("kn", right.shape, strict=True)
    )
    if result.dtype.itemsize == 1 or call.get("scale_result"):  # Terms cannot be rounded to fp8.
        k = ""
    named: dict[str, Dims] = {"self": ["m", k], "mat2": [k, n], "bias": [n]}
    if [scale.shape for scale in scales] == [(left.shape[0], 1), (1, right.shape[1])]:
        named |= {"scale_a": ["m", ""], "scale_b": ["", n]}
    elif any(scale.numel != 1 for scale in scales):
        return None
    if call.bias is not None and call.bias.ndim != 1:
        return None
    biases = [i for i, name in enumerate(call.owners) if name == "bias"]
    return call.rule([["m", n]], named, addends=biases)


@rule("_grouped_mm")
def grouped_product(call: Call) -> Rule | None:
    """Each expert's product. The dim that `offs` divides among the experts stays whole."""
    left, right = call.self, call.mat2
    if call.bias is not None or (left.ndim, right.ndim) == (3, 2):
        return None
    unit = 16 // left.dtype.itemsize  # The kernels need rows of whole 16-byte vectors.
    if right.shape[-1] % unit:  # The result would have padded rows.
        return None
    m, k, n = (
        (name, unit) if size % unit == 0 else ""
        for name, size in zip("mkn", (*left.shape[-2:], right.shape[-1]), strict=True)
    )
    if left.ndim == 3:
        return call.rule([["g", m, n]], {"self": ["g", m, k], "mat2": ["g", k, n]})
    if right.ndim == 3:
        return call.rule([["", n]], {"self": ["", k], "mat2": ["", k, n]})
    return call.rule([["", m, n]], {"self": [m, ""], "mat2": ["", n]})


@rule("convolution convolution_backward")
def convolution(call: Call) -> Rule | None:
    """By batch, by channel or by group of channels, and with halos in space."""
    weight, groups = call.weight, call.groups
    if call.input.ndim != weight.ndim:
        return None
    windowed = windowed_dims(call, 2)
    space = ["xyz"[dim - 2] if dim in windowed else "" for dim in range(2, weight.ndim)]
    # The channels: input `i` and output `o`. A grouped convolution is cut only between groups `g`.
    read: Dim = "i"
    written: Dim = "o"
    kernel: list[Dim] = ["i", "o"] if call.transposed else ["o", "i"]
    if groups > 1:
        result = call.get("grad_output") or call.results[0]
        read, written = (("g", spec.shape[1] // groups) for spec in (call.input, result))
        kernel = [read if call.transposed else written, ""]
    source, target, kernel = ["b", read, *space], ["b", written, *space], kernel + [""] * len(space)
    named = {"input": source, "weight": kernel, "bias": [written], "grad_output": target}
    if call.schema.name == "convolution":
        return call.rule([target], named, addends=[2] * (call.bias is not None))
    return call.rule([source, kernel, [written]], named, independent={2: "i"})


_BACK_ENDS = "cudnn_attention efficient_attention flash_attention flash_attention_for_cpu"


@rule(
    " ".join(
        f"_scaled_dot_product_{x} _scaled_dot_product_{x}_backward" for x in _BACK_ENDS.split()
    )
)
def attention(call: Call) -> Rule | list[Part] | None:
    """By batch `b`, by key/value head `h`, or by the query heads `r` that share one."""
    if call.query.ndim != 4:
        return None
    (batch, heads, *_), shared = call.query.shape, call.key.shape[1]
    if 0 in (heads, shared) or heads % shared or call.value.shape[:2] != call.key.shape[:2]:
        return None
    sizes = {"h": shared, "r": heads // shared}
    by_head: dict[int, Dim] = {shared: "h" * (shared > 1)}
    by_head[heads] = [name for name, size in sizes.items() if size > 1]

    # Operands and results alike are [B, H, ...]. Positions stay whole here: `context.py` shards
    # those.
    def dims(spec: Spec) -> list[Dim]:
        if spec.ndim < 3:  # Seeds, sequence lengths, and masks that all heads share.
            return [""] * spec.ndim
        leading = ["b" if spec.shape[0] == batch else "", by_head.get(spec.shape[1], "")]
        return leading + [""] * (spec.ndim - 2)

    mask = call.get("attn_mask") or call.get("attn_bias")
    if mask is not None and mask.ndim == 3:
        return None
    found = Rule(
        [dims(spec) for spec in call.operands],
        [dims(spec) for spec in call.results],
        sizes,
        independent={i: "bhr" for i, spec in enumerate(call.results) if spec.ndim < 3},
    )
    if not (call.dropout_p and call.schema.name.endswith("_backward")):
        return found
    # Backward draws forward's masks again, so it must run on the same shards.
    operands, results = (tuple(range(len(specs))) for specs in (call.operands, call.results))
    return [Part(found, operands, results, kept=call.owners.index("out"))]


@rule("torch_attn::_varlen_attn torch_attn::_varlen_attn_backward")
def variable_length_attention(call: Call) -> Rule | None:
    """By head. Tensors are [tokens, heads, features], and the log-sum-exp is [heads, tokens]."""
    heads, shared = call.query.shape[1], call.key.shape[1]
    if call.key.ndim != 3 or 0 in (heads, shared) or heads % shared:
        return None
    sizes = {"h": shared, "r": heads // shared}
    by_head: dict[int, Dim] = {shared: "h" * (shared > 1)}
    by_head[heads] = [name for name, size in sizes.items() if size > 1]

    def dims(spec: Spec) -> list[Dim]:
        if spec.ndim == 3:
            return ["", by_head[spec.shape[1]], ""]
        is_lse = spec.ndim == 2 and spec.shape[0] == heads
        return [by_head[heads], ""] if is_lse else [""] * spec.ndim

    return Rule(
        [dims(spec) for spec in call.operands],
        [dims(spec) for spec in call.results],
        sizes,
        independent={i: "hr" for i, spec in enumerate(call.results) if spec.ndim < 2},
    )
