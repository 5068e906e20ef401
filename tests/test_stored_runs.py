"""What each released format left on users' disks still opens, and gives the losses that it gave then."""

import json
import shutil
from functools import partial

import pytest

import vidllm
from support import ranks as ranks_module
from support.faults import stopping_after, with_another_parser
from support.formats import FOLDER, starting_from, unpack
from support.runs import assert_same_run, exhaustive, read_lines
from vidllm.artifacts.manifest import FORMAT
from vidllm.config.loading import load_config
from vidllm.errors import VidllmError

# The runs in format-1-misread.zip, each with what its resume must say. The release of format 1 stopped them at step 2.
# `blind` has its videos in an unread field. `misread` adds every kind of file and record that is read differently now.
RUNS = {"blind": "names a media file", "misread": "goes on with the samples that it began with"}


@pytest.fixture(params=[1, 2, 3], ids="format-{}".format)
def released(request, tmp_path):
    return unpack(f"format-{request.param}", tmp_path)


@pytest.mark.parametrize(
    ("run", "count"), [("full", 2), ("full", 1), pytest.param("lora", 2, marks=pytest.mark.smoke), ("connector", 1)]
)
def test_a_run_continues_from_its_config_checkpoint_and_shards(train, released, tmp_path, run, count):
    assert (tmp_path / run / "checkpoint-2").is_dir()
    before = (tmp_path / run / "metrics.jsonl").read_text()
    assert_same_run(train(count, load_config(tmp_path / run / "config.yaml")), released[run])
    assert (tmp_path / run / "metrics.jsonl").read_text().startswith(before)


@pytest.mark.parametrize("run", RUNS)
def test_a_run_whose_records_are_now_refused_or_read_differently_continues(ranks, tmp_path, run):
    shutil.unpack_archive(FOLDER / "format-1-misread.zip", tmp_path)
    about, file = json.loads((tmp_path / "about.json").read_text()), tmp_path / run / "config.yaml"
    file.write_text(file.read_text().replace(about["root"], str(tmp_path)))
    config = load_config(file)
    for patch in (partial(stopping_after, 3), None):  # The second job starts from a checkpoint of this release.
        [told] = ranks(1).run(ranks_module.train, config, patch)
        assert RUNS[run] in told
    assert_same_run(read_lines(tmp_path / run / "metrics.jsonl"), about["losses"][run])
    with pytest.raises(VidllmError, match=r"names a media file|duplicate key"):
        ranks(1).run(ranks_module.train, load_config(file, [f"output_dir={tmp_path / 'new'}"]))
    (tmp_path / "data/blind.jsonl").write_text(json.dumps({"q": "why", "a": "blue"}))
    with pytest.raises(VidllmError):
        ranks(1).run(ranks_module.train, load_config(file, ["train.steps=5"]))


@pytest.mark.parametrize("export", ["stock", "bundle", "adapter"])
def test_an_export_opens_whole(train, released, tmp_path, export):
    assert_same_run(train(1, starting_from(tmp_path, export, tmp_path / "new")), released[export])


@pytest.mark.parametrize("released", [2, 3], ids="format-{}".format, indirect=True)
def test_a_released_familys_run_continues_and_its_exports_open(train, released, tmp_path):
    assert_same_run(train(1, load_config(tmp_path / "family/config.yaml")), released["family"])
    for export in ("family-merged", "family-adapter"):
        assert_same_run(train(1, starting_from(tmp_path, export, tmp_path / f"new-{export}")), released[export])


@pytest.fixture(params=[2, 3, *exhaustive(4, FORMAT)], ids="format-{}".format)
def features(request, tmp_path):
    return unpack(f"format-{request.param}-features", tmp_path)


@pytest.mark.parametrize("run", ["dpo", "qlora", "anyres", "questions", "clips", "packed", "unusual", "later"])
def test_a_run_of_each_feature_continues_from_its_users_config(train, features, tmp_path, run):
    config = load_config(tmp_path / f"{run}.yaml")
    if run == "later":  # Its start has moved, and so has the model that its start refers to.
        config = load_config(tmp_path / "later.yaml", [f"model.llm={tmp_path / 'qwen2_5_vl'}"])
    train(1, config, partial(stopping_after, 3))  # The second job starts from a checkpoint of this release.
    assert_same_run(train(1, config), features[run])


def test_a_run_whose_sources_have_their_own_settings_continues_from_its_index(train, tmp_path):
    losses = unpack("format-4-features", tmp_path)
    assert_same_run(train(1, load_config(tmp_path / "mixed.yaml"), with_another_parser), losses["mixed"])


@pytest.mark.parametrize("run", ["grpo", "distill"])
def test_a_run_that_samples_answers_goes_on_with_the_same_ones(train, tmp_path, run):
    losses = unpack("format-4-features", tmp_path)
    assert_same_run(train(1, load_config(tmp_path / f"{run}.yaml")), losses[run])


@pytest.mark.parametrize("run", ["hearing", *exhaustive("omni", "gemma", "towers")])
def test_a_run_with_sound_or_several_towers_continues(train, tmp_path, run):
    losses = unpack("format-5-features", tmp_path)
    assert_same_run(train(1, load_config(tmp_path / f"{run}.yaml")), losses[run])


@pytest.mark.exhaustive
def test_an_export_hears_what_it_heard(tmp_path):
    losses = unpack("format-5-features", tmp_path)
    for export in ("hearing-merged", "omni-adapter"):
        loss = vidllm.evaluate(tmp_path / export, tmp_path / "new.yaml")["eval_loss"]
        assert loss == pytest.approx(losses[export], rel=1e-4)


def test_a_new_run_takes_the_frames_of_stored_shards(train, features, tmp_path):
    config = load_config(tmp_path / "packed.yaml", [f"output_dir={tmp_path / 'new'}", "data.holdout=null"])
    assert [(row["samples"], row["skipped"]) for row in train(1, config)] == [(3, 0)] * 4


def test_an_export_of_each_feature_sees_what_it_saw(features, tmp_path):
    for export in ("qlora-merged", "anyres-merged", "clips-merged"):
        loss = vidllm.evaluate(tmp_path / export, tmp_path / "new.yaml")["eval_loss"]
        assert loss == pytest.approx(features[export], rel=1e-4)
