"""Models that hear by `model.audio_tower`, on real ranks, against plain torch with transformers' Whisper."""

import functools
import shutil

import pytest

import vidllm
from support.data import HEARD_ROWS, QUESTION, source
from support.families import some
from support.faults import stopping_after
from support.questions import DPO, PAIRS, QUESTIONS, SEPARATE, SHARED, plain_dpo
from support.reference import Reference
from support.rollouts import PLUGIN, distill, grpo, rollouts_of
from support.runs import LORA, OFFLOAD, WHOLE, assert_same_run, exhaustive, read_lines

pytestmark = pytest.mark.nccl
ALL_PARTS = "train.lr={connector: 1e-2, llm: 3e-3, tower: 1e-3}"


@pytest.fixture(scope="module")
def hearing(model, data, tmp_path_factory):
    """The settings for a model that hears, and for rows of every kind."""
    return f"model.audio_tower={model('whisper')}", source(tmp_path_factory.mktemp("heard"), HEARD_ROWS, data)


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (2, OFFLOAD),
        (2, ("train.sequence_parallel=2", ALL_PARTS, "video.timestamps=true")),
        *exhaustive(
            (3, ("zero.stage=2", "video.sound=false")),
            (2, ("zero.stage=2", "train.max_tokens=30")),
            (2, ("zero.stage=1", "model.connector={type: llama_vid, bert: BERT}")),
            (2, (LORA, WHOLE, "video.max_frames=2")),
            (1, ("train.kernels=plain", "train.lr={connector: 1e-2}")),
        ),
    ],
)
def test_sound_silence_and_text_in_one_batch_train_as_in_plain_torch(train, configure, hearing, model, count, settings):
    config = configure(*hearing, *(setting.replace("BERT", model("bert")) for setting in settings))
    assert_same_run(metrics := train(count, config), Reference(config).train())
    assert [row["sound_tokens"] for row in metrics[:3]] == [26, 0 if config.video.sound is False else 90, 0]


def test_it_resumes_from_the_cache_and_exports_a_bundle_that_needs_nothing_else(
    train, configure, hearing, model, data, tmp_path
):
    whisper = shutil.copytree(model("whisper"), tmp_path / "whisper")
    settings = *hearing, source(tmp_path, HEARD_ROWS, data, "eval"), f"data.cache={tmp_path / 'cache'}"
    settings += "eval.max_new_tokens=3", f"model.audio_tower={whisper}"
    train(2, config := configure(*settings), functools.partial(stopping_after, 2))
    moved = shutil.move(whisper, tmp_path / "moved")
    metrics = train(1, configure(*settings, f"model.audio_tower={moved}", f"output_dir={config.output_dir}"))
    reference = Reference(configure(*hearing))
    assert_same_run(metrics, reference.train())
    answers = [reference.answer(row, data, 3) for row in HEARD_ROWS]
    assert [line["prediction"] for line in read_lines(config.output_dir / "eval" / "step-4.jsonl")] == answers

    out = tmp_path / "out"
    assert vidllm.export_model(config.output_dir, out) == "bundle"
    shutil.rmtree(moved)
    loss = vidllm.evaluate(out, configure(source(tmp_path, HEARD_ROWS, data, "eval")))["eval_loss"]
    assert loss == pytest.approx(reference.loss(HEARD_ROWS, data).item(), rel=1e-3)
    deaf = vidllm.evaluate(out, configure(source(tmp_path, HEARD_ROWS, data, "eval"), "video.sound=false"))
    assert deaf["eval_loss"] != pytest.approx(loss, rel=1e-3)
    chat = vidllm.load(out, "cpu")
    assert chat.chat(data / "tune.wav", "what is it?", 3) == answers[0]
    assert chat.chat(data / "9s.mp4", QUESTION, 3) == answers[3]
    vidllm.predict(out, data / "tune.wav", tmp_path / "one.jsonl", prompt="what is it?", max_new_tokens=3)
    assert read_lines(tmp_path / "one.jsonl")[0]["prediction"] == answers[0]
    vidllm.predict(out, data / "9s.mp4", tmp_path / "all.jsonl", prompt=QUESTION, max_new_tokens=3, window=3)
    alone = [chat.chat(data / "9s.mp4", QUESTION, 3, start=start, end=start + 3) for start in (0, 3, 6)]
    assert [line["prediction"] for line in read_lines(tmp_path / "all.jsonl")] == alone


