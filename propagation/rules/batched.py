"""Ops that need some dims whole and treat the rest as a batch: scans, pooling, linalg, FFT."""

from __future__ import annotations

from tshard.propagation.call import Call
from tshard.propagation.registry import family, rule
from tshard.propagation.rule import Rule
from tshard.propagation.rules.dims import along, letters, wrap_dims
from tshard.propagation.schemas import schema_of
from tshard.propagation.windows import SPATIAL, windowed_dims


@rule("_fft_c2c _fft_c2r _fft_r2c cummax cummin cumprod cumsum glu glu_backward logcumsumexp sort")
def along_dim(call: Call) -> Rule:
    return along(call, wrap_dims(call.dim, call.self.ndim))


@rule("flip roll")
def along_dims(call: Call) -> Rule | None:
    dims = call.dims
    return along(call, wrap_dims(dims, call.self.ndim)) if dims not in ([], ()) else None


@rule("tril triu")
def triangle(call: Call) -> Rule:
    return along(call, wrap_dims([-2, -1], call.self.ndim))


@rule("constant_pad_nd")
def pad(call: Call) -> Rule:
    padded = [-1 - i // 2 for i, amount in enumerate(call.pad) if amount]
    return along(call, wrap_dims(padded, call.self.ndim), windowed=windowed_dims(call))


@rule("bucketize")
def bucketize(call: Call) -> Rule | None:
    if "self" not in call.owners:
        return None
    dims = letters(call.self.ndim)
    return call.rule([dims], {"self": dims})


@family(lambda op: bool(SPATIAL.fullmatch(schema_of(op).name)))
def spatial(call: Call) -> Rule:
    """Pooling, padding and resampling, by batch, by channel, and with halos in space."""
    match = SPATIAL.fullmatch(call.schema.name)
    assert match
    ndim = call.results[0].ndim
    space = range(ndim - int(match[2]), ndim)
    return along(call, space, windowed=windowed_dims(call, space[0]))


@rule("cudnn_grid_sampler cudnn_grid_sampler_backward")
@rule("grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward")
def by_sample(call: Call) -> Rule:
    return along(call, range(1, call.grid.ndim))


@rule("_linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd cholesky_inverse")
@rule("cholesky_solve linalg_cholesky_ex linalg_eig linalg_householder_product linalg_inv_ex")
@rule("linalg_ldl_factor_ex linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp")
@rule("linalg_qr linalg_solve_triangular lu_unpack triangular_solve")
def matrices(call: Call) -> Rule | None:
    """Linear algebra on a batch of matrices that every operand has in full."""
    first = call.operands[0]
    batch = first.shape[:-2]
    if call.get("check_errors"):  # Only the rank with the bad matrix would raise.
        return None
    for name, spec in zip(call.owners, call.operands, strict=True):
        is_vector = name in ("LU_pivots", "pivots", "tau") or (
            call.schema.name == "_linalg_solve_ex" and spec.shape == first.shape[:-1]
        )
        if spec.shape[: -1 if is_vector else -2] != batch:
            return None
    unused = [i for i, spec in enumerate(call.results) if spec.shape[: len(batch)] != batch]
    inputs, outputs = (
        [letters(spec.ndim, range(len(batch), spec.ndim)) for spec in specs]
        for specs in (call.operands, call.results)
    )
    for i in unused:  # A result that was not asked for is an empty placeholder.
        outputs[i] = [""] * call.results[i].ndim
    names = "".join(map(str, letters(len(batch))))
    return Rule(inputs, outputs, independent=dict.fromkeys(unused, names))
