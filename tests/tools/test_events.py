import pytest
import torch

from tshard import Shard, distribute_tensor, events


@pytest.mark.distributed(2)
def test_transfers_are_named_in_the_profiler(mesh):
    x = distribute_tensor(torch.arange(24.0).view(6, 4), mesh, [Shard(0)])
    with torch.profiler.profile() as profile:
        whole = x.full_tensor()
    name = "tshard::all_gather float32[6, 4] [S(0)] -> [R]"
    assert [e.name for e in profile.events() if "tshard" in e.name] == [name, f"{name} (wait)"]
    assert whole.flatten().tolist() == list(range(24))


@pytest.mark.distributed(2)
def test_a_gather_for_want_of_a_rule_is_announced_each_time(mesh, monkeypatch):
    @torch.library.custom_op("test_events::reverse", mutates_args=())
    def reverse(x: torch.Tensor) -> torch.Tensor:
        return x.flip(0)

    seen = []
    monkeypatch.setattr(events, "fallback_observers", [lambda kind, call: seen.append(kind)])
    x = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])
    reverse(x)
    reverse(reverse(x))  # The outer call's operand is whole already.
    assert seen == ["gather", "gather"]
