"""Choose some of the groups of answers that a run has sampled, and show each with frames of its video."""

from functools import partial
from itertools import groupby
from typing import Any

from vidllm.data.media.reader import Reader
from vidllm.report.pictures import picture_workers, pictures_of
from vidllm.report.runs import Line

_GROUPS = 3
_ANSWERS = 16


def sampled_groups(rollouts: dict[int, list[Line]]) -> list[dict[str, Any]]:
    """Return for each of these steps the groups whose rewards differ most."""
    chosen = []
    for step, lines in rollouts.items():
        groups = [list(group) for _, group in groupby(lines, lambda line: line.get("number"))]
        chosen += [(step, group) for group in sorted(groups, key=_spread, reverse=True)[:_GROUPS]]
    if not chosen:
        return []
    with picture_workers() as workers:
        return list(workers.in_order(partial(_card, *group) for group in chosen))


def _spread(group: list[Line]) -> float:
    rewards = [line.get("reward", 0) for line in group]
    return max(rewards) - min(rewards)


def _card(step: int, group: list[Line], reader: Reader) -> dict[str, Any]:
    first = group[0]
    keys = [key for key in ("reward", "advantage") if key in first]
    rows = [
        [*(f"{line[key]:.2f}" for key in keys), line["text"] + ("" if line["ended"] else " [cut off]")]
        for line in sorted(group, key=lambda line: -line.get("reward", 0))[:_ANSWERS]
    ]
    return {
        "id": f"Step {step:,}: {first['id']}",
        "facts": {"Question": first["question"], "Reference": first["reference"] or None},
        "media": pictures_of(first, reader),
        "answers": [[*keys, "answer"], *rows],
    }
