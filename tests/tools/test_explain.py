import pickle
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tshard
from tshard import Partial, Replicate, Shard, ShardedTensor, distribute_tensor, events, explain
from tshard.core.tensor import spec_of
from tshard.propagation import Spec, schemas, transfer_cost

pytestmark = pytest.mark.distributed(2)


def here():
    return sys._getframe(1).f_lineno


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 8, bias=False), nn.Linear(8, 6, bias=False)

    def forward(self, x):
        hidden = self.up(x).relu()
        return self.down(hidden).tanh()


def blocks(mesh):
    plan = {"*.up.weight": [Shard(0)], "*.down.weight": [Shard(1)]}
    return tshard.shard_module(nn.Sequential(Block(), Block(), Block()), mesh, plan)


def test_a_bad_placement_is_traced_to_its_line(mesh):
    a = distribute_tensor(torch.randn(64, 8), mesh, [Shard(0)])
    b = distribute_tensor(torch.randn(8, 6), mesh, [Shard(1)])
    with explain() as report, events.watch() as seen:
        _, line = a @ b, here()
    (entry,) = report.collectives
    assert (entry.kind, entry.op, entry.axes) == ("all_gather", "aten.mm.default", (0,))
    assert entry.line == (__file__, line, "_, line = a @ b, here()")
    assert (entry.caller, entry.module, entry.is_backward) == (None, None, False)
    assert [(m.shape, m.before, m.after) for m in entry.moves] == [
        ((8, 6), (Shard(1),), (Replicate(),))
    ]
    assert entry.nbytes == report.nbytes == seen[0].nbytes == 8 * 3 * 4
    assert entry.cost == report.cost == transfer_cost(spec_of(b), spec_of(b).replicated())
    assert entry.alternative.layouts == "[R], [S(1)] -> [S(1)]"
    assert entry.alternative.cost == transfer_cost(spec_of(a), spec_of(a).replicated())
    assert entry.alternative.chosen_cost == entry.cost
    assert f"test_explain.py:{line}  _, line = a @ b" in str(report)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


@pytest.mark.parametrize("recompute", [False, True])
def test_backward_points_at_the_forward_line_and_module(mesh, recompute):
    model, x = blocks(mesh), torch.randn(5, 6)
    with explain() as report:
        y = checkpoint(model, x, use_reentrant=False) if recompute else model(x)
        y.sum().backward()
    forward = [(e.module, e.line.source) for e in report.collectives if not e.is_backward]
    assert forward == [(name, "return self.down(hidden).tanh()") for name in "012"]
    backward = [(e.module, e.op, e.line.source) for e in report.collectives if e.is_backward]
    again = [(module, "aten.tanh.default", source) for module, source in forward] * recompute
    assert backward == again + [
        (name, "aten.tanh_backward.default", "return self.down(hidden).tanh()") for name in "10"
    ]


def test_the_backward_of_a_redistribute_points_at_it(mesh):
    x = distribute_tensor(torch.randn(4, 6), mesh, [Shard(0)]).requires_grad_()
    with explain() as report:
        y, line = x.redistribute(mesh, [Shard(1)]), here()
        y.backward(y.detach())
    assert [(e.kind, e.is_backward, e.line.number, e.reason) for e in report.collectives] == [
        ("all_to_all", False, line, "redistribute"),
        ("all_to_all", True, line, "redistribute"),
    ]


def test_a_gradient_is_traced_even_if_an_earlier_step_is_alive(mesh):
    model = nn.Sequential(nn.Linear(6, 4, bias=False))
    tshard.shard_module(model, mesh, {"0.weight": [Shard(0)]})
    x = tshard.shard_batch(torch.randn(3, 6), mesh)
    earlier = model(x).square().sum()
    with explain() as report:
        loss, line = model(x).square().sum(), here()
        loss.backward()
    entry = report.collectives[-1]
    assert (entry.kind, entry.module, entry.line.number) == ("reduce_scatter", "0", line)
    assert earlier.grad_fn is not None


def test_a_forward_outside_the_block_leaves_the_backward_line(mesh):
    loss = blocks(mesh)(torch.randn(5, 6)).sum()
    with explain() as report:
        _, line = loss.backward(), here()
    if mesh.device_type == "cpu":  # A GPU's backward runs on a thread with no line of the user's.
        assert {entry.line.number for entry in report.collectives} == {line}
    assert [entry.is_backward for entry in report.collectives] == [True, True]


def test_inside_a_library_both_lines_show(mesh):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaMLP

    mlp = LlamaMLP(LlamaConfig(hidden_size=8, intermediate_size=12, num_attention_heads=2))
    tshard.shard_module(mlp, mesh, {"gate_proj.weight": [Shard(1)]})
    with explain() as report:
        _, line = mlp(torch.randn(3, 8)), here()
    (entry,) = report.collectives
    assert str(entry.line).startswith("transformers/") and entry.module == "act_fn"
    assert entry.caller[:2] == (__file__, line)


