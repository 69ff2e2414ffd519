"""Background saves in whole programs, which end without waiting for them."""

import subprocess
import sys

import pytest
from torch import nn

import tshard

pytestmark = pytest.mark.slow

# The save's thread is held up until the groups are destroyed and the last line has run.
PROGRAM = """
import os, sys, threading, time, torch, torch.distributed as dist, tshard

folder, fault, fsync = sys.argv[1], sys.argv[2], os.fsync
if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, rank=int(sys.argv[3]), world_size=2)
rank, mesh = dist.get_rank(), tshard.init_device_mesh("cpu", (2,))
model = tshard.shard_module(torch.nn.Linear(8, 8), mesh, {}, fully_shard=0)
tshard.save_checkpoint(folder, model, extra="old")

def late_fsync(descriptor):
    has_ended.wait()
    time.sleep(0.1)
    if rank == 1 and fault == "full":
        raise OSError("no space left")
    if rank == 1 and fault == "killed":
        os._exit(9)
    fsync(descriptor)

os.fsync, has_ended = late_fsync, threading.Event()
tshard.save_checkpoint(folder, model, extra="new", asynchronous=True)
dist.destroy_process_group()
has_ended.set()
"""


@pytest.mark.parametrize(
    ("fault", "codes"), [("none", [0, 0]), ("full", [1, 1]), ("killed", [1, 9])]
)
def test_a_save_outlives_the_program_or_fails_it(tmp_path, fault, codes):
    command = [sys.executable, "-c", PROGRAM, tmp_path, fault]
    ranks = [subprocess.Popen([*command, rank], stderr=subprocess.PIPE) for rank in "01"]
    try:
        said = [rank.communicate(timeout=100)[1].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == codes, said
    assert ("was not saved" in said[0]) == (fault != "none")
    found = tshard.load_checkpoint(tmp_path, nn.Linear(8, 8))
    assert found == ("new" if fault == "none" else "old")


@pytest.mark.parametrize("first_rank_hosts_store", ["0", "1"])
def test_under_torchrun(tmp_path, monkeypatch, first_rank_hosts_store):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", first_rank_hosts_store)
    (script := tmp_path / "program.py").write_text(PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([*torchrun, *options, script, tmp_path, "none"], check=True, timeout=200)
    assert tshard.load_checkpoint(tmp_path, nn.Linear(8, 8)) == "new"
