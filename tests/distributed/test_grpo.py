"""GRPO on real ranks, against TRL's loss on the stock model."""

import contextlib
from functools import partial
from unittest import mock

import pytest

import vidllm
from support import ranks as ranks_module
from support.data import llava_row, source
from support.families import some
from support.faults import stopping_after
from support.rollouts import RECORDS, STEPS, GrpoOracle, favouring, grpo, marks_of, rollouts_of
from support.runs import LORA, OFFLOAD, WHOLE, exhaustive, read_lines
from vidllm.errors import VidllmError
from vidllm.report.page import write_report

pytestmark = pytest.mark.nccl
FULL = "train.lr={connector: 3e-3, llm: 3e-3}"
ADAPTERS = LORA, "train.lr={llm: 1e-2}"
TOWER = "train.lr={connector: 3e-3, llm: 3e-3, tower: 1e-3}"


@pytest.fixture(scope="module")
def records(tmp_path_factory, data):
    return source(tmp_path_factory.mktemp("records"), RECORDS, data), *STEPS


@pytest.fixture(scope="module")
def follows_trl(train, released, model, records):
    def check(count, name, *settings):
        marks = marks_of(model(name))
        metrics = train(count, config := released(name, *records, *settings), partial(favouring, marks))
        answers = [line for step in (1, 2) for group in rollouts_of(config, step).values() for line in group]
        assert {line["ended"] for line in answers} == {True, False}
        assert all(line["ended"] == (line["token_ids"][-1] == marks[0]) for line in answers)
        assert any(marks[1] in line["token_ids"][:-1] for line in answers)
        GrpoOracle(config).assert_same(metrics)
        return metrics

    return check


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (2, (grpo(), FULL)),
        (1, (grpo(loss="grpo", beta=0.3, updates=2, temperature=0.8), *ADAPTERS, WHOLE)),
        (2, (grpo(loss="gspo", beta=0.3, updates=2), TOWER, "train.sequence_parallel=2", "train.tile_tokens=4")),
        *exhaustive(
            (3, (grpo(loss="dr_grpo", updates=3, clip=[0.05, 0.1]), *ADAPTERS, *OFFLOAD, "train.max_tokens=30")),
            (2, (grpo(beta=0.3, temperature=1.4), *ADAPTERS, "train.recompute=true")),
            (2, (grpo(beta=0.3, temperature=1.4, updates=2), FULL, "train.kernels=plain")),
            (4, (grpo(temperature=0.8, beta=0.1), *ADAPTERS, "train.sequence_parallel=2", *OFFLOAD)),
            (2, (grpo(), "train.lr={connector: 3e-3}", WHOLE)),
        ),
    ],
)
def test_updates_follow_trls_loss(follows_trl, count, settings):
    metrics = follows_trl(count, "qwen3_vl", *settings)
    assert "updates" not in settings[0] or metrics[0]["clipped"] > 0


@pytest.mark.parametrize("name", some("qwen3_5"))
@pytest.mark.parametrize("settings", [(FULL, *OFFLOAD), *exhaustive(((*ADAPTERS, WHOLE),))], ids=["full", "lora"])
def test_every_family(follows_trl, name, settings):
    follows_trl(2, name, grpo(beta=0.2), *settings)


@pytest.mark.exhaustive
def test_weights_that_stay_sharded_and_features_on_the_host(train, released, records):
    metrics = train(2, config := released("qwen3_vl", *records, grpo(beta=0.2), *ADAPTERS), with_little_room)
    GrpoOracle(config).assert_same(metrics)


@contextlib.contextmanager
def with_little_room():
    with (
        mock.patch("vidllm.training.build.GATHERED_SHARE", 0),
        mock.patch("vidllm.objectives.base.HELD_SHARE", -1),
        mock.patch("vidllm.objectives.rollouts._MOST_ANSWERS", 3),
    ):
        yield


