import importlib
import re
import runpy
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers as hf

from tshard import simulate

ROOT = Path(__file__).parents[1]
EXAMPLE = str(ROOT / "examples" / "finetune_smollm.py")


def fine_tune(ranks, *arguments):
    def run(mesh):
        example = runpy.run_path(EXAMPLE)
        return example["fine_tune"](mesh, example["parse"](["--tiny", *map(str, arguments)]))

    return simulate(run, ranks)[0]


def test_the_example_resumes_on_three_ranks_and_exports(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    unbroken = fine_tune(2, "--steps", 5, "--parallel", "fsdp2")
    assert fine_tune(2, "--steps", 2, "--parallel", "tensor") == pytest.approx(
        unbroken[:2], abs=1e-5
    )
    first = fine_tune(2, "--steps", 2, "--checkpoint", run)
    options = ["--checkpoint", run, "--export", out]
    assert first + fine_tune(3, "--steps", 4, *options) == pytest.approx(unbroken[:4], abs=1e-5)
    batch = runpy.run_path(EXAMPLE)["batch_at"](4, None)
    loss = hf.AutoModelForCausalLM.from_pretrained(out)(**batch).loss
    assert loss.item() == pytest.approx(unbroken[4], abs=1e-5)


def test_the_fsdp2_script_matches_one_process(tmp_path):
    def load():  # By name, since Dynamo imports the module of what it compiles.
        with patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):
            return vars(importlib.import_module("fsdp2"))

    def train(mesh, steps):
        return load()["train"]("cpu", steps, tmp_path, backend="aot_eager")

    example, expected = load(), []
    model = example["Transformer"]()
    model.initialise()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for step in range(4):
        narrow = {name: weight.bfloat16() for name, weight in model.named_parameters()}
        run = partial(torch.func.functional_call, model, narrow)
        loss = example["loss_of"](run, example["batch_at"](step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    first, resumed = (simulate(partial(train, steps=steps), 2)[0] for steps in (2, 4))
    assert first + resumed == pytest.approx(expected, abs=5e-3)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="both nodes would take the first GPU")
def test_the_example_runs_as_two_nodes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    nodes = [
        subprocess.Popen(
            [sys.executable, *launch.split(), "--node-rank", node, EXAMPLE, "--tiny"],
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in "01"
    ]
    try:
        output, _ = (node.communicate(timeout=300)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses == pytest.approx(fine_tune(2), abs=1e-5)
