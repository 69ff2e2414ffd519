"""With this folder on PYTHONPATH, every process compares only shapes. The double has no values.

Unless DOUBLE_COMPILES=1, Triton and torch.compile also stop after their front ends, which find the
errors in a launch or a trace. Making binaries that never run would take ten times as long.
"""

import os
import sys
from functools import partial

import torch
import triton
from torch.utils._pytree import tree_leaves

from tshard.comm import meetings


def have_equal_shapes(actual, expected, *args, **kwargs):
    one, other = ([getattr(x, "shape", ()) for x in tree_leaves(t)] for t in (actual, expected))
    return one == other


def assert_equal_shapes(actual, expected, **options):
    assert have_equal_shapes(actual, expected)


def skip_back_end(backend=None, stages=None, *rest):
    kernels = sys.modules.get("tshard.kernels.backend")
    wants_binaries = bool(kernels and kernels.interceptors)
    if backend is None:  # Triton asks for a cache key.
        return str(wants_binaries), str(wants_binaries)

    def describe(module, metadata):
        sizes = "shared tmem_size global_scratch_size profile_scratch_size"
        metadata.update(dict.fromkeys(sizes.split(), 0), tensordesc_meta=[])
        metadata.update(global_scratch_align=1, profile_scratch_align=1)
        metadata["name"] = module.get_entry_func_name()
        return b"no binary"

    if not wants_binaries:
        stages.update(dict.fromkeys(stages, lambda module, metadata: module), cubin=describe)


torch.testing.assert_close = assert_equal_shapes
torch.equal = torch.allclose = have_equal_shapes
# The double's collectives carry nothing between ranks, so timed loops end at other steps on each.
meetings._Meeting.hold = lambda meeting: None
if os.environ.get("DOUBLE_COMPILES") != "1":
    triton.knobs.runtime.add_stages_inspection_hook = skip_back_end
    torch.compile = partial(torch.compile, backend="aot_eager")
