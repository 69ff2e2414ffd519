"""The manual is true: its code runs, and it lists just what is public.

`make docs` checks its links.
"""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
SETUP = ROOT / "docs" / "guides" / "index.md"
PUBLIC = [
    "",
    ".propagation",
    ".testing",
    ".parallel",
    ".experimental",
    ".debug",
    ".fsdp",
    ".lightning",
]


def read(page):
    return page.read_text(encoding="utf-8")


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)


@pytest.mark.parametrize("page", [*filter(examples_in, PAGES)], ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path):
    setup = examples_in(SETUP) if "index.md#shared-setup" in read(page) else []
    code = "\n".join([*setup, *examples_in(page)])
    script = tmp_path / "test_examples_of_the_page.py"
    script.write_text(code, encoding="utf-8")
    exec(compile(code, script, "exec"), {"__name__": "__main__"})
    if tests := [example for example in examples_in(page) if "def test_" in example]:
        script.write_text("\n".join(tests), encoding="utf-8")
        command = ["-m", "pytest", "-p", "tshard_pytest", script]
        subprocess.run([sys.executable, *command], cwd=ROOT, check=True)


def api_reference():
    return "\n".join(read(page) for page in sorted(ROOT.glob("docs/reference/api/*.md")))


def test_the_api_reference_lists_just_what_is_public():
    from_docstrings = re.findall(r"^::: (\S+)", api_reference(), re.MULTILINE)
    # Aliases and constants have no docstrings of their own. They stand first in a table's row.
    first_cells = " ".join(re.findall(r"^\| (`.*?`) \|", api_reference(), re.MULTILINE))
    in_tables = re.findall(r"`([\w.]+)`", first_cells)
    modules = [importlib.import_module(f"tshard{part}") for part in PUBLIC]
    public = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert sorted([*from_docstrings, *in_tables]) == sorted(public)


def test_the_demo_matches_one_process():
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = [sys.executable, *launch.split(), "examples/gpt2.py", "--random"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "Greedy tokens equal one process's: True" in output
    assert re.search(r"Collectives per step: .*\d+ all_reduce", output)
