"""Write what a scan has found: its events, and a page with each video's timeline and the events' frames."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vidllm.artifacts.atomic import require_replaceable, write_lines
from vidllm.data.media.reader import Reader
from vidllm.prediction.events import Line, Search, events_file, page_file
from vidllm.prediction.windows import Windows
from vidllm.report.charts import timeline_chart
from vidllm.report.html import require_own_page, write_page
from vidllm.report.pictures import picture_workers, pictures_of
from vidllm.types import Media

_MOST_VIDEOS = 50
_MOST_EVENTS = 60


def require_free(out: Path) -> None:
    """Raise a `VidllmError` if either file exists and holds something else."""
    require_replaceable(events_file(out), '"peak": ', "a scan's events")
    require_own_page(page_file(out), "timeline")


def write_findings(out: Path, windows: Windows, lines: Sequence[Line], search: Search) -> None:
    """Write both files. The page has the videos with the highest peaks, and the likeliest events."""
    videos = []
    events: list[tuple[Line, Media]] = []
    for number, record in enumerate(windows.records):
        own = [lines[window] for window in windows.numbers_of(number) if "start" in lines[window]]
        found = list(search.events(own))
        events += [(event, record.media[0]) for event in found]
        videos += [(own, found)] if own else []
    write_lines(events_file(out), (event for event, _ in events))
    videos.sort(key=lambda video: -max(search.probability(line) or 0 for line in video[0]))
    likeliest = sorted(sorted(range(len(events)), key=lambda number: -events[number][0]["peak"])[:_MOST_EVENTS])
    with picture_workers() as workers:
        cards = list(workers.in_order(partial(_card, *events[number]) for number in likeliest))
    write_page(
        page_file(out),
        "timeline",
        search=search,
        events=len(events),
        videos=len(videos),
        failed=sum("error" in line for line in lines),
        timelines=[_timeline(own, found, search) for own, found in videos[:_MOST_VIDEOS]],
        cards=cards,
    )


def _timeline(windows: Sequence[Line], events: Sequence[Line], search: Search) -> dict[str, Any]:
    points = [((line["start"] + line["end"]) / 2, search.probability(line)) for line in windows]
    spans = [(event["start"], event["end"]) for event in events]
    drawing = timeline_chart(points, spans, (windows[0]["start"], windows[-1]["end"]), search.threshold)
    return {"id": str(windows[0]["id"]), "svg": drawing}


def _card(event: Line, media: Media, reader: Reader) -> dict[str, Any]:
    clip = media._replace(start=event["start"], end=event["end"])
    times = f"{tqdm.format_interval(event['start'])} to {tqdm.format_interval(event['end'])}"
    facts = {"Time": times, "Highest probability": f"{event['peak']:.0%}"}
    return {"id": str(event["id"]), "facts": facts, "media": pictures_of({"media": [clip.to_json()]}, reader)}
