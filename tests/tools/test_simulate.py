import linecache
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tshard
from tshard.tools import ranks
from tshard.tools.simulate import simulate

# Functions for the ranks are local to each test: pytest's modules cannot be imported by name.


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(ranks, "GRACE_SECONDS", 1.0)


def pids():
    return simulate(lambda mesh: os.getpid(), 2)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_results_come_back_by_value_in_rank_order():
    x = torch.arange(4.0)

    def step(mesh):
        total = x.add_(mesh.get_rank()).to(mesh.device_type)
        dist.all_reduce(total, group=mesh.get_group("tp"))
        return total.cpu()

    results = simulate(step, (2, 2), mesh_dim_names=("dp", "tp"))
    assert torch.equal(x, torch.arange(4.0))
    assert torch.equal(torch.stack(results), 2 * x + torch.tensor([[1], [1], [5], [5]]))
    assert not any(result.is_shared() for result in results)


def test_ranks_are_reused_and_reset():
    def litter(mesh):
        torch.set_grad_enabled(False)
        os.environ["LEFT"] = "1"

    before = pids()
    simulate(litter, 2)
    state = simulate(lambda mesh: (torch.is_grad_enabled(), os.getenv("LEFT")), 2)
    assert state == [(True, None)] * 2
    assert simulate(lambda mesh: torch.get_num_threads(), 2) == [1, 1]
    assert pids() == before


def test_output_is_relayed(capsys):
    def talk(mesh):
        print("x" * 200_000)  # More than a pipe holds.
        os.write(2, b"from C")

    simulate(talk, 2)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[rank {rank}] {'x' * 200_000}" for rank in range(2)]
    assert "[rank 1] from C" in err


def test_a_notebook_cell_shows_in_the_traceback(monkeypatch):
    source = "def fail(mesh):\n    return [][mesh.size()]\n"
    entry = (len(source), None, source.splitlines(keepends=True), "<cell 1>")
    monkeypatch.setitem(linecache.cache, "<cell 1>", entry)
    namespace = {"__name__": "__main__"}
    exec(compile(source, "<cell 1>", "exec"), namespace)
    with pytest.raises(IndexError) as raised:
        simulate(namespace["fail"], 2)
    assert '"<cell 1>", line 2, in fail\n    return [][mesh.size()]' in str(raised.value.__cause__)


def test_a_failure_in_step_keeps_the_ranks():
    before = pids()
    with pytest.raises(ZeroDivisionError) as raised:
        simulate(lambda mesh: 1 / mesh.get_rank(), 2)
    assert "Rank 0 failed" in str(raised.value.__cause__)
    assert "1 / mesh.get_rank()" in str(raised.value.__cause__)
    assert pids() == before


@pytest.mark.parametrize("async_op", [False, True])
def test_a_failure_that_strands_a_collective_replaces_the_ranks(short_grace, async_op):
    def strand(mesh):
        if mesh.get_rank() == 1:
            raise KeyError("root cause")
        dist.all_reduce(torch.ones(1), async_op=async_op)

    before = pids()
    with pytest.raises(KeyError, match="root cause"):
        simulate(strand, 2)
    assert not any(map(is_running, before))
    assert simulate(lambda mesh: dist.barrier(), 2) == [None, None]


def test_a_dead_rank_is_blamed_and_not_its_peers():
    with pytest.raises(ranks.RankError, match=r"Rank 1 died \(exit code 7\)"):
        simulate(lambda mesh: os._exit(7) if mesh.get_rank() else dist.barrier(), 2)


def test_a_rank_that_died_while_idle_is_replaced():
    victim = pids()[0]
    os.kill(victim, signal.SIGKILL)
    time.sleep(0.5)
    assert victim not in pids()


def test_a_hang_shows_the_stack():
    def wait_alone(mesh):
        if mesh.get_rank() == 1:
            dist.barrier()

    before = pids()
    with pytest.raises(ranks.RankError, match=r"(?s)Ranks \[1\] did not finish.*in wait_alone"):
        simulate(wait_alone, 2, timeout=1)
    assert not any(map(is_running, before))


def test_misbehaving_functions_get_clear_errors():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="Cannot send the function"):
        simulate(lambda mesh: lock, 2)
    with pytest.raises(TypeError, match="Cannot send the result"):
        simulate(lambda mesh: threading.Lock(), 2)
    with pytest.raises(ranks.RankError, match="SystemExit: 3"):
        simulate(lambda mesh: sys.exit(3), 2)
    with pytest.raises(RuntimeError, match="leave out the call"):
        simulate(lambda mesh: dist.destroy_process_group(), 2)
    assert simulate(lambda mesh: mesh.get_rank(), 2) == [0, 1]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (0, {}, "positive int"),
        ((), {}, "positive int"),
        ((2, 2), {"mesh_dim_names": ("x", "x")}, "distinct name"),
        (2, {"device_type": "tpu"}, "device type"),
        (1000, {"device_type": "cuda"}, "a GPU each"),
        (2, {"timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments(shape, options, message):
    with pytest.raises(ValueError, match=message):
        simulate(print, shape, **options)


SCRIPT = """
import os, time, torch
from tshard.tools.simulate import simulate

print("main ran")
weight = torch.ones(300, 300, requires_grad=True)
(weight @ weight).sum().backward()

class Result:
    def __init__(self, value):
        self.value = value

def step(mesh):
    (grad,) = torch.autograd.grad((weight @ weight).sum(), weight)
    return Result(grad[0, 0].item())

print([result.value for result in simulate(step, 2) if isinstance(result, Result)], flush=True)
simulate(lambda mesh: (print(os.getpid(), os.getppid()), time.sleep(100)), 2)
"""


def test_an_unguarded_script_runs_once_and_its_ranks_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    env = {**os.environ, "OMP_NUM_THREADS": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as script:
        try:
            lines = [script.stdout.readline() for _ in range(4)]
        finally:
            script.kill()
    assert lines[:2] == ["main ran\n", "[600.0, 600.0]\n"]
    processes = {int(pid) for line in lines[2:] for pid in line.split()[2:]}
    assert len(processes) == 3
    deadline = time.monotonic() + 30
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, processes))


def test_a_sharded_result_is_refused_with_advice():
    def sharded(mesh):
        return {"x": tshard.ones(5, device_mesh=mesh, placements=[tshard.Shard(0)])}

    with pytest.raises(TypeError, match=r"the result .* float32\[5\] \[S\(0\)\].*full_tensor"):
        simulate(sharded, 2)
    with pytest.raises(TypeError, match="holds a DeviceMesh"):
        simulate(lambda mesh: mesh, 2)
    assert not dist.is_initialized()
    assert simulate(lambda mesh: sharded(mesh)["x"].to_local().tolist(), 2) == [[1] * 3, [1] * 2]