@pytest.mark.parametrize("name", some("qwen3_vl", among=["qwen2_5_vl", "qwen3_5", "glm4v", "internvl", "smolvlm"]))
def test_a_pretrained_model_learns_to_hear_and_exports_as_a_bundle(train, released, hearing, data, tmp_path, name):
    settings = *hearing, source(tmp_path, HEARD_ROWS, data, "eval"), "eval.max_new_tokens=2", LORA
    plain = train(1, released(name, *settings, "train.kernels=plain"))
    assert_same_run(metrics := train(2, config := released(name, *settings, *OFFLOAD)), plain)
    assert metrics[1]["sound_tokens"] == 90
    for adapter in (False, True):
        assert vidllm.export_model(config.output_dir, tmp_path / str(adapter), adapter) == "bundle"
        assert vidllm.evaluate(tmp_path / str(adapter), config)["eval_loss"] == pytest.approx(
            plain[-1]["eval_loss"], rel=1e-3
        )
    later = released(name, hearing[1], f"model.init_from={tmp_path / 'False'}", "train.steps=1", "train.batch_size=8")
    assert train(1, later)[0]["loss"] == pytest.approx(plain[-1]["eval_loss"], rel=1e-3)


def test_questions_on_one_video_share_its_sound(train, configure, hearing, data, tmp_path):
    settings = hearing[0], source(tmp_path, QUESTIONS, data), "train.steps=2"
    metrics = train(2, configure(*settings, *SHARED))
    assert_same_run(metrics, Reference(configure(*settings, SEPARATE)).train())
    assert metrics[0]["sound_tokens"] == 2 * 90 + 2 * 30  # Each of the two videos is in two sequences.


def test_preferences_are_those_of_plain_torch(train, configure, hearing, data, tmp_path):
    config = configure(hearing[0], source(tmp_path, PAIRS, data), *DPO, "train.steps=2")
    assert_same_run(train(2, config), plain_dpo(config).train())


@pytest.mark.exhaustive
def test_rewards_and_a_teacher_hear_too(train, configure, hearing, tmp_path):
    steps = PLUGIN, "train.steps=2", "train.batch_size=4", "log.rollouts_every=1"
    train(1, teacher := configure(*hearing, "train.steps=1"))
    for objective in (grpo(rewards={"scrambled": 1}), distill(teacher.output_dir, on_policy=1)):
        plain = train(1, configure(*hearing, *steps, objective, "train.kernels=plain"))
        metrics = train(2, config := configure(*hearing, *steps, objective, *OFFLOAD))
        assert [row["grad_norm"] for row in metrics] == pytest.approx([row["grad_norm"] for row in plain], rel=1e-3)
        assert rollouts_of(config, 1) and plain[0]["grad_norm"] > 0


def test_hearing_is_added_to_a_trained_model_only_by_a_new_run_that_trains_it(train, configure, hearing, data):
    train(1, first := configure("train.steps=1"))
    with pytest.raises(vidllm.VidllmError, match=r"model\.audio_tower is set, but the checkpoint has none"):
        train(1, configure(hearing[0], f"output_dir={first.output_dir}"))
    start = f"model.init_from={first.output_dir}"
    with pytest.raises(vidllm.VidllmError, match="would keep its random weights"):
        train(1, configure(*hearing, start, "train.lr={llm: 1e-3}"))
    assert train(1, configure(*hearing, start, "train.steps=1"))[0]["sound_tokens"] == 26
