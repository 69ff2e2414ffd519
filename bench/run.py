"""`make test-gpu` and `make bench`: run each part within its share of 8 minutes, into one report.

python bench/run.py tests|benchmarks

A part that fails, misses a target or runs out of time is reported so, and the others still run.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

GPUS = torch.cuda.device_count()
PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
ON_RANKS = [
    f"tests/runtime/test_{name}.py" for name in ("call_sites", "random", "tensor", "values")
]
ON_RANKS += ["tests/jobs/test_training.py"]

# Each part: its title, its seconds, its arguments to Python, and the table that it writes.
SUITES = {
    "tests": [
        ("Kernels", 220, [*PYTEST, "tests/kernels"], None),
        ("Ranks", 250, [*PYTEST, *ON_RANKS, *["--tshard-share-gpu"] * (0 < GPUS < 4)], None),
    ],
    "benchmarks": [
        ("Host overhead", 50, ["bench/overhead.py"], "overhead.md"),
        ("Kernels", 230, [*PYTEST, "bench/test_kernels.py"], "kernels.md"),
        ("End to end", 190, ["bench/end_to_end.py", "--seconds", "8"], "end_to_end.md"),
    ],
}


def run(arguments, seconds):
    """The verdict, and the end of the output."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=seconds)
        verdict = "failed" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        output, verdict = process.communicate()[0], "ran out of time"
    return verdict, output[-6000:]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=SUITES)
    suite = parser.parse_args().suite
    reports = Path("reports")
    reports.mkdir(exist_ok=True)
    hardware = f"{GPUS} x {torch.cuda.get_device_name()}" if GPUS else "no GPU"
    sections, verdicts = [f"# tshard {suite}: {hardware}, torch {torch.__version__}"], []
    for title, seconds, arguments, table in SUITES[suite]:
        if table:
            (reports / table).unlink(missing_ok=True)
        start = time.monotonic()
        verdict, output = run(arguments, seconds)
        heading = f"{title}: {verdict} after {time.monotonic() - start:.0f} s"
        print(heading, flush=True)
        sections += [f"## {heading}", f"`python {' '.join(arguments)}`"]
        if has_table := (table and (reports / table).exists()):
            sections.append((reports / table).read_text())
        if verdict != "passed" or not has_table:
            sections.append(f"```text\n{output}\n```")
        verdicts.append(verdict)
    path = reports / f"{suite}.md"
    path.write_text("\n\n".join(sections) + "\n")
    print(f"Wrote {path}")
    return any(verdict != "passed" for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main())
