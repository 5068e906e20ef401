"""A medium is probed, planned and then decoded, and a source or a record may have its own settings."""

import json
import pickle
import re
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vidllm
from support import nvdec, tiny
from support.data import as_lines, read
from support.families import some
from support.media import example_of, inputs_of, read_evenly, video_at
from vidllm.cli import inputs
from vidllm.cli.check import check
from vidllm.cli.pack import pack
from vidllm.cli.plan import report
from vidllm.data.media import packet_cache
from vidllm.data.media.planning import MediaInfo, Sampling
from vidllm.data.media.reader import LocalReader
from vidllm.errors import VidllmError
from vidllm.pipeline.cache import MediaCache
from vidllm.pipeline.media_loader import MediaLoader
from vidllm.types import Media, Message, PictureSize, Sample

ROW = {"video": "9s.mp4", "question": "why?", "answer": "red"}
COMPOSED = None


@pytest.fixture
def any_model(configure, released):
    return lambda name, *overrides: released(name, *overrides) if name else configure(*overrides)


def sources(folder, media_root, *each):
    """Write a file for each pair of rows and settings, and return the override that trains on them."""
    listed = []
    for number, (rows, keys) in enumerate(each):
        (folder / f"{number}.jsonl").write_text(as_lines(rows))
        listed.append({"path": str(folder / f"{number}.jsonl"), "media_root": str(media_root), **keys})
    return f"data.train={json.dumps(listed)}"


def examples(config):
    processor = inputs.preparer(config).processor
    return [example_of(processor, sample) for sample in inputs.splits(config).train]


def assert_same(found, expected):
    assert np.array_equal(found.input_ids, expected.input_ids)
    assert np.array_equal(found.position_ids, expected.position_ids)
    assert np.array_equal(found.visual_inputs[0].pixels, expected.visual_inputs[0].pixels)


@pytest.mark.parametrize("name", [COMPOSED, *some("qwen2_5_vl", "qwen3_vl", "internvl", "smolvlm")])
def test_a_source_with_its_own_settings_gets_what_a_run_with_them_would(any_model, data, tmp_path, name):
    choices = [{}, {"fps": 0.5}, {"num_frames": 2}, {"max_frames": 4}, {"max_tokens": 12}]
    mixed = examples(any_model(name, sources(tmp_path, data, *(([ROW], {"video": video}) for video in choices))))
    assert len({len(example.input_ids) for example in mixed}) > 2
    for video, found in zip(choices, mixed, strict=True):
        of_run = [f"video.{key}={value}" for key, value in video.items()]
        [expected] = examples(any_model(name, sources(tmp_path, data, ([ROW], {})), *of_run))
        assert_same(found, expected)


def test_a_records_settings_come_before_its_sources_and_the_runs(configure, data, tmp_path):
    def typed(**keys):
        asked = [{"type": "video", "video": "9s.mp4", **keys}, {"type": "text", "text": "why?"}]
        return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": "red"}]}

    rows = [ROW, ROW | {"rate": 0.5}, ROW | {"count": "7"}, typed(nframes=5), typed(fps=3, max_frames=20)]
    rows.append(typed(num_frames=6))
    keys = {"video": {"num_frames": 3}, "fields": {"fps": "rate", "num_frames": "count"}}
    found = examples(configure(sources(tmp_path, data, (rows, keys), ([ROW], {})), "video.num_frames=2"))
    assert [example.num_frames for example in found] == [3, 4, 7, 5, 20, 6, 2]


@pytest.mark.parametrize("value", [0, -1, "fast", True, 1e9, [2]])
def test_a_records_bad_rate_costs_that_record(data, tmp_path, value):
    (tmp_path / "a.jsonl").write_text(as_lines([ROW | {"rate": 2}, ROW | {"rate": value}]))
    good, bad = read(tmp_path / "a.jsonl", media_root=str(data), fields={"fps": "rate"})
    assert good.error is None
    assert bad.error.startswith("its rate is")


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("name", [COMPOSED, "qwen3_vl"])
def test_shards_keep_each_samples_settings(any_model, data, tmp_path, name, frames):
    config = any_model(name, sources(tmp_path, data, ([ROW], {"video": {"num_frames": 12}}), ([ROW], {})))
    pack(config, tmp_path / "shards", frames, shard_size=10)
    packed = examples(any_model(name, f"data.train=[{{path: {tmp_path / 'shards'}}}]"))
    assert packed[0].num_frames == 12
    for found, expected in zip(packed, examples(config), strict=True):
        assert_same(found, expected)


def test_a_source_cannot_have_settings_that_its_model_refuses(released, data, tmp_path):
    with pytest.raises(VidllmError, match="has a prompt of its own"):
        examples(released("qwen3_vl", sources(tmp_path, data, ([ROW], {"video": {"timestamps": True}}))))


