import torch

from tshard.kernels import backend, rows, selfcheck


def test_every_kernel_equals_its_twin(device):
    state = torch.get_rng_state()
    results = selfcheck.check_all(device)
    assert len(results) == 17 and [r for r in results if not r.ok] == []
    triton = backend.use_triton(torch.zeros(1, device=device))
    assert all(("equals its twin" in result.detail) == triton for result in results)
    assert torch.equal(state, torch.get_rng_state())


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
