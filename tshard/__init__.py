"""A drop-in sharded tensor for PyTorch."""
