"""`predict` on long recordings."""

import json
import shutil
from collections import Counter
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import vidllm
from support import tiny
from support.data import QUESTION, as_lines
from support.runs import read_lines
from vidllm.cli import app, inputs
from vidllm.data.media.pyav_reader import Frames
from vidllm.data.media.reader import LocalReader
from vidllm.pipeline.media_loader import load_alone
from vidllm.pipeline.workers import Dropped, WorkerPool
from vidllm.prediction import scan
from vidllm.prediction.events import Search
from vidllm.prediction.predict import _read
from vidllm.prediction.windows import Windows, measure

OPTIONS = {"prompt": QUESTION, "classes": ["red", "blue"], "max_new_tokens": 2}


def predict(*arguments):
    return vidllm.predict(*arguments[:-1], **arguments[-1])


def scanned(path, processor, window=4, stride=1):
    records = _read(path, QUESTION, None, (), [])
    with WorkerPool(2, "pyav", None) as workers, WorkerPool(1, "pyav", None) as in_order:
        windows = Windows(records, measure(records, workers), window, stride, [])
        yield from scan.load_windows(windows, [range(len(windows))], processor, workers, in_order)


@given(st.floats(0.2, 100), st.floats(0.2, 20), st.floats(0.05, 1))
def test_windows_of_one_length_cover_the_video(data, duration, window, share):
    windows = Windows(_read(data / "9s.mp4", QUESTION, None, (), []), [(1, 1 + duration)], window, window * share, [])
    clips = np.array(
        [windows[n].media[0][2:4] for n in sorted({0, 1, len(windows) - 2, len(windows) - 1} & {*range(len(windows))})]
    )
    assert clips[0, 0] == 1 and duration + 0.9 - 1e-5 <= clips[-1, 1] <= duration + 1 + 1e-5
    assert (
        clips[:, 1] - clips[:, 0] == pytest.approx(min(window, duration), abs=1e-5) and (np.diff(clips[:, 0]) > 0).all()
    )


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "cannot-seek.avi"])
def test_each_frame_is_decoded_once_and_is_the_one_that_the_clip_alone_gives(configure, tmp_path, monkeypatch, name):
    video = tiny.write_video(tmp_path / name, 30)
    processor = inputs.preparer(configure("video.fps=2")).processor
    offered = Counter()
    real = Frames.offer

    def offer(self, index, frame):
        offered[index] += 1
        real(self, index, frame)

    with monkeypatch.context() as patch:
        patch.setattr(Frames, "offer", offer)
        found = list(scanned(video, processor))
    assert len(found) == 27 and len(offered) >= 60
    assert {count for index, count in offered.items() if index} == {1}  # The first tells the size beforehand.
    for sample, question in found[::4]:
        [alone] = load_alone(processor, sample, LocalReader())
        assert question.prompt.visual_inputs[0].plan.indices == alone.visual_inputs[0].plan.indices
        assert (question.prompt.visual_inputs[0].pixels == alone.visual_inputs[0].pixels).all()


def test_the_frames_that_are_held_do_not_grow_with_the_video(configure, tmp_path, monkeypatch):
    held = []
    real = scan._question
    monkeypatch.setattr(scan, "_question", lambda *given: held.append(len(given[3])) or real(*given))
    assert (
        sum(1 for _ in scanned(tiny.write_video(tmp_path / "a.mp4", 200), inputs.preparer(configure()).processor))
        == 197
    )
    assert max(held) < 30


def test_damage_costs_only_the_windows_near_it(configure, tmp_path):
    video = tiny.write_video(tmp_path / "a.mp4", 40)
    with av.open(str(video)) as container:
        packet = [SimpleNamespace(pos=p.pos, size=p.size) for p in container.demux(video=0)][101]
    content = bytearray(video.read_bytes())
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    video.write_bytes(content)
    found = list(scanned(video, inputs.preparer(configure("video.fps=5")).processor, 1, 1))
    lost = [sample.media[0].start for sample, question in found if isinstance(question, Dropped)]
    assert len(found) == 40 and lost and all(19 <= start <= 21 for start in lost)


