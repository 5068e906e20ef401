"""Distillation on real ranks, against TRL's loss on the stock models."""

import contextlib
import shutil
from functools import partial
from unittest import mock

import pytest
import torch

from support.data import ROWS, source, write_classes
from support.families import make_released, some
from support.faults import stopping_after
from support.rollouts import DistillOracle, distill, favouring, marks_of, rollouts_of
from support.runs import LORA, OFFLOAD, WHOLE, assert_same_run, exhaustive
from support.templates import MAY_THINK
from vidllm.errors import VidllmError
from vidllm.families.loading import open_model

pytestmark = pytest.mark.nccl
STEPS = "train.steps=2", "train.batch_size=4", "log.rollouts_every=1"
FULL = "train.lr={connector: 3e-3, llm: 3e-3}"
ADAPTERS = LORA, "train.lr={llm: 1e-2}"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, model):
    """Return a model of the same family and tokenizer, with more layers, more spare rows and other weights."""
    root = tmp_path_factory.mktemp("teachers")

    def widen(config):
        config.text_config.intermediate_size += 8
        config.text_config.vocab_size += 8
        if "vocab_size" in vars(config):
            config.vocab_size += 8

    def make(name):
        return root / name if (root / name).exists() else make_released(name, root / name, widen, seed=1)

    return make


@pytest.mark.parametrize(
    ("count", "objective", "settings"),
    [
        (2, {}, (FULL,)),
        (2, {"on_policy": 0, "beta": 0, "temperature": 2}, (*ADAPTERS, WHOLE, "train.sequence_parallel=2")),
        *exhaustive(
            (3, {"on_policy": 1, "beta": 1}, (*ADAPTERS, *OFFLOAD, "train.max_tokens=30", "train.tile_tokens=3")),
            (2, {"beta": 0.2}, ("train.lr={connector: 3e-3, llm: 3e-3, tower: 1e-3}", "train.kernels=plain")),
            (4, {"temperature": 0.7}, (FULL, "train.sequence_parallel=2", "train.tile_tokens=3")),
        ),
    ],
)
def test_steps_follow_trls_loss(train, released, model, teacher, data, tmp_path, count, objective, settings):
    objective = distill(teacher("qwen3_vl"), teacher_video={"max_frames": 4}, **objective)
    config = released("qwen3_vl", source(tmp_path, ROWS, data), *STEPS, objective, *settings)
    metrics = train(count, config, partial(favouring, marks_of(model("qwen3_vl"))))
    sampled = sum(len(rollouts_of(config, step)) for step in (1, 2))
    assert sampled in {0: [0], 1: [8]}.get(config.train.objective.on_policy, range(1, 8))
    DistillOracle(config, max_frames=4).assert_same(metrics)


@pytest.mark.parametrize("name", some("smolvlm"))
def test_every_family_on_records_with_and_without_answers(train, released, teacher, data, tmp_path, name):
    rows = [row | {"conversations": row["conversations"][: -1 if n % 2 else None]} for n, row in enumerate(ROWS)]
    config = released(name, source(tmp_path, rows, data), *STEPS, distill(teacher(name), on_policy=0.01), FULL)
    metrics = train(2, config)
    assert [*rollouts_of(config, 1), *rollouts_of(config, 2)] == [row["id"] for row in rows[1::2]]
    DistillOracle(config).assert_same(metrics)


@contextlib.contextmanager
def with_few_logits_at_a_time():
    real = torch.nn.Linear.forward

    def forward(linear, inputs):
        assert linear.out_features < 200 or inputs[..., 0].numel() <= 3, "A head gets more than a tile."
        return real(linear, inputs)

    with (
        mock.patch.object(torch.nn.Linear, "forward", forward),
        mock.patch("vidllm.model.ops.losses._SCORED_LOGITS", 1),
    ):
        yield


def test_neither_model_makes_all_its_logits_at_once(train, released, teacher):
    settings = *STEPS, distill(teacher("qwen3_vl"), on_policy=0), FULL
    in_tiles = train(1, released("qwen3_vl", *settings, "train.tile_tokens=3"), with_few_logits_at_a_time)
    assert_same_run(in_tiles, train(1, released("qwen3_vl", *settings)))
    assert in_tiles[0]["labelled_tokens"] > 30


def test_a_run_teaches_from_unlabelled_clips_and_must_stay_the_same(train, configure, model, tmp_path):
    """The teacher is a composed model with another LLM, tower and connector."""
    other = f"model={{llm: {model('qwen2')}, tower: {model('clip')}, connector: {{type: perceiver}}}}"
    train(1, taught := configure(other, "train.steps=1", "video.max_frames=4"))
    clips = write_classes(tmp_path, {"clips": 4}) / "clips"
    settings = f"data.train=[{{path: {clips}, question: 'why?'}}]", distill(taught.output_dir), "train.steps=6"
    expected = train(1, configure(*settings))
    assert expected[-1]["loss"] < 0.9 * expected[0]["loss"]
    settings = *settings, f"output_dir={tmp_path / 'run'}"
    train(2, configure(*settings), partial(stopping_after, 3))
    train(1, another := configure(other, "train.steps=1", "video.max_frames=4", "seed=1"))
    with pytest.raises(VidllmError, match="is not the model that taught"):
        train(1, configure(*settings, distill(another.output_dir)))
    moved = taught.output_dir.rename(tmp_path / "moved")
    assert_same_run(train(3, configure(*settings, distill(moved))), expected, 2e-3)
    assert [task.prompt for task in open_model(tmp_path / "run").tasks] == ["<video>\nwhy?"]


def test_another_tokenizer_is_refused_before_any_weights_load(train, released, model, tmp_path):
    for name in ("qwen3_vl", "smolvlm"):
        shutil.copytree(model(name), tmp_path / name)
        for weights in (tmp_path / name).glob("*.safetensors"):
            weights.write_bytes(b"no weights")
    config = released("qwen3_vl", f"model.init_from={tmp_path / 'qwen3_vl'}", distill(tmp_path / "smolvlm"))
    with pytest.raises(VidllmError, match="teacher: the tokenizers differ"):
        train(2, config)


def test_the_teacher_thinks_when_the_student_does(train, released, model, tmp_path):
    thinker = shutil.copytree(model("qwen3_vl"), tmp_path / "thinker")
    (thinker / "chat_template.jinja").write_text(MAY_THINK)
    settings = f"model.init_from={thinker}", "model.chat_template_kwargs={enable_thinking: true}", "train.steps=1"
    [metrics] = train(1, released("qwen3_vl", *settings, distill(thinker, on_policy=1)))
    assert abs(metrics["loss"]) < 1e-6
    with pytest.raises(VidllmError, match="only the student's prompt opens a reasoning"):
        train(1, released("qwen3_vl", *settings, distill(model("qwen3_vl"), on_policy=1)))
