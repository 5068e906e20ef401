"""A bad file costs one sample, and `check` and `preview` show it before training does."""

import html.parser
import os
import shutil
import signal
import threading
import wave

import pytest
from PIL import Image
from typer.testing import CliRunner

from support import ffmpeg
from support import ranks as ranks_module
from support.data import ROWS, llava_row, source
from support.media import read_evenly, video_at
from support.runs import OFFLOAD, assert_same_run, read_lines
from vidllm.cli import app
from vidllm.cli.check import check
from vidllm.data.media.decoder_process import DecoderProcess
from vidllm.errors import BadSample, VidllmError
from vidllm.pipeline.workers import Dropped
from vidllm.training.guards import FailureCounters, too_many
from vidllm.types import FramePlan

REASONS = {
    "gone.mp4": "is missing",
    "empty.mp4": "is empty",
    "cut.mp4": "is cut off",
    "sound.mp4": "only audio",
    "page.mp4": "not a video",
    "huge.png": "past the limit",
}
BAD = [llava_row(name, name, "why?", "red") for name in REASONS]


@pytest.fixture(scope="module")
def media(tmp_path_factory, data):
    folder = shutil.copytree(data, tmp_path_factory.mktemp("bad") / "media")
    (folder / "empty.mp4").touch()
    (folder / "cut.mp4").write_bytes((data / "5s.mp4").read_bytes()[:-1500])
    (folder / "page.mp4").write_text("<html>404 Not Found</html>")
    Image.new("1", (9000, 9000)).save(folder / "huge.png")
    with wave.open(str(folder / "sound.mp4"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(8000))
    return folder


def test_an_update_with_bad_files_equals_one_without_them(train, configure, media, tmp_path):
    rows = [*BAD[:3], ROWS[0], *BAD[3:], ROWS[6], *BAD[:4], BAD[0], ROWS[1], BAD[1], BAD[2]]
    config = configure(source(tmp_path, rows, media), "train.batch_size=4", "data.max_skipped=1", *OFFLOAD)
    first, second, nothing, last = train(2, config)
    clean = configure(source(tmp_path, [ROWS[0], ROWS[6], ROWS[1]], media), "train.batch_size=1", "train.steps=3")
    assert_same_run([first, second, last | {"step": 3}], train(1, clean))
    assert (nothing["loss"], nothing["samples"], nothing["skipped"]) == (None, 0, 4)
    skipped = read_lines(config.output_dir / "skipped.jsonl")
    assert len(skipped) == 13 and all(REASONS[r["id"]] in r["reason"] and "train.json:" in r["place"] for r in skipped)


def conversation(id_, *turns, videos=()):
    return {"id": id_, "videos": videos, "messages": [{"role": role, "content": text} for role, text in turns]}


@pytest.mark.exhaustive
def test_odd_conversations_train_and_evaluate_alike_on_any_ranks(train, configure, model, data, tmp_path):
    why, red = ("user", "why?"), ("assistant", "red")
    rows = [
        conversation("answer-first", red, why, videos=["1s.mp4"]),
        conversation("greeting", red, why, red),
        conversation("two-answers", why, red, red, videos=["1s.mp4"]),
        conversation("video-last", why, red, ("user", "<video>"), videos=["9s.mp4"]),
        conversation("video-in-system", ("system", "<video>"), ("user", "\u200b"), red, videos=["3s.mp4"]),
        conversation("blank-last", why, red, ("user", ""), ("assistant", "")),
        conversation("video-twice", ("user", "<video><video>"), ("assistant", "<video>"), videos=["5s.mp4"] * 2),
        conversation("cut", why, ("assistant", "red ball " * 400), why, red),
    ]
    settings = (
        *(source(tmp_path, rows, data, split) for split in ("train", "eval")),
        f"model.connector={{type: llama_vid, bert: {model('bert')}}}",
        *(
            "eval={max_new_tokens: 3, batch_size: 2}",
            "data.max_sample_tokens=300",
            "data.max_skipped=1",
            "train.lr.tower=1e-3",
        ),
    )
    config = configure(*settings, *OFFLOAD)
    sharded, alone = train(3, config), train(1, configure(*settings, "zero.stage=0"))
    assert_same_run(sharded, alone)
    assert sharded[-1]["eval_loss"] == pytest.approx(alone[-1]["eval_loss"], rel=1e-3)
    skipped = [(row["split"], row["id"]) for row in read_lines(config.output_dir / "skipped.jsonl")]
    bad = "answer-first", "video-last", "cut"
    assert skipped == [(split, id_) for split in ("eval", "train", "eval") for id_ in bad]


def test_too_many_bad_files_stop_the_run(train, configure, media, tmp_path):
    with pytest.raises(VidllmError, match=r"more than data\.max_skipped .* The last was .*train\.json"):
        train(2, configure(source(tmp_path, (ROWS[:2] + BAD) * 50, media), "train.batch_size=8"))
    assert not too_many(1, 8, 0.01, all_seen=False) and not too_many(3, 128, 0.01, all_seen=False)
    assert too_many(200, 10_000, 0.01, all_seen=False) and too_many(1, 8, 0, all_seen=False)


@pytest.mark.parametrize(("size", "bad_in_100"), [(1_000_000, 5), (300, 2)], ids=["beyond doubt", "all seen"])
def test_a_restart_on_unmended_data_is_judged_as_a_new_run_is(size, bad_in_100):
    def run(guards, bad_in_100):
        for update in range(1, 1001):
            dropped = [Dropped(guards.drawn + n, "train.json", "It is missing.") for n in range(bad_in_100)]
            if reason := guards.note_dropped(100, [[own] for own in dropped], size, 0.01):
                return update, reason
        return None

    guards = FailureCounters()
    assert run(guards, 0) is None
    assert run(guards, 100)
    restarted = FailureCounters.model_validate_json(guards.model_dump_json())
    expected = run(FailureCounters(), bad_in_100)
    assert expected and run(restarted, bad_in_100) == expected


@pytest.mark.parametrize(
    ("fate", "reason"), [(signal.SIGSTOP, r"over 5 s \(video.timeout\)"), (signal.SIGSEGV, "SIGSEGV")]
)
def test_a_decoder_that_never_returns_or_crashes_is_replaced(data, fate, reason):
    decoder = DecoderProcess("pyav", 5)
    media = video_at(data / "3s.mp4")
    read_evenly(media, reader=decoder)
    pid = decoder._process.pid
    os.kill(pid, signal.SIGSTOP)
    threading.Timer(0.2, lambda: (os.kill(pid, fate), fate == signal.SIGSEGV and os.kill(pid, signal.SIGCONT))).start()
    with pytest.raises(BadSample, match=rf"3s\.mp4: .*{reason}"):
        read_evenly(media, reader=decoder)
    assert len(read_evenly(media, reader=decoder).frames) == 3
    decoder.close()


def test_a_fault_in_the_decoder_is_named_and_no_crash(data):
    decoder = DecoderProcess("pyav", 60)
    with pytest.raises(BadSample, match=r"3s\.mp4: decoding it fails with TypeError"):
        decoder.decode(video_at(data / "3s.mp4"), FramePlan(times=(0,), size=(8, 8), indices=(None,)))
    decoder.close()


def test_a_path_cannot_steer_the_terminal(ranks, configure, data, tmp_path):
    rows = [ROWS[5] | {"video": "\x1b[31mred\x1b]0;title\x07.mp4"}, *ROWS[:3]]
    config = configure(
        *(source(tmp_path, rows, data, split) for split in ("train", "eval")), "train.steps=1", "eval.max_new_tokens=0"
    )
    [told] = ranks(1).run(ranks_module.train, config)
    assert told.count(r"\x1b[31mred") == 3 and "\x1b" not in told and "\x07" not in told


def test_check_lists_every_bad_sample_and_loads_no_weights(config_file, model, media, tmp_path):
    for part, name in {"llm": "llama", "tower": "siglip"}.items():
        shutil.copytree(model(name), tmp_path / part, ignore=shutil.ignore_patterns("*.safetensors"))
    settings = source(tmp_path, ROWS + BAD, media), f"model={{llm: {tmp_path}/llm, tower: {tmp_path}/tower}}"
    done = CliRunner().invoke(app, ["check", "--config", str(config_file), *settings], catch_exceptions=False)
    sampling, *lines = done.stdout.splitlines()
    assert sampling == "Videos are sampled at 1 fps, up to 8 frames."
    assert done.exit_code == 1 and "data.train: 14 samples, 6 bad (42.9%)" in lines
    assert all(
        f"id {name}: " in line and reason in line for (name, reason), line in zip(REASONS.items(), lines, strict=False)
    )
    spread = {line[:16].strip(): line[16:].split() for line in lines[-5:-1]}
    assert spread["duration (s)"] == ["1.0", "5.0", "9.0", "9.0", "9.0", "18"]
    assert spread["frames"] == ["1", "3", "8", "8", "8", "18"]


def test_preview_marks_the_labels_and_keeps_text_as_text(config_file, media, tmp_path):
    script = "<script>alert(1)</script>"
    rows = [llava_row(script, "3s.mp4", f"<video>\n</pre>{script}", f"<b>&amp;{script}"), BAD[0] | {"video": script}]
    arguments = ["preview", "--config", str(config_file), str(tmp_path / "page.html"), source(tmp_path, rows, media)]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    found = []

    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, _):
            found.append([tag, ""])

        def handle_endtag(self, tag):
            found.append(["/", ""])

        def handle_data(self, text):
            if found:
                found[-1][1] += text

    Page().feed((tmp_path / "page.html").read_text())
    assert not {"script", "b"} & {tag for tag, _ in found}
    assert [text for tag, text in found if tag == "mark"][1:] == [f"<b>&amp;{script}<|im_end|>"]
    assert [text for tag, text in found if tag == "figcaption"] == ["0.40 s", "1.40 s", "2.40 s"]
    assert ["span", "28 visual tokens"] in found


@ffmpeg.needed
def test_check_counts_hdr_and_the_samples_that_shrink(configure, data, tmp_path, capsys):
    ffmpeg.run(f"-i {data / '9s.mp4'} -color_trc smpte2084 -color_primaries bt2020 hdr.mp4", tmp_path)
    rows = [llava_row(0, str(tmp_path / "hdr.mp4"), "why?", "red"), llava_row(1, "9s.mp4", "why? " * 12, "red")]
    assert check(configure(source(tmp_path, rows, data), "data.max_sample_tokens=96")) == 0
    said = capsys.readouterr().out
    assert "as it does when served, is in 1 sample." in said and "max_sample_tokens in 1 sample." in said
