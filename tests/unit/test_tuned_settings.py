"""`vidllm init` fits the `clips` recipe to the data and the card."""

import json
import os

import pytest
from typer.testing import CliRunner

from support.tiny import write_video
from vidllm import load_config
from vidllm.cli import app
from vidllm.cli.tuned_settings import gpu_gib
from vidllm.config import AugmentConfig


@pytest.fixture
def written(model, data, tmp_path):
    def write(*arguments, records=20, video="3s.mp4", **fields):
        row = {"video": str(data / video), "question": "what?"} | fields
        (tmp_path / "a.json").write_text(json.dumps([row | {"answer": "ab"[n % 2]} for n in range(records)]))
        out = tmp_path / "run.yaml"
        given = [str(tmp_path / "a.json"), "--model", model("smolvlm"), "--out", str(out), "data.holdout=null"]
        done = CliRunner().invoke(app, ["init", *given, *arguments], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return load_config(out), done.stdout

    return write


def test_for_a_gpu_the_tower_and_the_connector_learn_too(written):
    config, said = written("--gpu-memory=24")
    assert config.model.lora.tower and config.train.lr.model_dump() == {"tower": 1e-4, "connector": 1e-4, "llm": 2e-4}
    assert config.train.warmup == 0.1 and config.video.augment == AugmentConfig(crop=0.95, time=True)
    assert "up to 8 frames, for clips of about 3.0 s and a GPU of 24 GiB" in said and "--cpu" not in said


@pytest.mark.parametrize(("records", "epochs"), [(8, 25), (100, 24), (160, 15), (400, 10), (800, 5), (3000, 3)])
def test_fewer_records_get_more_epochs(written, records, epochs):
    assert written(records=records)[0].train.epochs == epochs


@pytest.mark.parametrize(
    ("clip", "gib", "frames", "tokens"),
    [
        ({}, 80, 32, 4096),
        ({}, 16, 16, 4096),
        ({}, 12, 8, 2048),
        ({"start": 20, "end": 33}, 80, 12, 3072),
        ({"start": 58}, 80, 8, 2048),
    ],
)
def test_longer_clips_get_more_frames_if_the_card_has_room(written, tmp_path, clip, gib, frames, tokens):
    write_video(tmp_path / "long.mp4", seconds=60, rate=1)
    config, _ = written(f"--gpu-memory={gib}", video=tmp_path / "long.mp4", **clip)
    assert (config.video.num_frames, config.video.max_tokens) == (frames, tokens)


def test_a_damaged_video_is_left_to_check(written, tmp_path):
    (tmp_path / "bad.mp4").write_text("no video")
    config, _ = written(video=tmp_path / "bad.mp4")
    assert config.video.num_frames == 8 and config.model.lora.tower


@pytest.mark.parametrize(
    "given",
    [
        ["--cpu"],
        ["--recipe=grpo"],
        ["model.lora=null"],
        ["--gpu-memory=8"],
        ["model.lora.tower=false"],
        ["train.lr={llm: 1e-4}"],
        ["train.lr.tower=null"],
    ],
)
def test_the_tower_stays_frozen_where_it_is_meant_to_or_has_no_room(written, given):
    config, said = written(*given)
    assert config.train.lr.tower is None and "gets adapters" not in said and not config.augments


@pytest.mark.parametrize(
    ("question", "given", "changes"),
    [
        ("Is there a fight?", [], {"crop", "time"}),
        ("How many people fall?", [], {"time"}),
        ("Who is in the last frame?", [], {"crop"}),
        ("What happens at 2 s?", [], set()),
        ("Is there a fight?", ["video.augment=false"], set()),
        ("Is there a fight?", ["video.augment.flip=true"], {"flip"}),
        ("Is there a fight?", ["video.num_frames=2"], {"crop", "time"}),
    ],
)
def test_augmentation_is_what_the_labels_survive_or_the_user_asks_for(written, question, given, changes):
    assert written(*given, question=question)[0].video.augment.changes == changes


def test_the_users_settings_win_and_the_others_are_still_chosen(written):
    config, said = written(
        "train.epochs=null", "train.steps=7", "video.num_frames=2", "model.lora.rank=4", "train.warmup=2"
    )
    assert (config.train.steps, config.video.num_frames, config.model.lora.rank) == (7, 2, 4)
    assert config.train.warmup == 2 and config.model.lora.tower and "It takes" not in said


@pytest.mark.parametrize(("script", "gib"), [("echo 81920; echo 12288", 12), ("exit 9", None), ("echo [N/A]", None)])
def test_the_smallest_card_counts(written, tmp_path, monkeypatch, script, gib):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    said = written()[1]
    assert gpu_gib() == gib and f"GPU of {gib or 24} GiB" in said and ("--cpu" in said) == (gib is None)


@pytest.mark.parametrize(
    ("given", "adapts", "tower", "connector"),
    [
        (["train.lr.tower=3e-4"], True, 3e-4, 1e-4),
        (["train.lr.connector=1e-3"], True, 1e-4, 1e-3),
        (["train.lr.connector=null"], True, 1e-4, None),
        (["model.lora={rank: 4}"], True, 1e-4, 1e-4),
        (["model.lora.tower=true", "--gpu-memory=8"], True, 1e-4, 1e-4),
        (["model.lora.tower=true", "train.lr={llm: 1e-4}"], True, 1e-4, None),
        (["model.lora.tower=false", "train.lr.tower=1e-5"], False, 1e-5, None),
        (["train.lr={llm: 1e-4, tower: 1e-5}"], False, 1e-5, None),
    ],
)
def test_what_the_user_leaves_open_of_the_parts_is_filled_in(written, given, adapts, tower, connector):
    config, said = written(*given)
    assert (config.model.lora.tower, config.train.lr.tower, config.train.lr.connector) == (adapts, tower, connector)
    assert ("trains in full" in said) != adapts


def test_a_rate_of_frames_takes_the_place_of_the_recipes_number(written):
    video = written("video.fps=2")[0].video
    assert (video.fps, video.num_frames) == (2, None)


@pytest.mark.parametrize(
    ("later", "warns"),
    [
        (["model.lora.tower=false"], True),
        (["model.lora=null"], True),
        (["model.lora=null", "train.lr.tower=1e-6"], False),
    ],
)
def test_the_whole_tower_does_not_silently_get_its_adapters_rate(written, tmp_path, caplog, later, warns):
    written()
    load_config(tmp_path / "run.yaml", later)
    assert ("the whole tower now trains at their rate of 0.0001" in caplog.text) == warns


@pytest.mark.parametrize("where", ["--cpu", "--gpu-memory=24"])
def test_an_audio_towers_connector_gets_a_rate(written, where):
    config, said = written(where, "model.audio_tower=openai/whisper-tiny", audio="a.wav")
    assert config.train.lr.connector == 1e-4 and "sound files" not in said


def test_sound_files_need_a_model_that_hears(written):
    assert "The data has sound files" in written(audio="a.wav")[1]


def test_the_steps_are_those_of_training(written):
    assert "25 epochs, which are 88 steps" in written(records=14)[1]
