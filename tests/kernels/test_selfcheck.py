import pytest
import torch
from torch._subclasses import FakeTensorMode

from tshard.kernels import backend, rows, selfcheck


def test_every_kernel_equals_its_twin(device):
    state = torch.get_rng_state()
    results = selfcheck.check_all(device)
    assert len(results) == 19 and [r for r in results if not r.ok] == []
    triton = backend.use_triton(torch.zeros(1, device=device))
    assert all(("equals its twin" in result.detail) == triton for result in results)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_memory_take_the_twins(kind, monkeypatch):
    def shapes(device):
        results = [call() for call in selfcheck.samples(device, torch.bfloat16, 4, 6).values()]
        tensors = [t for r in results for t in (r if isinstance(r, tuple) else [r])]
        return [(t.shape, t.dtype) for t in tensors]

    with backend.twins():
        expected = shapes("cpu")
    monkeypatch.setenv("TSHARD_KERNELS", "triton")
    monkeypatch.setattr(torch, "Generator", NoGenerator)  # The meta device has none.
    with backend.record() as launches:
        if kind == "meta":
            assert shapes("meta") == expected
        else:
            with FakeTensorMode():
                assert shapes("cpu") == expected
    assert {launch.backend for launch in launches} == {"torch"}


class NoGenerator:
    def __init__(self, device):
        pass

    def manual_seed(self, seed):
        return None


@pytest.mark.reads_values
def test_wrong_values_and_errors_are_reported(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("no\ncompiler")

    monkeypatch.setenv("TSHARD_KERNELS", "triton")
    monkeypatch.setattr(backend, "has_triton", lambda: True)
    monkeypatch.setattr(backend, "interpreting", lambda: True)
    monkeypatch.setattr(backend, "launch", fail)
    monkeypatch.setattr(rows, "map_rows", lambda name, tensors, *a, **k: tensors[-1].fill_(9))
    results = {result.name: result for result in selfcheck.check_all("cpu")}
    assert not any(result.ok for result in results.values())
    assert results["move.Copy"].detail == "RuntimeError: no compiler"
    assert "not close" in results["softmax.finish"].detail
