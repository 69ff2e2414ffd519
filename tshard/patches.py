"""Everything that tshard changes in torch and in other libraries, in one table.

`import tshard` only registers tshard's own types and `tshard::` operators. Each row below is
applied once, when its trigger first fires, and hands objects that are not sharded to the original.
`tshard doctor` prints the table, and the manual's page is made from it.

A row names its installer as text, so that this module imports nothing and any layer can call it.
"""

from __future__ import annotations

import pkgutil
import sys
import warnings
from collections.abc import Callable
from enum import Enum
from functools import wraps
from typing import Any, NamedTuple

import torch


class Trigger(Enum):
    MESH = "a mesh is first used"  # Which precedes any sharded tensor, even an unpickled one.
    CUDA_MESH = "a CUDA mesh is first used"
    MODEL = "a sharded parameter is put on a module"
    TRACE = "a sharded tensor is first traced"
    PREPARE = "`tshard.prepare` gets a trainer"
    STRATEGY = "a Lightning strategy is made"


class Patch(NamedTuple):
    target: str
    reason: str
    trigger: Trigger
    installer: str  # "module:function", below `tshard`.
    ends_with: str  # The change upstream that would make it unnecessary.
    library: str | None = None  # It waits until the program has imported this module.
    before_torch: str | None = None  # The first release that does not need it.

    @property
    def is_needed(self) -> bool:
        return self.before_torch is None or torch.__version__ < self.before_torch

    @property
    def is_applied(self) -> bool:
        return self.is_needed and self not in _waiting[self.trigger]


_ABOVE_AUTOGRAD = "a way for a subclass to take one op above autograd"
_SUBCLASSES_IN_DYNAMO = "Dynamo's support for tensor subclasses"
_PROTOCOL = "a protocol for distributed tensors other than DTensor"