@contextlib.contextmanager
def counting(log):
    """Write a line for each video that is decoded, each input that is encoded, and each pass's tokens in training."""
    from vidllm.model.video_llm import VideoLLM
    from vidllm.pipeline.media_loader import MediaLoader
    from vidllm.vision.streaming import StreamingEncoder

    def noted(owner, name, lines):
        real = getattr(owner, name)

        def call(self, *arguments, **options):
            with log.open("a") as stream:
                stream.writelines(f"{line}\n" for line in lines(self, *arguments))
            return real(self, *arguments, **options)

        return mock.patch.object(owner, name, call)

    with (
        noted(MediaLoader, "_decode", lambda *_: ["decoded"]),
        noted(StreamingEncoder, "encode_each", lambda _, inputs: ["encoded"] * len(inputs)),
        noted(
            VideoLLM,
            "embed",
            lambda model, batch, _: [("sampled", "trained")[model.training]] * len(batch.visual_inputs),
        ),
    ):
        yield


def test_a_video_is_paid_for_once_and_equal_rewards_cost_no_pass(train, released, records, tmp_path):
    settings = *records, "train.steps=1", "train.batch_size=2", FULL
    [metrics] = train(
        1, config := released("qwen3_vl", *settings, grpo(group_size=8, updates=2)), partial(counting, tmp_path / "log")
    )
    assert (tmp_path / "log").read_text().split() == 2 * ["decoded"] + 2 * ["encoded"] + 2 * ["sampled"] + 2 * [
        "trained"
    ]
    [as_sft] = train(1, released("qwen3_vl", *settings))
    groups = rollouts_of(config, 1)
    assert metrics["labelled_tokens"] == sum(len(line["token_ids"]) for line in groups["long"])
    assert metrics["visual_tokens"] < as_sft["visual_tokens"] and metrics["frames"] == as_sft["frames"]
    assert (metrics["samples"], metrics["flat_groups"]) == (2, 0.5)
    assert metrics["reward"] == pytest.approx(sum(line["reward"] for lines in groups.values() for line in lines) / 16)
    assert metrics["letters_reward"] == pytest.approx(2 * metrics["reward"])
    assert metrics["cut_answers"] == sum(not line["ended"] for lines in groups.values() for line in lines) / 16


def test_each_long_prompt_runs_once_for_its_answers_also_without_media(train, configure, data, tmp_path):
    rows = [llava_row(n, "", f"{n} is a ball. " * 12, "red") | {"Scale": 1} for n in range(2)]
    settings = source(tmp_path, rows, data), *STEPS, "train.steps=1", "train.batch_size=2"
    [as_sft] = train(1, configure(*settings))
    limit = f"data.max_sample_tokens={as_sft['tokens'] // 2}"
    [metrics] = train(1, configure(*settings, grpo(group_size=8), limit))
    prompts = as_sft["tokens"] - as_sft["labelled_tokens"] - 2  # A line break follows each answer there.
    assert metrics["tokens"] == prompts + metrics["labelled_tokens"] + 2 * (8 - 1)


def test_steps_without_any_signal_have_no_gradient_and_say_so(ranks, configure, data, tmp_path):
    config = configure(
        source(tmp_path, [row | {"flat": True} for row in RECORDS], data), *STEPS, grpo(), "train.steps=4"
    )
    assert ranks(2).run(ranks_module.train, config)[0].count("there is nothing to learn from") == 1
    metrics = read_lines(config.output_dir / "metrics.jsonl")
    assert [(row["loss"], row["grad_norm"], row["tokens"], row["flat_groups"]) for row in metrics] == [(0, 0, 0, 1)] * 4


@pytest.mark.parametrize(
    "settings",
    [(grpo(beta=0.2, updates=2),), *exhaustive(((grpo(beta=0.2), LORA, "train.lr={llm: 1e-2, connector: null}"),))],
)
def test_a_run_goes_on_with_the_same_answers_on_other_ranks(train, configure, records, tmp_path, settings):
    settings = *records, "train.steps=4", "data.shuffle=true", *settings
    expected = train(1, unbroken := configure(*settings))
    train(3, configure(*settings, f"output_dir={tmp_path}"), partial(stopping_after, 2))
    (tmp_path / "rollouts/step-9.jsonl").write_text("Of a job that was killed.")
    metrics = train(2, config := configure(*settings, f"output_dir={tmp_path}", "train.sequence_parallel=2"))
    for key in ("loss", "grad_norm", "kl"):  # The first loss may be 0 but for rounding.
        assert [row[key] for row in metrics] == pytest.approx([row[key] for row in expected], rel=2e-3, abs=1e-7)
    assert all(rollouts_of(config, step) == rollouts_of(unbroken, step) for step in range(1, 5))
    assert len([*(tmp_path / "rollouts").iterdir()]) == 4


