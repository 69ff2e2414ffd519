import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tshard
from tshard import CostProfile, Link, Shard, set_profile
from tshard.comm import mesh as meshes
from tshard.propagation import CPU, INFINIBAND, Partial, Spec, Topology, transfer_cost

FIXTURE = Path(__file__).parent / "fixtures" / "cost-profile-v1.json"
NEAR, FAR = Link(12.5e-6, 210e9), Link(40e-6, 23e9)


@contextmanager
def new_job(host="a", profile=None):
    """As if the ranks had started on these hosts, with this TSHARD_PROFILE."""

    def start_again():
        dist.barrier()
        meshes._world_of.cache_clear()
        meshes.current_world()
        dist.barrier()

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: host)
            patch.setenv("TSHARD_PROFILE", str(profile or ""))
            start_again()
            yield
    finally:
        start_again()


def cost_of_gathering(mesh):
    x = tshard.zeros(2, dtype=torch.int8, device_mesh=mesh, placements=[Shard(0)])
    with tshard.explain() as report:
        x.full_tensor()
    return report.cost


def test_version_1_loads_and_save_writes_the_current_version(tmp_path):
    assert CostProfile.load(FIXTURE) == CostProfile(NEAR, FAR)
    CostProfile(NEAR, FAR).save(tmp_path / "profile.json")
    current = FIXTURE.read_text().replace('"version": 1', '"version": 2')
    assert (tmp_path / "profile.json").read_text() == current
    assert CostProfile.load(tmp_path / "profile.json") == CostProfile(NEAR, FAR)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_loads(tmp_path, encoding):
    (tmp_path / "p").write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert CostProfile.load(tmp_path / "p") == CostProfile(NEAR, FAR)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "upgrade tshard"),
        ("4e-05", '"40 us"', 'in "across_hosts", .*latency must be a positive number'),
        ('"version": 1', '"version": "1"', "write a whole number"),
        ("4e-05", "NaN", "positive number"),
        ("across_hosts", "between_hosts", "unknown keys"),
    ],
)
def test_a_bad_profile_says_what_is_wrong(tmp_path, old, new, message):
    (tmp_path / "p").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        CostProfile.load(tmp_path / "p")


@pytest.mark.distributed((2, 2))
@pytest.mark.parametrize(
    ("hosts", "links"),
    [("aaaa", (NEAR, NEAR)), ("aabb", (FAR, NEAR)), ("abab", (NEAR, FAR)), ("aaab", (FAR, FAR))],
)
def test_an_axis_that_crosses_hosts_is_found(mesh, hosts, links):
    with new_job(hosts[dist.get_rank()], FIXTURE):
        assert meshes.mesh_of(mesh).links == links
        row = {hosts[rank] for rank in mesh["y"].mesh.tolist()}
        assert cost_of_gathering(mesh["y"]) == (NEAR if len(row) == 1 else FAR).seconds(1)


@pytest.mark.distributed(2)
@pytest.mark.parametrize("second", [None, "infiniband", "only-on-the-first-host.json"])
def test_all_ranks_take_the_first_ranks_variable(mesh, second):
    with new_job(profile=[FIXTURE, second][dist.get_rank()]):
        assert cost_of_gathering(mesh) == NEAR.seconds(1)


@pytest.mark.distributed(2)
def test_a_bad_variable_fails_at_once_on_every_rank(mesh):
    refused = pytest.raises(ValueError, match=r"TSHARD_PROFILE on rank 0: .*'typo' is neither")
    with new_job(profile=["typo", "cpu"][dist.get_rank()]), refused:
        tshard.zeros(2, device_mesh=mesh)


@pytest.mark.distributed((2, 2))
def test_set_profile_covers_slices_and_replaces_cached_plans(mesh):
    earlier = tshard.ones(3, device_mesh=mesh, placements=[Shard(0), Shard(0)])
    assert cost_of_gathering(mesh["y"]) != NEAR.seconds(1)
    set_profile(mesh, "missing.json" if dist.get_rank() else FIXTURE)
    assert cost_of_gathering(mesh["y"]) == NEAR.seconds(1)
    set_profile(mesh["x"], INFINIBAND)
    assert cost_of_gathering(mesh["x"]) == INFINIBAND.within_host.seconds(1)
    assert cost_of_gathering(mesh["y"]) == NEAR.seconds(1)
    assert (earlier + tshard.ones(3, device_mesh=mesh)).tolist() == [2, 2, 2]
    for bad, message in [("typo", "neither a file"), (3, "give a CostProfile")]:
        with pytest.raises(ValueError, match=message):
            set_profile(mesh, CPU if dist.get_rank() else bad)


def test_simulate_starts_each_call_without_the_last_ones_profile():
    def links(mesh):
        return meshes.mesh_of(mesh).links

    def changed(mesh):
        set_profile(mesh, "infiniband")
        return links(mesh)

    assert tshard.simulate(changed, 2, device_type="cpu") == [(INFINIBAND.within_host,)] * 2
    assert tshard.simulate(links, 2, device_type="cpu") == [(CPU.within_host,)] * 2


def test_version_2_gives_each_collective_its_latency(tmp_path):
    stored = Path(__file__).parent / "fixtures" / "cost-profile-v2.json"
    profile = CostProfile.load(stored)
    profile.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == stored.read_text()
    terms = Spec(Topology(2, profile), (2, 125), [Partial()])
    assert transfer_cost(terms, terms.replicated()) == 0.002 + 1000 / 5e8
    assert transfer_cost(terms, terms.with_placements([Shard(0)])) == 0.0003 + 500 / 5e8
    with pytest.raises(ValueError, match="all_gather"):
        Link(1.0, 1.0, {"allreduce": 1.0})
