"""A rank that is merely late, under torchrun, whose store logs each wait that times out."""

import subprocess
import sys

PROGRAM = """
import time, torch, torch.distributed as dist, tshard

mesh = tshard.init_device_mesh("cpu", (2,))
sharded = tshard.distribute_tensor(torch.arange(4), mesh, [tshard.Shard(0)])
for late in (0, 1):
    time.sleep(2 * (dist.get_rank() == late))  # The other asks where it is after a second.
    assert sharded.tolist() == [0, 1, 2, 3]
dist.destroy_process_group()
"""


def test_waiting_for_a_late_rank_prints_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Else torchrun says that it sets this.
    (script := tmp_path / "program.py").write_text(PROGRAM)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launch.split(), script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert "[rank" not in done.stderr  # Torch starts a rank's log lines so.
