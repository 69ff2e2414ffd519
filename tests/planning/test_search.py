import itertools
import json
import math
import sys

import pytest
import torch
from torch import nn

from tests.planning import zoo
from tests.planning.support import Program, graph_of, mlp
from tshard import MemoryBudgetError, Replicate, Shard, complete_plan, make_plan
from tshard.planning import progress
from tshard.propagation import CPU, Topology
from tshard.propagation.graph import search
from tshard.propagation.graph.graph import Role
from tshard.propagation.graph.memory import peak_bytes
from tshard.propagation.graph.prediction import step_seconds
from tshard.propagation.graph.repeats import first_occurrences
from tshard.propagation.graph.space import Space
from tshard.propagation.propagate import enumerate_part


def every_outcome(graph):
    """The seconds and bytes of every combination of eager mode's own lists of strategies."""
    free = [node for node in graph.nodes if not node.like]
    menus = []
    for node in free:
        operation = node.operation
        found = enumerate_part(operation.part, [[s] for s in operation.operands], operation.results)
        may_be_partial = node.role in (Role.OP, Role.HOLD)
        menus.append(
            [s for s in found.alternatives if may_be_partial or not s.output_specs[0].partial_axes]
        )
        if node.role in (Role.INPUT, Role.OUTPUT):
            menus[-1] = menus[-1][:1]
    for picks in itertools.product(*menus):
        strategies = dict(zip(free, picks, strict=True))
        strategies |= {node: strategies[node.like] for node in graph.nodes if node.like}
        yield step_seconds(graph, strategies), peak_bytes(graph, strategies, 2)


SMALL_GRAPHS = {
    "forward": (lambda m, x: (x @ m.a).relu() @ m.b, {"a": (512, 64), "b": (64, 512)}, (3,)),
    "training": (lambda m, x: x @ m.a, {"a": (512, 2050)}, (4,)),
    "two axes": (lambda m, x: x @ m.a, {"a": (512, 2048)}, (2, 3)),
}


