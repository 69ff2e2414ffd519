"""A compiled Llama's forward and backward on 2 ranks: tshard against Megatron by hand.

Both compile with `fullgraph=True`, and must give the same loss. The target is 1.1x.
"""

import argparse
import copy
import time
from functools import partial
from pathlib import Path

import llamas
import steps
import torch

import tshard


def forward_backward(loss_of, parameters, data):
    loss = loss_of(*data)
    loss.backward()
    for parameter in parameters:
        parameter.grad = None
    return loss.detach()


def measure(size_name, args, mesh):
    steps.share_cores(mesh)
    torch.compiler.reset()
    size = llamas.SIZES[size_name]
    size = size._replace(layers=args.layers or size.layers)
    model, data = llamas.build(size, mesh.device_type), llamas.batch(size, mesh.device_type)
    for tensor in data if args.dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 1)
    runs, losses, compile_seconds = {}, {}, {}
    for name in ("tshard", "by hand"):
        contestant = llamas.CONTESTANTS[name](copy.deepcopy(model), mesh)
        parameters = list(contestant.model.parameters())
        compiled = torch.compile(contestant.loss, backend=args.backend, fullgraph=True)
        for label, loss_of in [(name, compiled), (f"{name}, eager", contestant.loss)]:
            runs[label] = partial(forward_backward, loss_of, parameters, data)
            start = time.perf_counter()
            losses[label] = runs[label]()
            compile_seconds[label] = time.perf_counter() - start
    steps.require_agreement(losses, "the loss")
    observed = {name: steps.observe(run, mesh) for name, run in runs.items()}
    return steps.machine(mesh), [
        {"size": size_name, "layers": size.layers, "by": name, **times, **observed[name]}
        | {"first_call_seconds": compile_seconds[name]}
        for name, times in steps.race(runs, mesh, args.seconds).items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", choices=llamas.SIZES, default=list(llamas.SIZES))
    parser.add_argument("--layers", type=int, default=4, help="0 for the size's own number")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--dynamic", action="store_true", help="a symbolic sequence length")
    parser.add_argument("--seconds", type=float, default=20, help="of timing per size")
    parser.add_argument("--out", type=Path, default=Path("reports/compiled"), help="a stem")
    args = parser.parse_args()
    rows = []
    for size in args.sizes:
        where, found = tshard.simulate(partial(measure, size, args), 2, timeout=3600)[0]
        rows += found
    by_hand = {row["size"]: row["ms"] for row in rows if row["by"] == "by hand"}
    header = ["Size", "Layers", "", "Median ms", "x by hand", "Collectives", "KiB in", "First s"]
    lines = [
        [
            *(row["size"], row["layers"], row["by"], f"{row['ms']:,.1f}"),
            *(f"{row['ms'] / by_hand[row['size']]:.2f}", row["collectives"]),
            *(f"{row['bytes'] / 2**10:,.1f}", f"{row['first_call_seconds']:.1f}"),
        ]
        for row in rows
    ]
    print(steps.report(args.out, where, rows, header, lines))


if __name__ == "__main__":
    main()
