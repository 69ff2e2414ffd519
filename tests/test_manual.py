"""The manual is true: its code runs, its links lead somewhere, and it lists just what is public."""

import importlib
import inspect
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", read(page), re.DOTALL))


def prose_in(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


@pytest.mark.parametrize("page", [*filter(code_in, PAGES)], ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path):
    script = tmp_path / f"test_{page.stem}.py"
    script.write_text(code_in(page), encoding="utf-8")
    exec(compile(code_in(page), script, "exec"), {"__name__": "__main__"})
    if "def test_" in code_in(page):
        tests = "\n".join(b for b in re.split(r"```\w*\n", read(page)) if "def test_" in b)
        script.write_text(tests, encoding="utf-8")
        command = ["-m", "pytest", "-p", "tshard.tools.pytest_plugin", script]
        subprocess.run([sys.executable, *command], cwd=ROOT, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose_in(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose_in(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def signature_of(item):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(item).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize(
    "part", ["", ".propagation", ".testing", ".parallel", ".experimental", ".debug", ".lightning"]
)
def test_the_api_page_lists_what_is_public_with_its_arguments(part):
    name = f"tshard{part}"
    module = importlib.import_module(name)
    section = read(ROOT / "docs" / "api.md").split(f"\n## `{name}`\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE))
    listed = re.findall(r"`([\w.]+)(\(.*?\))?`", first_cells)
    assert {path.split(".")[0] for path, _ in listed} == set(module.__all__)
    for path, arguments in listed:
        item = reduce(getattr, path.split("."), module)
        assert not arguments or signature_of(item) == arguments, path


def test_the_demo_matches_one_process():
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launch.split(), "examples/gpt2.py", "--random"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "Greedy tokens equal one process's: True" in output
    assert re.search(r"Collectives per step: .*\d+ all_reduce", output)