def test_windows_on_two_ranks_equal_the_same_clips_as_records(ranks, model, data, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("9s.mp4", "1s.mp4"):
        shutil.copy(data / name, tmp_path / "in")
    (tmp_path / "in/bad.mp4").write_bytes(b"no video")
    ranks(2).run(
        predict, model("qwen3_vl"), tmp_path / "in", tmp_path / "a.jsonl", OPTIONS | {"window": 4, "stride": 2}
    )
    *lines, bad = read_lines(tmp_path / "a.jsonl")
    assert [(line["start"], line["end"]) for line in lines] == [(0, 1), (0, 4), (2, 6), (4, 8), (5, 9)]
    assert bad["id"] == "bad.mp4" and "not a video" in bad["error"]
    rows = [{"video": line["id"], "start": line["start"], "end": line["end"]} for line in lines]
    (tmp_path / "in/clips.jsonl").write_text(as_lines(rows))
    records = {"path": tmp_path / "in/clips.jsonl", "video": {"times_from": "clip"}}
    alone = vidllm.predict(model("qwen3_vl"), records, tmp_path / "b.jsonl", **OPTIONS)
    for line, other in zip(lines, alone, strict=True):
        assert [line[key] for key in ("prediction", "start", "end")] == [
            other[key] for key in ("prediction", "start", "end")
        ]
        assert line["probabilities"] == pytest.approx(other["probabilities"], abs=1e-5)
    said = vidllm.load(model("qwen3_vl")).chat(data / "9s.mp4", QUESTION, 2, start=0, end=4)
    assert said == lines[1]["prediction"]


def test_a_class_gives_events_and_a_page_and_another_threshold_needs_no_model(model, data, tmp_path, monkeypatch):
    video = shutil.copy(data / "9s.mp4", tmp_path / "<i>.mp4")
    out = tmp_path / "out.jsonl"
    options = OPTIONS | {"window": 1}
    lines = vidllm.predict(model("smolvlm"), video, out, **options)
    out.write_text(as_lines(lines[:3] + lines[5:6]))
    again = vidllm.predict(model("smolvlm"), video, out, **options)
    shares = [line["probabilities"]["red"] for line in again]
    assert shares == pytest.approx([line["probabilities"]["red"] for line in lines], abs=1e-5)

    monkeypatch.setattr("vidllm.prediction.predict.load_on_every_rank", None)
    threshold = sorted(shares)[-3]
    command = ["predict", model("smolvlm"), str(video), str(out), "--prompt", QUESTION, "--max-new-tokens=2"]
    command += ["--class=red", "--class=blue", "--window=1", "--find=red", f"--threshold={threshold}"]
    assert "out.timeline.html" in CliRunner().invoke(app, command, catch_exceptions=False).output
    assert [line["prediction"] for line in read_lines(out)] == ["red" if p >= threshold else "blue" for p in shares]
    events = read_lines(tmp_path / "out.events.jsonl")
    assert [s for event in events for s in range(int(event["start"]), int(event["end"]))] == [
        second for second, share in enumerate(shares) if share >= threshold
    ]
    page = (tmp_path / "out.timeline.html").read_text()
    assert page.count("<svg") == 1 and page.count("<img") == 4 * len(events) and "<i>" not in page
    assert json.dumps(vidllm.predict(model("smolvlm"), video, out, **options)) == json.dumps(again)


def test_windows_that_overlap_or_touch_make_one_event():
    shares = [0.9, 0.1, 0.6, 0.1, 0.1, 0.7, 0.8]
    lines = [
        {"id": "a", "files": [], "start": 2 * n, "end": 2 * n + 4, "probabilities": {"x": p}}
        for n, p in enumerate(shares)
    ]
    events = [[event[key] for key in ("start", "end", "peak", "windows")] for event in Search("x", 0.6).events(lines)]
    assert events == [[0, 8, 0.9, 2], [10, 16, 0.8, 2]]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"stride": 2}, "Give the window's seconds too"),
        ({"window": 0}, "at least"),
        ({"window": float("nan")}, "at least"),
        ({"find": "green"}, "green is not a class. Give --find one of red"),
        ({"threshold": 0.3}, "A threshold is for one class"),
        ({"find": "red", "threshold": 30}, "from 0 to 1"),
        ({"classes": ["red"], "window": 2}, "Name each with --class"),
    ],
)
def test_wrong_options_are_refused(model, data, tmp_path, options, said):
    with pytest.raises(vidllm.VidllmError, match=said):
        vidllm.predict(model("smolvlm"), data / "9s.mp4", tmp_path / "out.jsonl", **OPTIONS | options)
