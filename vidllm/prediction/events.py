"""Decide by a threshold on one class's probability, and merge the windows that have the class into events."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Line = dict[str, Any]
_TOUCHING_SECONDS = 1e-3


class Search(NamedTuple):
    """The class that is looked for, and from which probability on it is found."""

    name: str
    threshold: float

    def probability(self, line: Line) -> float | None:
        """Return the class's probability in a line, if that has one."""
        return line.get("probabilities", {}).get(self.name)

    def decided(self, line: Line) -> Line:
        """Return a line whose prediction is the class, or else the likeliest other one."""
        probability = self.probability(line)
        if probability is None:
            return line
        others = {name: share for name, share in line["probabilities"].items() if name != self.name}
        choice = self.name if probability >= self.threshold else max(others, key=others.__getitem__)
        return line | {"prediction": choice, "generated": line["prediction"]}

    def events(self, windows: Iterable[Line]) -> Iterator[Line]:
        """Yield each run of one video's windows that have the class, and that overlap or touch."""
        event: Line = {}
        for line in windows:
            probability = self.probability(line)
            if probability is None or probability < self.threshold:
                continue
            if event and line["start"] > event["end"] + _TOUCHING_SECONDS:
                yield event
                event = {}
            event = event or {"id": line["id"], "files": line["files"], "class": self.name, "start": line["start"]}
            event["end"] = line["end"]
            event["peak"] = max(event.get("peak", 0), probability)
            event["windows"] = event.get("windows", 0) + 1
        if event:
            yield event


def undecided(line: Line) -> Line:
    """Return a line as it was before `Search.decided`."""
    line = dict(line)
    line["prediction"] = line.pop("generated", line["prediction"])
    return line


def events_file(out: Path) -> Path:
    """Return where the events of these answers are."""
    return out.with_name(f"{out.stem}.events.jsonl")


def page_file(out: Path) -> Path:
    """Return where the page about these answers is."""
    return out.with_name(f"{out.stem}.timeline.html")
