"""Reading what reached the double, and small things to run on it. One process plays one rank."""

import ctypes
import json
import socket
import threading
from collections import namedtuple

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tshard
from tshard import Replicate, Shard

BF16 = torch.bfloat16

_take = ctypes.CDLL(None).double_take
_take.restype = ctypes.c_char_p


def logged(function, *starts):
    """The double's lines about a call that start in one of these ways."""
    _take()
    function()
    return [line for line in _take().decode().splitlines() if line.startswith(starts)]


def collectives(function):
    """The name and bytes of each."""
    return [(line.split()[1], int(line.split()[2])) for line in logged(function, "nccl ")]


def both_ways(function):
    def run():
        result = function()
        if result.requires_grad:
            result.backward(torch.ones_like(result))

    return run


LocalCall = namedtuple("LocalCall", "name args thread")


class LocalOps(TorchDispatchMode):
    """Lists the ops that run on shards."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @property
    def names(self):
        return [call.name.partition("::")[2].partition(".")[0] for call in self.calls]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if tshard.ShardedTensor in types:
            return NotImplemented
        self.calls.append(LocalCall(op.name(), args, threading.get_ident()))
        return op(*args, **kwargs or {})


class LoneStore(dist.Store):
    """Answers for the ranks that do not exist."""

    def __init__(self):
        super().__init__()
        self.items = {}

    def set(self, key, value):
        self.items[key] = value.encode() if isinstance(value, str) else bytes(value)

    def get(self, key):
        card, nccl_id = json.dumps({"host": socket.gethostname()}).encode(), bytes(128)
        return self.items.get(key, card if "tshard/rank/" in key else nccl_id)

    def check(self, keys):
        return all(key in self.items for key in keys)

    def clone(self):
        return self

    def wait(self, *keys):
        pass


def put(mesh, shape, dim, dtype=BF16, grad=True):
    whole = torch.empty(shape, device="cuda", dtype=dtype)
    layout = [Replicate() if dim is None else Shard(dim)]
    return tshard.distribute_tensor(whole, mesh, layout, src_data_rank=None).requires_grad_(grad)


def mlp(mesh):
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).cuda()
    return tshard.shard_module(model, mesh, {"0.*": Shard(0), "2.weight": Shard(1)})


def llama(dtype=BF16, layers=2):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=layers)
    return transformers.LlamaForCausalLM(config).to("cuda", dtype)


def tokens(length=128):
    return torch.zeros(2, length, dtype=torch.long).cuda()
