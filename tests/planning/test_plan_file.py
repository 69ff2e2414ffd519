import json
import pickle
from pathlib import Path

import pytest
import torch

import tshard
from tests.planning.support import assert_close, mlp, whole
from tshard import Plan, Replicate, Shard, complete_plan
from tshard.tools import cli

FIXTURE = Path(__file__).with_name("plan-v1.json")
X = torch.arange(128.0).view(8, 16).sin()


def edited(tmp_path, change):
    document = json.loads(FIXTURE.read_text())
    change(document)
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(document))
    return path


def set_layout(placements):
    return lambda document: document["parameters"]["0.weight"].update(placements=placements)


def test_version_1_still_loads():
    plan = Plan.load(FIXTURE)
    assert plan.mesh_shape == (2, 2) and plan["2.weight"] == (Replicate(), Shard(1))
    assert plan.inputs["input:input"] == (torch.float32, (8, 16), (Shard(0), Replicate()))
    assert plan.bytes_sent == 4544


def test_a_plan_survives_saving_and_pickling(tmp_path):
    plan = tshard.make_plan(
        mlp(), 3, (X,), {"0.bias": Shard(0, 2, 4), "output:0": Shard(1)}, 30_000
    )
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))


def test_the_table_shows_layouts_bytes_and_predictions():
    lines = [" ".join(line.split()) for line in str(Plan.load(FIXTURE)).splitlines()]
    assert "0.weight float32[64, 16] [R, S(0)] 1 2.0 KiB" in lines
    assert "all_reduce [1] 1 256 B" in lines
    assert [line.split()[1] for line in lines if line.startswith("predicted")] == ["peak", "step"]


def test_the_table_merges_only_layers_that_are_alike():
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(12)))
    table = str(complete_plan(model, 2, (X,), {"3.weight": Shard(0)}))
    assert "{0..2,5..11}.weight" in table and "\n3.weight" in table and "\n4.weight" in table


def reversed_keys(item):
    if not isinstance(item, dict):
        return item
    return {key: reversed_keys(item[key]) for key in reversed(item)}


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(reversed_keys(json.loads(text)), indent="\t").encode(),
        lambda text: text.replace('"[R, S(0)]"', '" Replicate( ),Shard(dim = 0)"').encode(),
        lambda text: text.replace('"[R, S(1)]"', '["R", "S(-1)"]').encode(),
        lambda text: text.replace("[64, 16]", "[ 64,16 ]").encode(),
    ],
)
def test_other_spellings_load_the_same(tmp_path, rewrite):
    (tmp_path / "plan.json").write_bytes(rewrite(FIXTURE.read_text()))
    plan = Plan.load(tmp_path / "plan.json")
    assert plan == Plan.load(FIXTURE) and str(plan) == str(Plan.load(FIXTURE))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (set_layout("[R, Shrad(0)]"), r'"parameters": "0.weight": .*Shrad.* is not a layout'),
        (set_layout("[R, S(0]"), "is not a layout"),
        (set_layout("[R, S]"), "is not a layout"),
        (set_layout("-" * 900 + "1"), "is not a layout"),
        (set_layout("[S(0)]"), "one placement for each of the 2 mesh axes"),
        (set_layout("[R, S(2)]"), "out of range"),
        (set_layout("[R, S(0, groups=3)]"), "needs a size that 3 divides"),
        (set_layout("[R, P(sum)]"), "cannot be Partial"),
        (set_layout(0), "expected a string"),
        (lambda d: d["parameters"]["0.bias"].update(tensor="Tensor[3]"), "is not a tensor"),
        (lambda d: d["parameters"]["0.bias"].pop("tensor"), '"tensor" is missing'),
        (lambda d: d.update(mesh=[2, 0]), '"mesh": expected a whole number of at least 1'),
        (lambda d: d.update(mesh="2x2"), '"mesh": expected a list'),
        (lambda d: d.update(mesh=[1] * 10**5), '"mesh": .* too many'),
        (lambda d: d.update(memory_budget="80GiB"), '"memory_budget": expected a whole number'),
        (lambda d: d.update(paramters={}), "unknown key 'paramters'"),
        (lambda d: d.update(version=2), "upgrade tshard"),
        (lambda d: d["solution"].update(notes=3), r"which you may delete.*expected a list"),
        (lambda d: d.update(outputs=" " * 2**24), "too large"),
    ],
)
def test_a_bad_edit_names_its_cause(tmp_path, change, message):
    with pytest.raises(ValueError, match=rf"edited\.json.*{message}"):
        Plan.load(edited(tmp_path, change))


@pytest.mark.distributed((2, 2))
def test_an_edit_voids_the_predictions_and_is_obeyed(mesh, tmp_path):
    (folder := tmp_path / str(mesh.get_rank())).mkdir()
    plan = Plan.load(edited(folder, set_layout("[S(1), S(0)]")))
    assert plan.step_time is None and "edited" in str(plan)
    model = mlp()
    expected, lowered = model(X), plan.lower(model, mesh)
    assert_close(whole(lowered(X)), expected)
    assert model[0].weight.placements == lowered.plan["0.weight"] == (Shard(1), Shard(0))
    assert lowered.plan.step_time > 0


@pytest.mark.distributed(2)
def test_a_saved_plan_lowers_as_it_was_solved(mesh, tmp_path, monkeypatch):
    path, model = tmp_path / f"{mesh.get_rank()}.json", mlp()
    plan = tshard.make_plan(model, mesh, (X,), memory_budget=30_000)
    plan.save(path)
    monkeypatch.setattr("tshard.planning.lowering.solve", None)
    lowered = Plan.load(path).lower(model, mesh)
    lowered(X)
    assert lowered.plan == plan
    path.write_text(path.read_text().replace(plan.solution.strategies[20:30], "A" * 10))
    with pytest.raises(ValueError, match="strategies are damaged"):
        Plan.load(path).lower(model)(X)


@pytest.fixture
def config(tmp_path):
    sizes = {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 32, "vocab_size": 100}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    return str(tmp_path / "config.json")


def test_the_command_prints_and_saves_a_plan(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tshard.planning.progress.INTERVAL", 0.01)
    saved = tmp_path / "plan.json"
    options = ["--mesh", "2", "--memory", "1MiB", "--batch", "2", "--output", str(saved)]
    assert cli.main(["plan", config, *options]) == 0
    plan = Plan.load(saved)
    printed = capsys.readouterr()
    assert printed.out == f"{plan}\n"
    assert "s, capturing the model" in printed.err
    assert plan.memory_budget == 2**20 and plan.inputs["input:labels"].shape == (2, 32)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, ["--sequence", "33"], "over the model's limit of 32"),
        (None, ["--profile", "fast"], "neither a file nor"),
        ("{", [], "cannot build a model"),
        ('{"model_type": "gpt2", "n_head": 7}', [], "divisible"),
    ],
)
def test_the_command_reports_errors(config, capsys, text, options, message):
    if text:
        Path(config).write_text(text)
    assert cli.main(["plan", config, "--mesh", "2", *options]) == 1
    assert message in capsys.readouterr().err