@pytest.mark.parametrize("name", SMALL_GRAPHS)
def test_small_graphs_equal_brute_force(name):
    function, shapes, shape = SMALL_GRAPHS[name]
    model, x = Program(function, **shapes).requires_grad_(name == "training"), torch.empty(256, 512)
    mesh, fixed = Topology(shape, hosts=3), {"input:*": None, "output:*": None}
    outcomes = list(every_outcome(graph_of(model, mesh, x)))
    peaks = sorted({peak for _, peak in outcomes})
    optima = set()
    for budget in [*peaks[:3], *peaks[:: len(peaks) // 5], math.inf]:
        plan = make_plan(model, mesh, (x,), fixed, budget)
        optimum = min(seconds for seconds, peak in outcomes if peak <= budget)
        assert plan.step_time == pytest.approx(optimum, rel=1e-6)
        assert plan.peak_memory <= budget and plan.status == "optimal"
        optima.add(optimum)
    assert len(optima) > 1  # The budget mattered.
    with pytest.raises(MemoryBudgetError, match=f"the least that fits is {peaks[0]:,} bytes"):
        make_plan(model, mesh, (x,), fixed, peaks[0] - 1)


def test_the_budget_decides_between_data_and_tensor_parallel():
    with torch.device("meta"):
        model, x = mlp(1024, 4096), torch.empty(1024, 1024)
    few = make_plan(model, 4, (x[:16],), {"output:*": None})
    assert (few["0.weight"], few["2.weight"]) == ((Shard(0),), (Shard(1),))
    many = make_plan(model, 4, (x.repeat(64, 1),))
    assert many["0.weight"] == (Replicate(),) and many.inputs["input:input"].placements == (
        Shard(0),
    )
    tight = make_plan(model, 4, (x.repeat(64, 1),), memory_budget=many.peak_memory - 2**25)
    assert set(tight.values()) != {(Replicate(),)} and tight.step_time > many.step_time


def test_the_least_budget_can_be_met_on_a_mesh_that_is_solved_by_axis(monkeypatch):
    monkeypatch.setattr(search, "_MOST_JOINT_PAIRS", 0)
    model, inputs = mlp(bias=False), (torch.empty(8, 16),)
    with pytest.raises(MemoryBudgetError) as caught:
        make_plan(model, (2, 2, 2), inputs, memory_budget=1000)
    plan = make_plan(model, (2, 2, 2), inputs, memory_budget=caught.value.least)
    assert plan.peak_memory <= caught.value.least
    assert plan.status == "optimal along each mesh axis"


def test_fixed_layouts_are_kept_however_slow():
    fixed = {"0.weight": [Shard(1), Shard(0)], "2.*": None, "output:0": [Replicate(), Shard(1)]}
    plan = make_plan(mlp(), (2, 2), (torch.empty(8, 16),), fixed)
    assert plan["0.weight"] == (Shard(1), Shard(0))
    assert plan["2.weight"] == plan["2.bias"] == (Replicate(), Replicate())
    assert plan.outputs["output:0"].placements == (Replicate(), Shard(1))


def test_a_time_limit_gives_a_plan_that_fits_and_says_so(caplog, capsys, monkeypatch):
    caplog.set_level("INFO", logger="tshard")
    monkeypatch.setattr(progress, "INTERVAL", 0.01)
    model, inputs = zoo.build("gpt2")
    plan = make_plan(model, (2, 2), inputs, memory_budget=1_000_000, time_limit=1e-6)
    assert "time limit" in plan.status and "time limit" in str(plan)
    assert plan.peak_memory <= 1_000_000
    assert "ms a step" in caplog.text
    assert "ms a step" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_repeated_layers_are_solved_once(name):
    def count_variables(layers):
        model, inputs = zoo.build(name, layers=layers)
        return len(Space(graph_of(model, 2, **inputs), {}, 2).nodes)

    assert count_variables(6) < 1.05 * count_variables(3)


def test_repeats_are_found_in_each_stack():
    first, second = list(range(10, 40)), list(range(50, 90))
    items = [0, 1, *first * 3, 2, *second * 4, 3]
    found = first_occurrences(items, 24)
    assert [items[index] for index in found] == items
    assert len(set(found)) == len(set(items))


def test_tensor_parallelism_stays_inside_a_host():
    with torch.device("meta"):
        model, x = mlp(8192, 32768, bias=False).bfloat16(), torch.empty(2**18, 8192).bfloat16()
    for mesh, inside in [((8, 8), 1), (Topology((8, 8), hosts=[r % 8 for r in range(64)]), 0)]:
        plan = make_plan(model, mesh, (x,), memory_budget=3 * 2**30)
        assert (plan["0.weight"][inside], plan["2.weight"][inside]) == (Shard(0), Shard(1))


def test_a_mesh_of_one_rank_sends_nothing():
    plan = make_plan(mlp(), Topology((1, 1), CPU), (torch.empty(8, 16),))
    assert plan.collectives == () and plan.bytes_sent == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": torch.empty(8, 16)}, r"pass \(x,\)"),
        ({"mesh": "8x8"}, "a shape such as"),
        ({"mesh": (2, 0)}, "positive sizes"),
        ({"memory_budget": "80GiB"}, "a number of bytes"),
        ({"memory_budget": -1}, "a number of bytes"),
        ({"time_limit": None}, "a number of seconds"),
        ({"optimizer_states": -1}, "a count of tensors"),
        ({"fixed": {"3.weight": Shard(0)}}, "matches no parameter"),
        ({"fixed": {"0.bias": Shard(1)}}, "out of range"),
        ({"fixed": {"input:x": Shard(0)}}, r"matches none of \['input:input', 'output:0'\]"),
        ({"model": Program(lambda m, x: x * x.sum().item())}, "depend on data"),
        ({"model": Program(lambda m, x: x.add_(1))}, "writes to the input"),
        ({"model": Program(lambda m, x: 3)}, "returns no tensor"),
    ],
)
def test_bad_arguments_get_clear_errors(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_plan(**{"model": mlp(), "mesh": 2, "inputs": (torch.empty(8, 16),)} | changes)


def test_only_the_search_needs_scipy(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(ImportError, match=r"scipy"):
        make_plan(mlp(), 2, (torch.empty(8, 16),))
    assert complete_plan(mlp(), 2, (torch.empty(8, 16),), {}).bytes_sent == 0


@pytest.mark.distributed(2)
def test_the_first_ranks_outcome_reaches_all(mesh, monkeypatch):
    if mesh.get_rank():
        monkeypatch.setattr("tshard.planning.making.capture", None)
    inputs = (torch.empty(8, 16),)
    with pytest.raises(MemoryBudgetError) as caught:
        make_plan(mlp(), mesh, inputs, memory_budget=100)
    assert make_plan(mlp(), mesh, inputs, memory_budget=caught.value.least).bytes_sent > 0


def test_the_search_for_the_least_memory_keeps_to_the_time_limit(monkeypatch):
    monkeypatch.setattr("tshard.propagation.graph.search.lightest", None)  # Calling it would fail.
    with pytest.raises(MemoryBudgetError, match="as far as the time limit"):
        make_plan(torch.nn.Linear(8, 8), 2, (torch.ones(4, 8),), memory_budget=1, time_limit=1e-6)


def test_a_mesh_beyond_any_cluster_is_refused_at_once(tmp_path):
    plan = make_plan(torch.nn.Linear(8, 8), 2, (torch.ones(4, 8),))
    plan.save(tmp_path / "plan.json")
    document = json.loads((tmp_path / "plan.json").read_text()) | {"mesh": [10**12]}
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(ValueError, match="at most 1,048,576 ranks"):
        type(plan).load(tmp_path / "plan.json")


def test_master_weights_and_offload_are_counted():
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
    count = 8 * 256 * 256

    def bytes_each(**options):
        return make_plan(model, 1, (torch.ones(2, 256),), **options).peak_memory / count

    assert bytes_each() == pytest.approx(16, rel=0.05)  # Weights, gradients and two states.
    assert 16 < bytes_each(param_dtype=torch.bfloat16) < 18.5
    assert bytes_each(param_dtype=torch.bfloat16, offload=True) < 3
