"""One process as the first of 8 modelled H100s on NVLink, with Llama-3's shapes at 1/8 scale.

Widths and tokens are an eighth of the real ones, and the rates shrink to match, so times and bytes
stand for the real job. Products and attention only advance a clock; all other ops are free.
Collectives take turns on one link. Every figure is the same on any machine, and none is a GPU's.
"""

import gc
import itertools
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from overhead import fake_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

import tshard
from tshard import events
from tshard.comm.collectives import Channel

RANKS, SCALE = 8, 8
FLOPS, LAUNCH = 700e12 / SCALE**3, 5e-6
LINK = tshard.Link(10.8e-6, 370e9 / SCALE**2)
SIZES = {"8B": (4096, 14336, 32), "70B": (8192, 28672, 64)}  # Width, inner width and heads.
aten = torch.ops.aten
ATTENTION = {  # Where the query is among the arguments, where `is_causal` is, and the products.
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 4, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (1, 7, 5),
}


def llama(size, layers, vocabulary=512):
    width, inner, heads = SIZES[size]
    config = transformers.LlamaConfig(
        hidden_size=width // SCALE,
        intermediate_size=inner // SCALE,
        vocab_size=vocabulary // SCALE,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


class Clock(TorchDispatchMode):
    """`now` is the stream's time, of which it has `waited` some for the link."""

    def __init__(self):
        super().__init__()
        self.now = self.waited = self.link_free_at = 0.0
        self.flops = self.sent = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        kwargs, flops = kwargs or {}, flops_of(op, args)
        if flops is None or args[0].is_meta:  # The planner works shapes out on meta tensors.
            return op(*args, **kwargs)
        self.flops += flops
        self.now += LAUNCH + flops / FLOPS
        if "out" in kwargs or op is aten.addmm_.default:
            return kwargs.get("out", args[0]).zero_()
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        shapes = op(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda t: torch.zeros_like(t, device="cpu"), shapes)

    def carry(self, sent):
        self.sent += sent.nbytes
        self.link_free_at = max(self.link_free_at, self.now) + LINK.seconds(sent.nbytes)

    def wait_until(self, moment):
        self.waited += max(moment - self.now, 0)
        self.now = max(self.now, moment)


def flops_of(op, args):
    packet = op.overloadpacket
    if packet in ATTENTION:
        first, causal, products = ATTENTION[packet]
        whole = 2 * products * args[first].numel() * args[first + 1].shape[2]
        return whole / 2 if args[causal : causal + 1] == (True,) else whole
    if packet in (aten.mm, aten.bmm, aten.addmm, aten.addmm_):
        return 2 * args[-2].numel() * args[-1].shape[-1]
    assert packet not in flop_registry, f"{op} has no model"
    return None


@contextmanager
def machine():
    """Gives the mesh and the clock."""
    clock = Clock()

    def run(channel, start, received, sent, *args):
        if received is not sent:
            received.zero_()
        arrival = mock.NonCallableMock(wait=lambda at=clock.link_free_at: clock.wait_until(at))
        if not channel.overlaps:
            arrival.wait()
        return arrival

    with fake_mesh(RANKS) as mesh, mock.patch.object(Channel, "_run", run), clock:
        tshard.set_profile(mesh, tshard.CostProfile(LINK, LINK))
        events.observers.append(clock.carry)
        try:
            yield mesh, clock
        finally:
            events.observers.remove(clock.carry)


def peak_and_flops(clock, step):
    """Of a second step: the most bytes that it holds beyond what was there, at full scale."""
    step()
    gc.collect()
    before = clock.flops
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    changes = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
    changes.sort(key=lambda each: each.start_ns())
    peak = max(itertools.accumulate(each.nbytes() for each in changes))
    return peak * SCALE**2, clock.flops - before
