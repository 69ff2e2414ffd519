import os
import subprocess
import sys
import warnings
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st


def gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.distributed(2, 3, (2, 2))
def test_every_mesh_dim_communicates(mesh):
    assert mesh.mesh_dim_names == (("x", "y") if mesh.ndim == 2 else None)
    for dim in range(mesh.ndim):
        total = torch.ones(1, device=mesh.device_type)
        dist.all_reduce(total, group=mesh.get_group(dim))
        assert total.item() == mesh.size(dim)
    assert len(set(gather(os.getpid()))) == mesh.size()


@pytest.mark.distributed((1, 2), names=("dp", "tp"))
def test_names(mesh):
    assert mesh["tp"].size() == 2


@pytest.mark.distributed(2)
@pytest.mark.parametrize("double", [lambda x: 2 * x, torch.tensor(2).mul])
@pytest.mark.parametrize("add", [torch.add, torch.ops.aten.add.Tensor, torch.ops.aten.add])
def test_parameters_and_seed(double, add):
    assert dist.get_world_size() == 2  # On the ranks, though it does not ask for `mesh`.
    x = torch.rand(3)
    assert torch.equal(x, torch.rand(3, generator=torch.Generator().manual_seed(0)))
    assert torch.equal(double(x), add(x, x))


@pytest.mark.distributed(2)
class TestInAClass:
    def test_fixtures(self, mesh, tmp_path):
        (tmp_path / str(mesh.get_rank())).touch()
        dist.barrier()
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]

    def test_raises_and_warns(self, mesh):
        with pytest.raises(IndexError):
            mesh.size(3)
        with pytest.warns(UserWarning, match="careful"):
            warnings.warn("careful", stacklevel=1)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("repeat", range(2))
def test_monkeypatch_is_undone_on_the_ranks(mesh, monkeypatch, repeat):
    assert not hasattr(torch, "patched")
    monkeypatch.setattr(torch, "patched", True, raising=False)


@pytest.mark.distributed(2, 3)
@settings(max_examples=20)
@given(sizes=st.lists(st.integers(0, 9)))
def test_ranks_draw_the_same_examples(mesh, sizes):
    assert gather(sizes) == [sizes] * mesh.size()


@pytest.mark.distributed(2)
@pytest.mark.distributed(2, env={"TRITON_INTERPRET": "1", "TSHARD_KERNELS": "triton"})
def test_env_is_set_before_triton_is_imported(mesh):
    language = pytest.importorskip("triton.language")
    is_interpreted = "Interpreted" in type(language.zeros).__name__
    assert is_interpreted == (os.getenv("TRITON_INTERPRET") == "1")


USER_TESTS = """
import threading, warnings
import pytest, torch, torch.distributed as dist
from hypothesis import given, settings, strategies as st
from tshard.tools import ranks

ranks.GRACE_SECONDS = 2
pytestmark = pytest.mark.distributed(2)
seeded = settings(derandomize=True, deadline=None)

def test_assert(mesh):
    print("hello")
    assert mesh.get_rank() + 40 == 40

def test_skip(mesh):
    pytest.skip("not today")

def test_xfail(mesh):
    pytest.xfail("known")

@pytest.mark.xfail(raises=KeyError, strict=True)
def test_xfail_marker(mesh):
    raise KeyError

def test_skip_hides_no_failure(mesh):
    assert mesh.get_rank() == 0
    pytest.skip("not today")

def test_did_not_raise(mesh):
    with pytest.raises(KeyError):
        pass

def test_warning(mesh):
    warnings.warn("from a rank")

@pytest.mark.filterwarnings("error")
def test_warning_filter(mesh):
    warnings.warn("now an error")

@pytest.mark.parametrize("lock", [threading.Lock()])
def test_unpicklable(mesh, lock):
    pass

def test_recorder(mesh, recwarn):
    pass

@seeded
@given(n=st.integers(0, 1000))
def test_shrinks(mesh, n):
    dist.all_reduce(torch.ones(n))
    assert n < 17

@seeded
@given(n=st.integers(0, 1000))
def test_disagrees(mesh, n):
    assert n < 17 or mesh.get_rank() == 0
    dist.all_reduce(torch.ones(n))

@pytest.mark.distributed((1, 2), env={"CHOICE": "a"})
def test_markers_add_runs(mesh):
    pass
"""


@pytest.fixture(scope="module")
def user_run(tmp_path_factory):
    """The terminal output of a user's own pytest run, and each test's verdict and report."""
    root = tmp_path_factory.mktemp("user")
    (root / "test_user.py").write_text(USER_TESTS)
    (root / "test_bad.py").write_text(
        "import pytest\n@pytest.mark.distributed\ndef test_bare(mesh): pass"
    )
    options = ["-p", "tshard_pytest", "--junitxml=report.xml", "-k", "not CHOICE"]
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *options]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run(
        command, cwd=root, env=env, capture_output=True, text=True, timeout=300
    ).stdout
    cases = {
        case.get("name").partition("[")[0]: (
            (case[0].tag, ElementTree.tostring(case[0], "unicode")) if len(case) else ("passed", "")
        )
        for case in ElementTree.parse(root / "report.xml").iter("testcase")
    }
    return output, cases


@pytest.mark.parametrize(
    ("name", "verdict", "phrases"),
    [
        ("test_assert", "failure", ["Rank 1 failed", "assert (1 + 40) == 40", "line 13"]),
        ("test_skip", "skipped", ["not today", "test_user.py"]),
        ("test_xfail", "skipped", ["pytest.xfail", "known"]),
        ("test_xfail_marker", "skipped", ["pytest.xfail"]),
        ("test_skip_hides_no_failure", "failure", ["assert 1 == 0"]),
        ("test_did_not_raise", "failure", ["DID NOT RAISE"]),
        ("test_warning_filter", "failure", ["now an error"]),
        ("test_unpicklable", "failure", ["Cannot send the argument 'lock'"]),
        ("test_recorder", "failure", ["cannot watch the ranks"]),
        ("test_shrinks", "failure", ["n=17"]),
        ("test_disagrees", "failure", ["Rank 1 failed", "Only some ranks failed", "assert ("]),
        ("test_markers_add_runs", "passed", []),
        ("test_bad", "error", ["at least one mesh shape"]),
    ],
)
def test_reports(user_run, name, verdict, phrases):
    found, report = user_run[1][name]
    assert found == verdict, report
    for phrase in phrases:
        assert phrase in report


def test_terminal_output(user_run):
    output = user_run[0]
    assert "[rank 1] hello" in output
    assert "UserWarning: from a rank" in output
    assert "1 deselected" in output
