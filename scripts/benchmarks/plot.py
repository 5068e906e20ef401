"""Draw peak memory against frames, from the newest `curve` and `curve-peer` runs in the results of bench.py."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {"curve": "vidllm", "curve-peer": "transformers' Trainer, tuned"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="an .svg or .png file")
    parser.add_argument("--results", type=Path, default=Path("runs/bench.jsonl"))
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    results = {result["run"]: result["each"] for result in map(json.loads, lines)}
    if missing := [run for run in LABELS if len(results.get(run, {}).get("peak_memory_gib", [])) < 2]:
        parser.error(f"{args.results} lacks figures. Run bench.py {' '.join(missing)} first.")

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for run, label in LABELS.items():
        # The first step only warms up.
        frames, peaks = results[run]["frames"][1:], results[run]["peak_memory_gib"][1:]
        ending = f" (ended at {frames[len(peaks)]:,} frames)" if len(peaks) < len(frames) else ""
        axes.plot(frames[: len(peaks)], peaks, marker="o", label=label + ending)
    axes.set(xlabel="Frames in one video", ylabel="Peak GPU memory, GiB", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
