"""What is on users' disks does not depend on the names and fields of today's classes."""

import dataclasses
import io

import numpy as np
import pytest
from pydantic import create_model

from vidllm.config import Config, LoraConfig, ModelConfig, TrainConfig, changes
from vidllm.config.changes import forbidden_changes, recorded_config
from vidllm.data.media import frame_archive
from vidllm.data.media.planning import Sampling
from vidllm.errors import VidllmError
from vidllm.types import Media, Resize


def test_frame_archives_outlive_a_new_field_of_resize(monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 3), np.uint8)
    archive = frame_archive.write(frames, np.zeros(1), 0, frame_archive.describe(Sampling(), Resize(4, 4)))
    later = dataclasses.make_dataclass("Resize", [("max_pixels", int, 0)], bases=(Resize,), frozen=True)
    monkeypatch.setattr(frame_archive, "Resize", later)
    info = frame_archive.probe(io.BytesIO(archive))
    frame_archive.require_enough(info, Sampling(), later(4, 4))
    assert np.array_equal(
        frame_archive.decode(io.BytesIO(archive), info.plan_image(Media("image", ()), later(4, 4))), frames
    )
    with pytest.raises(VidllmError, match="Pack them again"):
        frame_archive.require_enough(info, Sampling(), later(4, 4, max_pixels=9))


def test_frame_archives_record_every_setting():
    settings = Sampling(2, 3, 4, True), Resize(1, 2, "longest", 3, 4, 5, True)
    assert all(getattr(own, field.name) != field.default for own in settings for field in dataclasses.fields(own))
    assert frame_archive.describe(*settings) == {"sampling": vars(settings[0]), "resize": vars(settings[1])}


def test_a_new_setting_has_its_default_in_an_old_run_and_is_fixed(monkeypatch):
    saved = Config(model={"lora": {}}).model_dump(mode="json")
    lora = create_model("Lora", __base__=LoraConfig, on_tower=(bool, False))
    model = create_model("Model", __base__=ModelConfig, lora=(lora | None, None))
    train = create_model("Train", __base__=TrainConfig, noise=(float, 0.5))
    later = create_model("Config", __base__=Config, model=(model, model()), train=(train, train()))
    monkeypatch.setattr(changes, "Config", later)
    assert forbidden_changes(recorded_config(saved), later(model={"lora": {}})) == []
    assert forbidden_changes(recorded_config(saved), later(model={"lora": {}}, train={"noise": 1, "timeout": 5})) == [
        "train.noise was 0.5 and is now 1.0"
    ]


def test_a_setting_that_may_change_is_not_checked_and_an_unknown_one_is_named():
    saved = Config().model_dump(mode="json")
    assert recorded_config(saved | {"log": {"wandb": "true"}}) == Config()
    with pytest.raises(VidllmError, match=r"train\.noise .* Upgrade vidllm"):
        recorded_config(saved | {"train": {"noise": 1}})
