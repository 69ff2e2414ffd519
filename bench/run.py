"""`make test-gpu` and `make bench`: run each part within its share of 8 minutes, into one report.

python bench/run.py tests|benchmarks

The most valuable parts come first. Each writes its results to reports/ as they come, so running out
of time loses only the rest. A part that fails or misses a target does not stop the others.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

MISSED = 3  # The exit code of a benchmark that ran, but missed a target.
REPORTS = Path("reports")
PYTEST = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]


class Part(NamedTuple):
    name: str  # It may write a table to reports/NAME.md.
    seconds: int
    arguments: list[str]
    gpus: int = 0  # The least that it needs.


def test_parts(gpus):
    """These time nothing, so they run side by side. Most of their time is Triton's compiling."""
    ranks = [*PYTEST, "--tshard-share-gpu"] if 0 < gpus < 4 else PYTEST
    runtime = [f"tests/core/test_{name}.py" for name in ("call_sites", "random", "tensor")]
    kernels = ["move", "softmax", "norms", "philox", "embedding matmul selfcheck"]
    return [
        Part("techniques", 200, [*ranks, "tests/gpu/test_techniques.py"], gpus=1),
        Part("graphs", 200, [*ranks, "tests/gpu/test_graphs.py"], gpus=1),
        Part("jobs", 200, [*ranks, "tests/gpu/test_jobs.py"], gpus=1),
        Part("ranks", 200, [*ranks, *runtime, "tests/core/test_values.py"]),
        Part("training", 200, [*ranks, "tests/parallel/test_training.py"]),
        *(
            Part(names[0], 200, [*PYTEST, *(f"tests/kernels/test_{n}.py" for n in names), *only])
            for names in map(str.split, kernels)
            for only in [["-k", "not cpu-torch"] if gpus else []]
        ),
    ]


def benchmark_parts(gpus, is_brief):
    lengths = ["--sizes", "small", "--seconds", "0.1"] if is_brief else ["--seconds", "2"]
    return [
        Part("one_rank", 170, ["bench/one_rank.py"], gpus=1),
        Part("kernels", 150, [*PYTEST, "bench/test_kernels.py"]),
        Part("end_to_end", 90, ["bench/end_to_end.py", *lengths], gpus=2 if gpus else 0),
        *([] if is_brief else [Part("overhead", 40, ["bench/overhead.py"])]),
    ]


def run(part, seconds, is_timed):
    """The verdict. The output goes to reports/NAME.log."""
    log = REPORTS / f"{part.name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments],
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "ran out of time"
    if code == MISSED or (code == 0 and is_timed and re.search(r"\d+ xfailed", log.read_text())):
        return "missed a target"
    return "failed" if code else "passed"


def section(part, verdict, seconds):
    lines = [f"## {part.name}: {verdict} after {seconds:.0f} s"]
    lines.append(f"`python {' '.join(part.arguments)}`")
    table, output = REPORTS / f"{part.name}.md", (REPORTS / f"{part.name}.log").read_text()
    if table.exists():
        lines.append(table.read_text())
    if verdict != "passed" or not table.exists():
        lines.append(f"```text\n{output[-200 if verdict == 'passed' else -6000 :]}\n```")
    return "\n\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=["tests", "benchmarks"])
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    parser.add_argument("--brief", action="store_true", help="only small benchmarks that use CUDA")
    options = parser.parse_args()
    gpus, is_timed = torch.cuda.device_count(), options.suite == "benchmarks"
    hardware = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "no GPU"
    REPORTS.mkdir(exist_ok=True)
    path, writing = REPORTS / f"{options.suite}.md", threading.Lock()
    path.write_text(f"# tshard {options.suite}: {hardware}, torch {torch.__version__}\n")

    def enter(text):
        with writing, path.open("a") as report:
            report.write(f"\n{text}\n")
            print(text.splitlines()[0].lstrip("# "), flush=True)

    def succeeds(part):
        if gpus < part.gpus:
            enter(f"## {part.name}: not run, because it needs {part.gpus} or more GPUs")
            return True
        (REPORTS / f"{part.name}.md").unlink(missing_ok=True)
        start, verdict = time.monotonic(), run(part, part.seconds * options.patience, is_timed)
        enter(section(part, verdict, time.monotonic() - start))
        return verdict == "passed"

    parts = benchmark_parts(gpus, options.brief) if is_timed else test_parts(gpus)
    with ThreadPoolExecutor(1 if is_timed else max(2, os.cpu_count() // 2)) as pool:
        results = list(pool.map(succeeds, parts))
    print(f"Wrote {path}")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
