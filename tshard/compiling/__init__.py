"""What `torch.compile` sees of a sharded tensor.

While torch traces, a sharded tensor holds a `Traced` value around a fake shard, and its ops run
through the same planner, handlers and execution as in eager mode. This package has only what
tracing adds: symbolic sizes with their guards, and a graph's edges.
"""
