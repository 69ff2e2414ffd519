"""Draw performance.svg from the reports of overhead.py and end_to_end.py. Needs matplotlib."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from overhead import TARGETS


def main():
    times = json.loads(Path("reports/overhead.json").read_text())
    bars = {name: (theirs / ours, TARGETS[name]) for name, (ours, theirs) in times.items()}
    rows = json.loads(Path("reports/end_to_end.json").read_text())["rows"]
    ms = {(row["size"], row["task"], row["by"]): row["ms"] for row in rows}
    for size, task, by in ms:
        if by == "tshard":
            bars[f"Llama {size}, {task}"] = ms[size, task, "DTensor"] / ms[size, task, by], 1

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    speedups, targets = zip(*bars.values(), strict=True)
    drawn = axes.barh(list(bars), speedups, color="#9ecae1")
    axes.bar_label(drawn, [f"{speedup:.2f}x" for speedup in speedups], padding=14)
    axes.scatter(targets, range(len(bars)), marker="|", s=250, color="black", label="target")
    axes.set(xscale="log", xlim=(0.5, 60), xlabel="DTensor's time / tshard's, on CPU")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"], minor=False)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig("bench/performance.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
