"""The share of a step's communication that hides behind its compute, on a modelled link.

python bench/overlap.py [--compile]

One process computes as the first of 8 ranks, and nothing is sent. Collectives take turns on a link
that would need half of the compute's time for the least possible traffic. Waiting for one that has
not arrived stalls the step. This judges the order of starts and waits; it times no network.
"""

import argparse
import sys
import time

import llamas
import torch
from overhead import fake_mesh
from run import MISSED

import tshard
from tshard import events
from tshard.comm.collectives import Channel

RANKS, TARGET = 8, 0.85
SIZE = llamas.Size(384, 1024, 12, 6, 6, 1024, batch=2, length=128)
# Options, and how often the model's size must travel at the least.
WAYS = {
    "replicated, joined": ({}, 2),
    "replicated, local": ({"local_batch": 0}, 2),
    "fully sharded, joined": ({"fully_shard": 0}, 3),
    "fully sharded, local": ({"fully_shard": 0, "local_batch": 0}, 3),
}


class Link:
    """Its clock is the process's CPU time, plus the stalls so far."""

    def __init__(self, latency=0.0, bandwidth=float("inf")):
        self.latency, self.bandwidth = latency, bandwidth
        self.stalls = self.in_use = self.done_at = 0.0

    def carry(self, sent):
        seconds = self.latency + sent.nbytes / self.bandwidth
        self.done_at = max(self.done_at, time.process_time() + self.stalls) + seconds
        self.in_use += seconds

    def wait_until(self, moment):
        self.stalls = max(self.stalls, moment - time.process_time())


class Arrival:
    def __init__(self, link):
        self.link, self.moment = link, link.done_at

    def wait(self):
        self.link.wait_until(self.moment)


def timed(step, link):
    """The CPU time of a step on the link, and its collectives."""

    def run(channel, start, received, sent, *args):
        if received is not sent:
            received.zero_()
        arrival = Arrival(link)
        if not channel.overlaps:
            arrival.wait()
        return arrival

    usual, Channel._run = Channel._run, run
    events.observers.append(link.carry)
    try:
        with events.watch() as seen:
            start = time.process_time()
            step()
            return time.process_time() - start, seen
    finally:
        Channel._run = usual
        events.observers.remove(link.carry)


def measure(mesh, options, passes, compiles):
    model, (ids, _) = llamas.build(SIZE, "cpu"), llamas.batch(SIZE, "cpu")
    least = passes * sum(p.nbytes for p in model.parameters()) * (RANKS - 1) / RANKS
    tshard.shard_module(model, mesh, {}, src_data_rank=None, **options)
    for layer in model.model.layers if compiles else ():
        layer.compile(backend="aot_eager")
    ids = ids if "local_batch" in options else tshard.shard_batch(ids, mesh, run_check=False)

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch._foreach_abs([parameter.grad for parameter in model.parameters()])
        model.zero_grad()

    compute = min(timed(step, Link())[0] for _ in range(3))
    link = Link(compute / SIZE.layers / 200, 2 * least / compute)
    _, seen = timed(step, link)
    return 1 - link.stalls / link.in_use, len(seen), sum(t.nbytes for t in seen) / least


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compile", action="store_true", help="compile each layer")
    compiles, misses = parser.parse_args().compile, False
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    print("| Way | Hidden | Collectives a layer | x the least bytes |\n|---|---|---|---|")
    with fake_mesh(RANKS) as mesh:
        for way, (options, passes) in WAYS.items():
            hidden, calls, sent = measure(mesh, options, passes, compiles)
            print(f"| {way} | {hidden:.0%} | {calls / SIZE.layers:.1f} | {sent:.2f} |", flush=True)
            misses |= hidden < TARGET or calls > 4 * SIZE.layers or sent > 1.05
    return MISSED if misses else 0


if __name__ == "__main__":
    sys.exit(main())
