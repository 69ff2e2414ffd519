import pytest
import torch
import torch.distributed as dist

import tshard
from tests.cuda.support import LoneStore


@pytest.fixture(scope="module", params=["nccl", None])
def mesh(request):
    """The first of two ranks, with the back end named and with the choice left to torch."""
    store = LoneStore()
    dist.init_process_group(request.param, store=store, rank=0, world_size=2)
    torch.manual_seed(0)
    yield tshard.init_device_mesh("cuda", (2,))
    dist.destroy_process_group()