def test_ranks_that_split_a_sample_agree_on_a_reward_that_varies(train, configure, records):
    metrics = train(2, config := configure(*records, grpo(rewards={"fickle": 1}), "train.sequence_parallel=2"))
    answers = [line for lines in rollouts_of(config, 1).values() for line in lines]
    loss = -sum(line["advantage"] * len(line["token_ids"]) for line in answers) / metrics[0]["labelled_tokens"]
    assert len(answers) == 9 and metrics[0]["loss"] == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize(("fault", "said"), [("raises", "raises ZeroDivisionError"), *exhaustive(("nan", "gives nan"))])
def test_a_faulty_reward_ends_the_run_with_a_checkpoint(train, configure, data, tmp_path, fault, said):
    (switch := tmp_path / "broken").touch()
    rows = [*RECORDS[:4], RECORDS[4] | {"fault": fault, "while": str(switch)}, RECORDS[5]]
    settings = source(tmp_path, rows, data), *STEPS, grpo(rewards={"faulty": 1})
    with pytest.raises(VidllmError, match=f"The reward faulty {said}.* the record turns at .*train.json"):
        train(2, config := configure(*settings))
    assert [path.name for path in config.output_dir.glob("checkpoint*")] == ["checkpoint-1"]
    switch.unlink()
    resumed, unbroken = (
        [row["grad_norm"] for row in run] for run in (train(2, config), train(1, configure(*settings)))
    )
    assert resumed == pytest.approx(unbroken, rel=2e-3)


def test_it_learns_from_a_built_in_reward_and_shows_that(train, configure, data, tmp_path):
    rows = [
        llava_row(f"<b>{name}", f"{name}.mp4", "<video>\nwhat is it?", "a red ball is a blue ball")
        for name in ("1s", "3s")
    ]
    settings = (
        source(tmp_path, rows, data),
        source(tmp_path, rows, data, "eval"),
        "train.steps=12",
        "train.lr={llm: 1e-2, connector: null}",
    )
    objective = grpo(rewards={"rouge_l": 1, "format": 0.5, "length": 0}, group_size=32)
    metrics = train(1, config := configure(*settings, objective, "log.rollouts_every=4", "eval.best=reward"))
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.15 and metrics[-1]["entropy"] < metrics[0]["entropy"]
    assert (
        metrics[-1]["eval_reward"] == metrics[-1]["eval_rouge_l_reward"] == pytest.approx(metrics[-1]["eval_rouge_l"])
    )
    assert vidllm.evaluate(config.output_dir, config)["eval_reward"] == pytest.approx(metrics[-1]["eval_reward"])
    assert sorted(path.stem for path in (config.output_dir / "rollouts").iterdir()) == ["step-12", "step-4", "step-8"]
    page = write_report([config.output_dir], tmp_path / "report.html", 1).read_text()
    assert "<img " not in write_report([config.output_dir], tmp_path / "bare.html", 0).read_text()
    titles = "Reward", "Reward: rouge_l", "Entropy", "Tokens in an answer", "Share of groups with no signal"
    assert all(f"<figcaption>{title}</figcaption>" in page for title in titles)
    cards = page.partition("Sampled answers")[2].partition("The worst mistakes")[0]
    assert "Step 12: &lt;b&gt;3s" in cards and "Step 4: " in cards and cards.count("<img ") == 4 * 4
    assert read_lines(config.output_dir / "eval/step-12.jsonl")[0]["format_reward"] == 0
