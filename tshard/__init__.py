"""A drop-in sharded tensor for PyTorch. `__all__` is the public API; the rest is internal."""

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tshard import tensor_methods as _members  # noqa: F401
from tshard.checkpoint.export import full_state_dict, save_safetensors
from tshard.checkpoint.extras import PerRank
from tshard.checkpoint.job import CheckpointError
from tshard.checkpoint.materialize import init_parameters
from tshard.checkpoint.reading import load_safetensors
from tshard.checkpoint.training import PendingSave, load_checkpoint, save_checkpoint
from tshard.comm.costs import set_profile
from tshard.comm.meetings import RanksDisagree
from tshard.core.creation import (
    distribute_tensor,
    empty,
    full,
    ones,
    rand,
    randn,
    shard_batch,
    zeros,
)
from tshard.core.dispatch.execution import GatherWarning
from tshard.core.fastpath.fused_matmul import matmul
from tshard.core.tensor import ShardedTensor
from tshard.display.pictures import draw
from tshard.integrations.dtensor import from_dtensor, to_dtensor
from tshard.integrations.huggingface.loading import from_pretrained
from tshard.integrations.prepare import prepare
from tshard.model_sharding import shard_module
from tshard.parallel.loss.fused import linear_cross_entropy
from tshard.parallel.state import no_sync
from tshard.parallel.tensor.styles import distribute_module
from tshard.pickling import pickle_shards
from tshard.planning.making import complete_plan, make_plan
from tshard.planning.plan import Plan
from tshard.propagation import (
    CostProfile,
    Link,
    Partial,
    Placement,
    Replicate,
    Rule,
    Shard,
    register_rule,
)
from tshard.propagation.graph.search import MemoryBudgetError
from tshard.tools.dry_run import dry_run
from tshard.tools.explain import explain
from tshard.tools.simulate import simulate

__version__ = "0.2.0"

DTensor = ShardedTensor

__all__ = [
    "CheckpointError",
    "CostProfile",
    "DTensor",
    "DeviceMesh",
    "GatherWarning",
    "Link",
    "MemoryBudgetError",
    "Partial",
    "PendingSave",
    "PerRank",
    "Placement",
    "Plan",
    "RanksDisagree",
    "Replicate",
    "Rule",
    "Shard",
    "ShardedTensor",
    "complete_plan",
    "distribute_module",
    "distribute_tensor",
    "draw",
    "dry_run",
    "empty",
    "explain",
    "from_dtensor",
    "from_pretrained",
    "full",
    "full_state_dict",
    "init_device_mesh",
    "init_parameters",
    "linear_cross_entropy",
    "load_checkpoint",
    "load_safetensors",
    "make_plan",
    "matmul",
    "no_sync",
    "ones",
    "pickle_shards",
    "prepare",
    "rand",
    "randn",
    "register_rule",
    "save_checkpoint",
    "save_safetensors",
    "set_profile",
    "shard_batch",
    "shard_module",
    "simulate",
    "to_dtensor",
    "zeros",
]
