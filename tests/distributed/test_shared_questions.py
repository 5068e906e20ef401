"""Questions that share their video give the losses and gradients of the separate records."""

import functools
from unittest import mock

import pytest

import vidllm
from support import ranks as ranks_module
from support.data import llava_row, source
from support.families import some
from support.faults import prefetching, stopping_after
from support.questions import QUESTIONS, SEPARATE, SHARED
from support.reference import Reference
from support.runs import LORA, OFFLOAD, assert_same_run, exhaustive, read_lines
from support.stock import Stock
from vidllm.errors import VidllmError
from vidllm.types import count_frames
from vidllm.vision.streaming import StreamingEncoder

pytestmark = pytest.mark.nccl

TOWER = "train.lr={connector: 1e-2, llm: 3e-3, tower: 1e-3}"
FRAMES = 8 + 3 + 1 + 8 + 1  # The fourth question on the longest video makes a sample of its own.


@pytest.fixture(scope="module")
def questions(tmp_path_factory, data):
    return source(tmp_path_factory.mktemp("questions"), QUESTIONS, data), "train.steps=2"


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        pytest.param(2, (), marks=pytest.mark.smoke),
        (3, (*OFFLOAD, "train.max_tokens=40", "train.recompute=true", "train.tile_tokens=7")),
        (1, (LORA, "video.timestamps=true", "train.offload_activations=true")),
        (2, (TOWER, "train.kernels=plain")),
        *exhaustive((2, (TOWER, "zero.stage=1")), (2, ("model.connector={type: perceiver, clip_frames: 2}",))),
    ],
)
@pytest.mark.one_case
def test_shared_questions_train_as_separate_records_in_plain_torch(train, configure, questions, count, settings):
    metrics = train(count, configure(*questions, *SHARED, *settings))
    assert_same_run(metrics, Reference(configure(*questions, SEPARATE, *settings)).train())
    assert [(row["samples"], row["records"]) for row in metrics] == [(7, len(QUESTIONS))] * 2
    assert metrics[0]["frames"] == FRAMES or "perceiver" in str(settings)


@pytest.mark.parametrize("name", some("qwen3_vl", "qwen3_5"))
@pytest.mark.one_case
def test_every_family_gives_the_stock_losses(ranks, released, model, data, tmp_path, name):
    settings = source(tmp_path, QUESTIONS, data), "train.steps=1", "train.recompute=true"
    shared, separate = released(name, *settings, *SHARED), released(name, *settings, SEPARATE)
    said = ranks(2).run(ranks_module.train, shared)[0]
    ranks(2).run(ranks_module.train, separate)
    [ours], [apart] = (read_lines(config.output_dir / "metrics.jsonl") for config in (shared, separate))
    assert_same_run([ours], Stock(model(name)).train(separate))
    assert ours["frames"] < 0.6 * apart["frames"] and ours["labelled_tokens"] == apart["labelled_tokens"]
    assert ours["tokens"] < 0.8 * apart["tokens"] and said.count("their text before the video differs") == 1


def test_a_sliding_window_follows_each_question(train, configure, model, questions):
    settings = *questions, f"model.llm={model('mistral')}"
    assert_same_run(train(1, configure(*settings, *SHARED)), Reference(configure(*settings, SEPARATE)).train())


def test_the_routers_loss_is_that_of_each_record(train, configure, model, questions):
    settings = *questions, f"model.llm={model('mixtral')}", "train.router_aux_loss=0.5"
    assert_same_run(train(2, configure(*settings, *SHARED)), Reference(configure(*settings, SEPARATE)).train())


def test_a_connector_that_reads_the_question_shares_the_tower(ranks, configure, model, questions):
    settings = *questions, f"model.connector={{type: llama_vid, bert: {model('bert')}, queries: 3}}"
    said = ranks(2).run(ranks_module.train, config := configure(*settings, *SHARED))[0]
    metrics = read_lines(config.output_dir / "metrics.jsonl")
    assert_same_run(metrics, Reference(configure(*settings, SEPARATE)).train())
    assert metrics[0]["frames"] == FRAMES and "not the LLM's pass: the connector reads the question" in said


@pytest.mark.parametrize(("name", "limit"), [(None, 85), ("qwen3_vl", 120)])
def test_each_record_loses_the_frames_that_it_would_alone(train, configure, released, data, tmp_path, name, limit):
    rows = [llava_row(n, "9s.mp4", "<video>\nwhy?", "a ball is a ball. " * n) for n in (1, 1, 2, 4, 6)]
    settings = source(tmp_path, rows, data), "train.steps=2", f"data.max_sample_tokens={limit}"
    build = functools.partial(released, name) if name else configure
    shared = train(1, build(*settings, "data.questions_per_video=8", "train.batch_size=1"))
    assert_same_run(shared, apart := train(1, build(*settings, "train.batch_size=5")))
    assert shared[0]["records"] == 5 and shared[0]["frames"] < apart[0]["frames"]


