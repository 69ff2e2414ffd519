from dataclasses import replace

import torch
from torch import nn

import tshard
from tshard.propagation import Topology


def test_a_plans_page_shows_its_layouts_and_escapes_names(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>", nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(3))))
    layouts = {"*.weight": [tshard.Shard(0)]}
    plan = tshard.complete_plan(model, Topology(4), (torch.ones(2, 6),), layouts)
    plan.save_html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;.{0..2}.weight" in page
    assert "[6, 6] as [S(0)] on 4 ranks" in page and "Ranks that hold nothing: 3" in page
    assert all(f"{each.collective} over axes [0]" in page for each in plan.collectives)
    assert plan.collectives and "predicted step time" in page

    replace(plan, solution=None).save_html(tmp_path / "plan.html")
    assert "predicted" not in (tmp_path / "plan.html").read_text(encoding="utf-8")