def test_check_and_plan_say_what_becomes_of_own_settings(configure, data, tmp_path, capsys):
    keys = {"video": {"num_frames": 2}, "fields": {"num_frames": "count"}}
    listed = sources(tmp_path, data, ([ROW, ROW | {"count": 200}], keys), ([ROW], {"video": {"num_frames": 300}}))
    config = configure(listed, "data.max_sample_tokens=400")
    assert check(config) == 0
    said = capsys.readouterr().out
    assert "data.train.0.video: Each video gives 2 frames, evenly spaced.\n" in said
    assert re.search(r"data.train.1.video: .* less than asked, to fit into data.max_sample_tokens \(400\)", said)
    assert "lowers the own video settings of 2 samples" in said and "their video settings differ" in said
    most = max(example.num_frames for example in examples(config))
    config.data.train.pop()
    report(config, 1, 1, 80, reads_data=False)
    assert 2 < most < 200 and f"has {most} frames" in capsys.readouterr().out


def test_a_setting_that_the_model_refuses_names_its_source(released, data, tmp_path):
    with pytest.raises(VidllmError, match=r"data\.train\.1: video\.timestamps is set"):
        check(released("qwen3_vl", sources(tmp_path, data, ([ROW], {}), ([ROW], {"video": {"timestamps": True}}))))


def test_a_sources_misplaced_setting_is_sent_to_its_own_video(configure):
    with pytest.raises(VidllmError, match=r"Did you mean data\.train\.0\.video\.fps\?"):
        configure("data.train.0.fps=2")


def test_a_plan_is_plain_data_and_a_slice_of_it_gives_that_slice_of_the_frames(released, data):
    media = video_at(data / "9s.mp4")
    [visual] = inputs_of(inputs.preparer(released("qwen3_vl")).processor, media)
    plan = pickle.loads(pickle.dumps(visual.plan))
    assert {plan} == {visual.plan}
    assert np.array_equal(LocalReader().decode(media, plan.part(4, 10)), visual.pixels[4:10])


def test_a_long_file_is_scanned_once_for_all_its_clips_and_all_processes(tmp_path):
    tiny.write_video(tmp_path / "long.mp4", 150, rate=30, height=16, width=16)
    whole = read_evenly(video_at(tmp_path / "long.mp4"), Sampling(1, 150))
    packet_cache._of_local_file.cache_clear()
    with mock.patch.object(packet_cache, "scan", side_effect=AssertionError("It is scanned again.")):
        for start in (0, 70, 146):
            media = video_at(tmp_path / "long.mp4", start=start, end=start + 4)
            assert np.array_equal(read_evenly(media).frames, whole.frames[start : start + 4])
            assert len(LocalReader().probe(media).timeline.starts) <= 4 * 30 + 1
    tiny.write_video(tmp_path / "long.mp4", 2)
    assert vidllm.read_video(tmp_path / "long.mp4").duration == 2


def test_a_turned_video_is_planned_again_and_the_cache_remembers_that(released, tmp_path):
    media = nvdec.write(tmp_path / "portrait.mp4", rotation=90)
    config = released("qwen3_vl", f"data.cache={tmp_path / 'cache'}", "data.cache_features=false")
    processor = inputs.preparer(config).processor
    sample = Sample(0, "", "", (Message("user", "<video>"),), (media,))
    tower = mock.Mock(parameters=lambda: iter([mock.Mock()]))
    for calls in (["probe", "decode", "decode"], []):
        reader = mock.Mock(wraps=LocalReader())
        with closing(MediaCache(config.data, "pyav", tower, tower_trains=False)) as cache:
            [example] = MediaLoader(processor, reader, cache).conversations(sample)
        [visual] = example.visual_inputs
        assert [call[0] for call in reader.mock_calls] == calls
        assert visual.pixels.shape[1:3] == visual.plan.size
        assert visual.plan.size[0] > visual.plan.size[1]


@pytest.mark.parametrize("name", ["smolvlm", "internvl", "qwen2_vl", "anyres"])
def test_an_images_plan_foresees_the_tiles_that_transformers_cuts(configure, released, name):
    config = configure("model.anyres=true") if name == "anyres" else released(name)
    media_format = inputs.preparer(config).processor.format

    @settings(max_examples=30)
    @given(st.integers(8, 300), st.integers(8, 300), st.integers(1, 60))
    def check(height, width, budget):
        plan = media_format.plan(Media("image", ()), MediaInfo("image", PictureSize(height, width)), budget)
        tiles = media_format.cut_image(np.zeros((1, height, width, 3), np.uint8), plan)
        assert tiles.shape == (plan.num_frames, *plan.size, 3)

    check()