def test_a_bad_record_costs_itself_and_a_bad_video_its_questions(train, configure, data, tmp_path):
    bad = [llava_row("reserved", "9s.mp4", "<video>\n\ufdd0", "red"), *[llava_row("gone", "gone.mp4", "why?", "a")] * 2]
    settings = "train.steps=1", "data.questions_per_video=8", "data.max_skipped=0.3"
    config = configure(source(tmp_path, [*QUESTIONS, *bad], data), *settings, "train.batch_size=7")
    [metrics] = train(2, config)
    assert (metrics["samples"], metrics["records"], metrics["skipped"]) == (6, len(QUESTIONS), 3)
    assert sorted(line["id"] for line in read_lines(config.output_dir / "skipped.jsonl")) == [
        "gone",
        "gone",
        "reserved",
    ]
    with pytest.raises(VidllmError, match="3 of about 15 records were dropped"):
        train(
            2,
            configure(
                source(tmp_path, [*QUESTIONS, *bad], data), *settings, "train.batch_size=7", "data.max_skipped=0.1"
            ),
        )
    assert_same_run(
        [metrics], Reference(configure(source(tmp_path, QUESTIONS, data), SEPARATE, "train.steps=1")).train()
    )


@pytest.mark.exhaustive
def test_a_shuffled_run_resumes_on_other_ranks_and_has_each_record_once_an_epoch(train, configure, questions, tmp_path):
    settings = questions[0], SHARED[0], "data.shuffle=true", "train.steps=null", "train.epochs=2", "train.batch_size=2"
    unbroken = train(1, configure(*settings))
    assert len(unbroken) == 7 and sum(row["records"] for row in unbroken) == 2 * len(QUESTIONS)
    train(3, config := configure(*settings), functools.partial(stopping_after, 3))
    with pytest.raises(VidllmError, match="questions_per_video was 3 and is now 2"):
        train(1, configure(*settings, f"output_dir={config.output_dir}", "data.questions_per_video=2"))
    assert_same_run(train(2, config), unbroken)


@pytest.mark.parametrize("kernels", ["fast", "plain"])
@pytest.mark.one_case
def test_the_cache_and_encoding_ahead_serve_groups(train, configure, questions, tmp_path, kernels):
    settings = *questions, *SHARED, f"train.kernels={kernels}"
    config = configure(*settings, f"data.cache={tmp_path / 'cache'}")
    first = train(1, config, functools.partial(prefetching, 100, tmp_path / "ahead"))
    again = train(1, configure(*settings, f"data.cache={tmp_path / 'cache'}"))
    assert (tmp_path / "ahead").read_text().split()[0] == str(FRAMES) and again[0]["cached_frames"] == FRAMES
    for metrics in (first, again):
        assert_same_run(metrics, Reference(configure(*questions, SEPARATE)).train())


def test_evaluation_and_chat_encode_each_video_once(train, configure, data, tmp_path):
    config = configure(
        "train.steps=1", source(tmp_path, QUESTIONS, data, "eval"), "eval={batch_size: 2, max_new_tokens: 3}"
    )
    train(2, config)
    (plain := Reference(config)).train()
    encode, frames = StreamingEncoder.encode_each, []
    with mock.patch.object(
        StreamingEncoder, "encode_each", lambda own, v: frames.append(count_frames(v)) or encode(own, v)
    ):
        evaluation = vidllm.evaluate(config.output_dir, config)
        assert sum(frames) == 8 + 3 + 1 + 1
        frames.clear()
        rows = [row for row in QUESTIONS if row["id"] in ("a1", "b2", "a3", "b3", "a4")]
        asked = [data / row["video"] for row in rows], [row["conversations"][0]["value"] for row in rows]
        assert vidllm.load(config.output_dir, "cpu").chat_batch(*asked, 3, 2) == [
            plain.answer(r, data, 3) for r in rows
        ]
        assert sum(frames) == 8 + 3
    for lines in (evaluation.predictions, read_lines(config.output_dir / "eval" / "step-1.jsonl")):
        assert [(line["id"], line["prediction"]) for line in lines] == [
            (r["id"], plain.answer(r, data, 3)) for r in QUESTIONS
        ]
        assert [line["loss"] for line in lines] == pytest.approx(
            [plain.loss([r], data).item() for r in QUESTIONS], rel=1e-3
        )
