"""Runs with towers that see motion, alone and joined with others."""

import functools

import pytest

import vidllm
from support.data import ROWS, source
from support.faults import stopping_after
from support.runs import LORA, OFFLOAD, assert_same_run, exhaustive

CLIPS = "model.connector={type: perceiver, tokens: 2, clip_frames: 2}"
ALL_PARTS = "train.lr={connector: 1e-2, llm: 3e-3, tower: 1e-3}"


@pytest.mark.parametrize(
    ("towers", "settings"),
    [
        (["siglip", "vjepa2"], [CLIPS, ALL_PARTS]),
        *exhaustive(
            (["vjepa2"], [ALL_PARTS, "video.timestamps=true"]),
            (["videomae"], []),
            (["videomae", "dinov3", "vjepa2"], [LORA, "model.lora.tower=true", ALL_PARTS]),
            (["siglip2", "open_clip"], []),
        ),
    ],
)
def test_ranks_splits_chunks_and_a_stop_change_nothing_and_it_exports(
    train, configure, model, data, tmp_path, towers, settings
):
    names = ", ".join(f"'{'open_clip:' * (name == 'open_clip')}{model(name)}'" for name in towers)
    evaluated = source(tmp_path, ROWS, data, "eval"), "eval.max_new_tokens=0"
    settings = f"model.tower=[{names}]", *settings, *evaluated, "video.fps=2", "video.max_frames=16", "train.steps=3"
    plain = train(1, configure(*settings, "video.chunk_frames=64", "train.kernels=plain"))
    config = configure(*settings, *OFFLOAD, f"data.cache={tmp_path / 'cache'}")
    train(2, config, functools.partial(stopping_after, 1))
    metrics = train(2, configure(*settings, "train.sequence_parallel=2", f"output_dir={config.output_dir}"))
    assert_same_run(metrics, plain)
    assert vidllm.export_model(config.output_dir, tmp_path / "out") == "bundle"
    assert vidllm.evaluate(tmp_path / "out", config)["eval_loss"] == pytest.approx(plain[-1]["eval_loss"], rel=1e-3)
    later = configure(*settings, f"model.init_from={config.output_dir}", "train.steps=1")
    assert train(1, later)[0]["loss"] < plain[0]["loss"]


def test_a_pair_of_frames_is_one_frame_group(train, configure, model, data, tmp_path):
    config = configure(f"model.tower={model('vjepa2')}", source(tmp_path, ROWS[:1], data), "train.batch_size=1")
    step = train(1, config)[0]
    assert (step["frames"], step["visual_tokens"]) == (8, 4 * 4 + 1)


def test_another_number_of_towers_is_refused_on_resuming(train, configure, model):
    train(1, config := configure("train.steps=1"))
    with pytest.raises(vidllm.VidllmError, match=r"model\.tower names 2, but the checkpoint has 1 tower"):
        train(1, configure(f"model.tower=[{model('siglip')}, {model('clip')}]", f"output_dir={config.output_dir}"))
