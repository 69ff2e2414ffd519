"""Parts of torch, and tensor subclasses, that `__torch_dispatch__` alone does not reach."""