def test_the_table_groups_layers_and_puts_the_dearest_first(mesh):
    model = blocks(mesh)
    large = tshard.zeros(4096, 4096, dtype=torch.int8, device_mesh=mesh, placements=[Shard(0)])
    with explain() as report:
        model(torch.randn(5, 6))
        large.full_tensor()
    summary, _, _, *lines = str(report).splitlines()
    assert summary.startswith("4 collectives, sending 8.0 MiB")
    rows = [" ".join(line.split()[2:6]) for line in lines if " over " in line]
    assert rows == ["1 8.0 MiB all_gather", "3 360 B all_reduce"]
    assert "module: *" in str(report)


def test_row_statistics_and_a_cheaper_way_out_are_explained(mesh):
    rows = distribute_tensor(torch.randn(4, 64), mesh, [Shard(1)])
    terms = ShardedTensor.from_local(torch.randn(4, 64), mesh, [Partial()])
    with explain() as report:
        rows.softmax(1)
        terms.relu()
    statistics, reduction = report.collectives
    assert "statistics" in statistics.reason and statistics.moves == ()
    assert statistics.alternative.layouts == "[R] -> [R]"
    assert "pending reduction" in reduction.reason and not reduction.alternative.was_considered
    whole = Spec(spec_of(rows).mesh, (4, 64), [Partial()])
    assert reduction.alternative.cost == transfer_cost(whole, whole.with_placements([Shard(0)]))


def test_fallbacks_are_recorded(mesh, monkeypatch):
    @torch.library.custom_op("test_explain::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x.flip(0)

    @torch.library.custom_op("test_explain::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    table = schemas._decompositions()
    monkeypatch.setitem(table, torch.ops.test_explain.double.default, lambda x: x + x)
    x = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)])
    with explain() as report:
        _, line = opaque(double(x)), here()
    assert [(e.kind, e.op, e.line.number) for e in report.fallbacks] == [
        ("decomposition", "test_explain.double.default", line),
        ("gather", "test_explain.opaque.default", line),
    ]
    assert ["no rule" in entry.reason for entry in report.collectives] == [True]
    assert "fallback: decomposition" in str(report)


def test_it_nests_and_leaves_nothing_on(mesh):
    x = distribute_tensor(torch.arange(5.0), mesh, [Shard(0)]).requires_grad_()
    format_stack = torch.fx.traceback.format_stack
    with pytest.raises(KeyError), explain() as outer:
        with explain() as inner:
            x.full_tensor()
        (x * torch.nan).full_tensor().sum().backward()  # No check for NaN has been switched on.
        raise KeyError
    x.full_tensor()
    assert (len(inner.collectives), len(outer.collectives)) == (1, 2)
    assert not (events.observers or events.fallback_observers or torch.is_anomaly_enabled())
    assert torch.fx.traceback.format_stack is format_stack


def test_the_page_is_self_contained_and_escapes_user_text(mesh, tmp_path):
    hostile = "<img src=x onerror=alert(1)>"
    model = nn.Sequential()
    model.add_module(hostile, nn.ReLU())
    with explain() as report:
        model(ShardedTensor.from_local(torch.ones(3), mesh, [Partial()]))  # </dd><script>é
    path = tmp_path / f"{mesh.get_rank()}.html"
    report.save_html(path)

    for page in (path.read_text(encoding="utf-8"), report._repr_html_()):
        parser, tags, texts = HTMLParser(), [], []
        parser.handle_starttag = lambda tag, attrs, tags=tags: tags.extend([tag, *dict(attrs)])
        parser.handle_data = texts.append
        parser.feed(page)
        assert not {"script", "img", "link", "src", "href"} & set(tags)
        assert hostile in texts and "sum(0; 1)" in texts
        assert any(text.endswith("# </dd><script>é") for text in texts)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_graphs_collectives_count_too(mesh, backend):
    def step(x):
        y = (x.redistribute(mesh, [Shard(1)]) @ weight).tanh()
        return y * x.redistribute(mesh, [Replicate()])

    x = distribute_tensor(torch.randn(5, 6), mesh, [Shard(0)])
    weight = distribute_tensor(torch.randn(6, 6), mesh, [Shard(0)])
    with explain() as eager:
        expected = step(x)
    compiled = torch.compile(step, backend=backend, fullgraph=True)
    with explain() as outer:
        compiled(x)  # Tracing adds nothing.
        with explain() as inner:
            result = compiled(x)
    traffic = [sorted((e.kind, e.nbytes) for e in r.collectives) for r in (eager, inner, outer)]
    assert len(traffic[0]) == 3 and traffic[1:] == [traffic[0], sorted(traffic[0] * 2)]
    assert {entry.line.file for entry in inner.collectives} == {__file__}
    torch.testing.assert_close(result.full_tensor(), expected.full_tensor())


def test_work_that_ranks_repeat_is_traced_to_its_line(mesh):
    whole, rows = (distribute_tensor(torch.randn(8, 8), mesh, [p]) for p in (Replicate(), Shard(0)))
    with explain() as report:
        rows @ whole
        _, line = whole @ whole, here()
    (entry,) = report.repeats
    assert (entry.op, entry.axes, entry.line[1]) == ("aten.mm.default", (0,), line)
    assert entry.cost > 0 and "Work that other ranks repeat" in str(report)