PATCHES = (
    Patch(
        "`Tensor.data`",
        "`plain.data = sharded` shards a leaf, and a write through `.data` to a gathered weight "
        "must reach its parameter.",
        Trigger.MESH,
        "core.shard_in_place:install",
        "a hook for reading and setting `.data`",
    ),
    Patch(
        "`Tensor.__bases__`",
        "Inside `torch.func` every tensor is of torch's own class, yet needs `to_local` and more.",
        Trigger.MESH,
        "core.autograd.functorch:install",
        "wrappers that forward a subclass's members",
    ),
    Patch(
        "`torch.autograd._engine_run_backward`",
        "`autograd.grad` gives a plain tensor a plain gradient, also through a custom Function.",
        Trigger.MESH,
        "core.autograd.leaf_hooks:install",
        "a check of a gradient's type against its tensor's",
    ),
    Patch(
        "`__call__` of `cond`, `while_loop` and `flex_attention`",
        "They run on shards, with autograd outside.",
        Trigger.MESH,
        "core.interop.higher_order:install",
        _ABOVE_AUTOGRAD,
    ),
    Patch(
        "subclass kernels of `tensor_split`, `lstm`, `gru`, `rnn_tanh`, `rnn_relu` and "
        "`_has_compatible_shallow_copy_type`",
        "They read memory, or choose cuDNN, before dispatch reaches a subclass.",
        Trigger.MESH,
        "core.interop.aten_overrides:install",
        _ABOVE_AUTOGRAD,
    ),
    Patch(
        "subclass kernel of `linear`",
        "One trip to Python takes the place of twelve.",
        Trigger.MESH,
        "core.fastpath.linear:install",
        _ABOVE_AUTOGRAD,
    ),
    Patch(
        "subclass kernel of `scaled_dot_product_attention`",
        "Context parallel needs backward to find the operands where forward put them.",
        Trigger.MESH,
        "tensor_methods:install_context_parallel",
        _ABOVE_AUTOGRAD,
    ),
    Patch(
        "a global hook on the registration of parameters",
        "A model keeps its settings when a parameter is replaced. It also fires the next trigger.",
        Trigger.MESH,
        "parallel.state:watch_parameters",
        "registration hooks for one module",
    ),
    Patch(
        "`safetensors.torch._find_shared_tensors`",
        "It would read from a sharded tensor's address, where no memory lies.",
        Trigger.MESH,
        "core.interop.data_ptr:guard_safetensors",
        "a check that a tensor has memory",
    ),
    Patch(
        "`triton.JITFunction.run`",
        "A kernel gets the total of a pending sum, or for a split tensor says what to pass.",
        Trigger.CUDA_MESH,
        "core.interop.data_ptr:guard_triton",
        "a check that a tensor has memory",
    ),
    Patch(
        "`CUDAGraph.capture_begin`, `capture_end` and `replay`",
        "Pending sums and generators must be renewed at each replay.",
        Trigger.CUDA_MESH,
        "_torch.cuda_graphs:install",
        "hooks that run while the capture is open",
    ),
    Patch(
        "a global hook on the registration of submodules, and `FSDPParamGroup.__init__`",
        "A model notices new layers. Torch's DDP and FSDP2 would misread shards, and are refused.",
        Trigger.MODEL,
        "parallel.refuse_wrappers:install",
        "registration hooks for one module",
    ),
    Patch(
        "global hooks around `Optimizer.step`, and `_process_value_according_to_param_policy`",
        "Optimizer state that is whole, from before sharding or from a file, gets its layout.",
        Trigger.MODEL,
        "parallel.load_hooks:install",
        "a way to find a parameter's optimizers",
    ),
    Patch(
        "`torch.optim._muon._single_tensor_muon`",
        "One rank orthogonalises each matrix for all.",
        Trigger.MODEL,
        "parallel.muon:install",
        "a distributed Muon",
    ),
    Patch(
        "`torch.jit._trace.make_module`",
        "A trace would hold one rank's shards as constants, so a sharded model is refused.",
        Trigger.MODEL,
        "core.interop.export:install",
        "torch 2.16, which has no `torch.jit.trace`",
        before_torch="2.16",
    ),
    Patch(
        "`RNNBase.flatten_parameters`",
        "It would point sharded weights into one cuDNN buffer.",
        Trigger.MODEL,
        "core.interop.data_ptr:guard_recurrent_layers",
        "a check that a tensor has memory",
    ),
    Patch(
        "`torch.distributed.checkpoint`: `_gather_state_dict`, `_create_cpu_state_dict` and "
        "`StateDictStager._offload_tensor`",
        "`full_state_dict=True` gathers only DTensors, and `async_save` copies from addresses.",
        Trigger.MESH,
        "integrations.torch_checkpoint:install",
        _PROTOCOL,
    ),
    Patch(
        "the methods of `PipelineStage` that run its module",
        "A stage sends plain tensors, and probes shapes with inputs that hold no values.",
        Trigger.MODEL,
        "_torch.pipelining:install",
        _PROTOCOL,
    ),
    Patch(
        "transformers' `save_pretrained` and `resize_token_embeddings`",
        "Weights are gathered for saving, and a new head is sharded.",
        Trigger.MODEL,
        "integrations.huggingface.model_methods:adapt_transformers",
        _PROTOCOL,
        library="transformers.modeling_utils",
    ),
    Patch(
        "peft's `save_pretrained`",
        "Adapters are gathered for saving.",
        Trigger.MODEL,
        "integrations.huggingface.model_methods:adapt_peft",
        _PROTOCOL,
        library="peft.peft_model",
    ),
    Patch(
        "diffusers' `save_pretrained`, and its group offloading's test for tensor subclasses",
        "Weights are gathered for saving, and move through `.data`, which keeps their hooks.",
        Trigger.MODEL,
        "integrations.huggingface.model_methods:adapt_diffusers",
        _PROTOCOL,
        library="diffusers.models.modeling_utils",
    ),
    Patch(
        "`Tensor.__coerce_same_metadata_as_tangent__`",
        "A compiled backward gets plain zeros for an output that it does not reach.",
        Trigger.TRACE,
        "compiling.protocol:conform_plain_gradients",
        "zeros of the output's own class",
    ),
    Patch(
        "the Python kernels of the upsampling ops",
        "Tracing would turn them into indexing before a subclass sees them.",
        Trigger.TRACE,
        "compiling.protocol:keep_upsampling_whole",
        "decompositions that run after subclasses",
    ),
    Patch(
        "Dynamo's `is_safe_constant`, `get_tensor_storages` and `_lift_basic_symbols`",
        "Placements cross graph breaks, loops take sharded tensors, and shards' sizes are bound.",
        Trigger.TRACE,
        "compiling.protocol:fill_dynamos_gaps",
        _SUBCLASSES_IN_DYNAMO,
    ),
    Patch(
        "`torch._higher_order_ops.utils._collect_fake_inputs`",
        "It refuses subclasses among the operands of `cond` and `while_loop`.",
        Trigger.TRACE,
        "compiling.protocol:allow_in_branches",
        "torch 2.13",
        before_torch="2.13",
    ),
    Patch(
        "Inductor's `SchedulerNode.recompute_size_and_body`",
        "On CPUs it can move a kernel that reads a sum ahead of that sum's all-reduce.",
        Trigger.TRACE,
        "_torch.compat:keep_reads_after_all_reduces",
        "torch 2.14",
        before_torch="2.14",
    ),
    Patch(
        "TRL's `_ChunkedLogProbFunction`",
        "Its kernel needs the whole head, which would have to be gathered.",
        Trigger.PREPARE,
        "integrations.huggingface.trl_scores:install",
        _PROTOCOL,
        library="trl.trainer.utils",
    ),
    Patch(
        "`gather` and `gather_object` in TRL's GRPO and RLOO trainers",
        "They would count each batch once for every rank that shares it, and so mix up rewards.",
        Trigger.PREPARE,
        "integrations.huggingface.trainer:gather_trl_by_batches",
        "calls of the accelerator's own methods",
        library="trl.trainer.utils",
    ),
    Patch(
        "Lightning's `_has_dtensor_modules`",
        "Its checkpoints hold sharded tensors, but it looks for DTensors first.",
        Trigger.STRATEGY,
        "lightning:_count_as_distributed",
        _PROTOCOL,
    ),
)

_waiting = {
    trigger: [patch for patch in PATCHES if patch.trigger is trigger and patch.is_needed]
    for trigger in Trigger
}


def apply(trigger: Trigger) -> None:
    """Install the rows of this trigger that are not installed yet."""
    waiting = _waiting[trigger]
    while patch := next(filter(_is_ready, waiting), None):
        waiting.remove(patch)  # First, since an installer may fire the trigger again.
        try:
            pkgutil.resolve_name(f"tshard.{patch.installer}")()
        except (AttributeError, ImportError) as error:
            warnings.warn(
                f"tshard cannot adapt {patch.target} in the installed version ({error}), so this "
                f"no longer holds: {patch.reason} Upgrade tshard",
                stacklevel=2,
            )


def _is_ready(patch: Patch) -> bool:
    return patch.library is None or patch.library in sys.modules


def wrap(owner: object, name: str, around: Callable[..., object]) -> Callable[..., Any]:
    """Have calls of a function or method become `around(usual, *args)`, and return the wrapper."""
    usual = getattr(owner, name)

    @wraps(usual)
    def wrapper(*args: object, **kwargs: object) -> object:
        return around(usual, *args, **kwargs)

    setattr(owner, name, wrapper)
    return wrapper
