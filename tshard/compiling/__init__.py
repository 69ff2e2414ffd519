"""What `torch.compile` sees of a sharded tensor.

While torch traces, a sharded tensor holds a `Traced` value around a fake shard, and its ops go to
this package's dispatch. That asks the same planner as eager mode does, about the example's sizes,
and then leaves only local ops and functional collectives in the graph.
"""

from tshard.compiling.conversions import from_local, full_tensor, redistribute, to_local
from tshard.compiling.protocol import install

__all__ = ["from_local", "full_tensor", "install", "redistribute", "to_local"]
