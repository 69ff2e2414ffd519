from tests.kernels.support import device  # noqa: F401
