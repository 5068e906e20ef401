"""DPO on real ranks, against plain torch with a frozen copy of the model as the reference."""

import contextlib
import functools
import itertools
import math
import shutil
from unittest import mock

import pytest

import vidllm
from support import ranks as ranks_module
from support.data import ROWS, llava_row, source
from support.families import some
from support.faults import stopping_after
from support.questions import DPO, DPO_KEYS, PAIRS, plain_dpo
from support.runs import LORA, OFFLOAD, WHOLE, assert_same_run, exhaustive, read_lines
from support.templates import MAY_THINK
from vidllm.cli.pack import pack
from vidllm.errors import VidllmError
from vidllm.objectives.dpo.reference import ReferenceLogProbs
from vidllm.pipeline.training_loader import TrainingLoader
from vidllm.types import count_frames
from vidllm.vision.streaming import StreamingEncoder

pytestmark = pytest.mark.nccl


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, data):
    return source(tmp_path_factory.mktemp("pairs"), PAIRS, data), *DPO


def assert_as_in_plain_torch(metrics, config):
    plain = plain_dpo(config)
    assert_same_run(metrics, plain.train(config) if config.model.init_from else plain.train())
    for ours, theirs in zip(metrics, plain.history, strict=True):
        assert {key: ours[key] for key in DPO_KEYS} == pytest.approx({key: theirs[key] for key in DPO_KEYS}, 2e-3, 1e-4)
    assert metrics[0]["dpo_loss"] == pytest.approx(math.log(2)) and metrics[0]["reward_margin"] == 0
    assert [row["reward_accuracy"] for row in metrics] == pytest.approx([r["reward_accuracy"] for r in plain.history])
    return plain


@contextlib.contextmanager
def without_computing():
    with mock.patch.object(ReferenceLogProbs, "compute", side_effect=AssertionError):
        yield


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        pytest.param(2, (), marks=pytest.mark.smoke),
        (3, (*OFFLOAD, LORA, "train.max_tokens=30", "train.recompute=true", "train.tile_tokens=3")),
        (2, ("train.kernels=plain", "train.lr={connector: 1e-2, llm: 3e-3, tower: 1e-3}")),
        *exhaustive(
            (1, ("zero.stage=0", "train.objective={type: dpo}")), (2, ("zero.stage=2", "train.lr={connector: 1e-2}"))
        ),
    ],
)
@pytest.mark.one_case
def test_steps_equal_those_of_plain_torch(train, configure, pairs, count, settings):
    metrics = train(count, config := configure(*pairs, *settings))
    assert_as_in_plain_torch(metrics, config)
    assert [(row["samples"], row["frames"]) for row in metrics[:2]] == [(3, 8 + 3), (3, 5 + 1 + 1 + 8)]
    is_ahead = not config.model.lora and config.train.lr.llm is not None
    assert ["reference_seconds" in row for row in metrics] == [is_ahead, False, False, False]


@pytest.mark.parametrize("name", some("qwen3_vl", "qwen3_5"))
@pytest.mark.one_case
def test_every_family_with_offload(train, released, data, tmp_path, name):
    config = released(name, source(tmp_path, PAIRS + PAIRS[:3], data), *DPO, "train.steps=3", *OFFLOAD)
    assert_as_in_plain_torch(train(2, config), config)


@pytest.mark.parametrize("name", ["qwen3_vl", *exhaustive("qwen3_5_moe")])
def test_without_packing_a_pair_is_two_padded_rows(train, released, pairs, name):
    config = released(name, *pairs, "train.steps=2", "train.kernels=plain")
    assert_as_in_plain_torch(train(2, config), config)


@pytest.mark.exhaustive
def test_padded_rows_take_the_tiled_loss_and_the_routers(train, configure, model, pairs):
    rope = "model.llm_config={rope_parameters: {rope_type: dynamic, factor: 2.0, rope_theta: 10000.0}}"
    config = configure(*pairs, rope, "train.tile_tokens=3", "train.steps=2")
    assert_as_in_plain_torch(train(2, config), config)
    routed = *pairs, f"model.llm={model('mixtral')}", "train.router_aux_loss=0.5", "train.steps=2"
    assert_same_run(train(2, configure(*routed, "train.kernels=plain")), train(1, configure(*routed)))


def test_both_answers_share_the_prompt_and_pairs_their_video(train, configure, data, tmp_path):
    rows = [*PAIRS, PAIRS[3] | {"rejected_response": "green"}]
    settings = source(tmp_path, rows, data), *DPO, "train.steps=2", "train.batch_size=7"
    shared = train(2, configure(*settings, "data.questions_per_video=4", "train.batch_size=5"))
    assert_as_in_plain_torch(shared, configure(*settings))
    [pairwise, _], [apart, _] = (train(1, configure(*settings, f"train.kernels={own}")) for own in ("fast", "plain"))
    assert shared[0]["tokens"] < 0.8 * pairwise["tokens"] < 0.6 * apart["tokens"]


def test_evaluation_gives_rewards_in_training_and_afterwards(train, configure, pairs, data, tmp_path):
    config = configure(*pairs, source(tmp_path, [*PAIRS, ROWS[5]], data, "eval"), "eval.max_new_tokens=2", "seed=3")
    metrics = train(2, config)
    plain = assert_as_in_plain_torch(metrics, config)
    plain.loss(PAIRS, data)
    expected = pytest.approx({f"eval_{key}": value for key, value in plain.history[-1].items()}, 2e-3, 1e-4)
    for figures in (metrics[-1], evaluation := vidllm.evaluate(config.output_dir, config)):
        assert {f"eval_{key}": figures[f"eval_{key}"] for key in plain.history[-1]} == expected
    assert ["reward_margin" in line for line in evaluation.predictions] == [True] * 6 + [False]


@contextlib.contextmanager
def counting_frames(file, last_step):
    encode = StreamingEncoder.encode_each

    def counting(self, inputs):
        with file.open("a") as stream:
            print(count_frames(inputs), file=stream)
        return encode(self, inputs)

    with (
        mock.patch.object(StreamingEncoder, "encode_each", counting),
        mock.patch("vidllm.training.strategy._PREFETCH_BYTES", 0),  # A GPU would encode a step past the stop.
        stopping_after(last_step),
    ):
        yield


@pytest.mark.parametrize(
    "settings", [(), (LORA, "train.lr={llm: 1e-2}"), *exhaustive(((LORA, "train.lr={llm: 1e-2}", WHOLE),))]
)
def test_a_small_reference_shares_the_steps_features_also_after_a_resume(train, released, pairs, tmp_path, settings):
    config = released("qwen3_vl", *pairs, "train.lr={connector: 1e-2, llm: 3e-3}", *settings)
    counted = tmp_path / "frames"
    train(2, config, functools.partial(counting_frames, counted, 1))
    metrics = train(1, config, functools.partial(counting_frames, counted, None))
    assert sum(map(int, counted.read_text().split())) == sum(row["frames"] for row in metrics)
    ahead = released("qwen3_vl", *pairs, "train.lr={connector: 1e-2, llm: 3e-3}", *settings)
    assert_same_run(metrics, expected := train(1, ahead, with_no_room_for_the_reference))
    assert "reference_seconds" in expected[0] and metrics[0]["reward_margin"] == pytest.approx(0, abs=1e-6)


def with_no_room_for_the_reference():
    return mock.patch("vidllm.objectives.dpo.reference._COPY_SHARE", -1)


def test_the_reference_survives_a_resume_on_other_ranks(train, configure, model, pairs, data, tmp_path):
    llm = shutil.copytree(model("llama"), tmp_path / "llm")
    settings = *pairs, "data.shuffle=true", source(tmp_path, PAIRS, data, "eval"), "eval.max_new_tokens=0"
    unbroken = train(1, configure(*settings))
    train(3, config := configure(*settings, f"model.llm={llm}"), functools.partial(stopping_after, 1))
    assert list(config.output_dir.glob("reference*")) == []
    shutil.copy(f"{model('qwen2')}/model.safetensors", llm)
    resumed = train(2, config, without_computing)
    assert_same_run(resumed, unbroken)
    assert resumed[-1]["eval_reward_margin"] == pytest.approx(unbroken[-1]["eval_reward_margin"], rel=2e-3)


@pytest.mark.parametrize("settings", [(), *exhaustive(((LORA, *OFFLOAD),))])
def test_more_steps_and_new_evaluation_data_get_the_model_of_step_0(train, configure, pairs, data, tmp_path, settings):
    train(1, first := configure(*pairs, *settings, "train.steps=1"))
    more = source(tmp_path, PAIRS[1:4], data, "eval"), "eval.max_new_tokens=0", f"output_dir={first.output_dir}"
    metrics = train(2, config := configure(*pairs, *settings, *more))
    (plain := assert_as_in_plain_torch(metrics, config)).loss(PAIRS[1:4], data)
    assert metrics[-1]["eval_reward_margin"] == pytest.approx(plain.history[-1]["reward_margin"], rel=2e-3)


def test_new_pairs_are_refused_if_the_first_weights_have_changed(train, configure, model, pairs, tmp_path):
    llm = shutil.copytree(model("llama"), tmp_path / "llm")
    train(1, first := configure(*pairs, f"model.llm={llm}", "train.steps=1"))
    shutil.copy(f"{model('qwen2')}/model.safetensors", llm)
    with pytest.raises(VidllmError, match=r"has not scored yet\. The weights that the run began with have changed"):
        train(2, configure(*pairs, f"model.llm={llm}", f"output_dir={first.output_dir}"))


def test_a_job_that_stops_inside_the_reference_pass_is_continued(ranks, configure, pairs, tmp_path):
    config = configure(*pairs, "train.steps=2")
    config.output_dir.mkdir()
    (config.output_dir / "STOP").touch()
    said = ranks(2).run(ranks_module.train, config)[0]
    assert "log-probabilities for 6 pairs" in said and "Stopped before the first step" in said
    copy = configure(*pairs, "train.steps=2", f"output_dir={shutil.copytree(config.output_dir, tmp_path / 'copy')}")
    for count, own in [(2, config), (1, copy)]:
        assert "log-probabilities for 3 pairs" in ranks(count).run(ranks_module.train, own)[0]
    assert_as_in_plain_torch(metrics := read_lines(config.output_dir / "metrics.jsonl"), config)
    # One rank packs the pairs differently, so on a GPU its first rewards are 0 only up to rounding.
    assert_same_run(read_lines(copy.output_dir / "metrics.jsonl"), metrics)


def test_a_replaced_video_gets_new_values_of_the_reference(train, configure, data, tmp_path):
    media = shutil.copytree(data, tmp_path / "media")
    config = configure(source(tmp_path, PAIRS, media), *DPO, "train.steps=2")
    config.output_dir.mkdir()
    (config.output_dir / "STOP").touch()
    train(1, config)
    shutil.copy(data / "1s.mp4", media / "9s.mp4")
    assert_same_run(train(1, config), plain_dpo(config).train())


@pytest.mark.exhaustive
def test_earlier_answers_count_after_their_own_prompts_under_a_thinking_template(train, released, data, tmp_path):
    """The two sides differ in their first answers, and share the second."""
    (template := tmp_path / "template.jinja").write_text(MAY_THINK)

    def talk(first, turns):
        return llava_row(turns, "3s.mp4", *["<video>\nwhat moves?", first, "how many?", "two"][:turns])

    def pair(turns):
        return talk("a ball", turns) | {"rejected_messages": talk("one green", turns)["conversations"]}

    def second_answer(first):
        row = talk(first, 4)
        row["conversations"][1]["weight"] = 0
        return row

    settings = f"model.chat_template={template}", "train.steps=1", "train.batch_size=1", "eval.max_new_tokens=0"
    evaluated = source(tmp_path, [pair(4)], data, "eval"), source(tmp_path, [pair(4)], data)
    [metrics] = train(2, config := released("qwen3_vl", *settings, *evaluated, DPO[0]))

    def log_prob(model, first):
        plain = released("qwen3_vl", source(tmp_path, [talk(first, 2), second_answer(first)], data, "eval"), *settings)
        return -sum(line["loss"] * line["labelled_tokens"] for line in vidllm.evaluate(model, plain).predictions)

    rate = "train.lr={llm: 0}"
    train(1, untrained := released("qwen3_vl", *settings, rate))
    for key, first in {"chosen": "a ball", "rejected": "one green"}.items():
        gain = log_prob(config.output_dir, first) - log_prob(untrained.output_dir, first)
        assert metrics[f"eval_reward_{key}"] == pytest.approx(0.3 * gain, rel=2e-3)


def test_a_pair_is_dropped_whole_and_comes_back_once_it_is_repaired(train, configure, data, tmp_path):
    media = shutil.copytree(data, tmp_path / "media")
    (media / "1s.mp4").write_bytes(b"")
    settings = *DPO, "train.batch_size=6", "train.steps=2", "data.max_skipped=0.5"
    config = configure(source(tmp_path, PAIRS, media), *settings)
    [first] = train(2, config, functools.partial(stopping_after, 1))
    [skipped] = read_lines(config.output_dir / "skipped.jsonl")
    assert (first["records"], skipped["id"]) == (5, "other") and "in its rejected conversation" in skipped["reason"]
    shutil.copy(data / "1s.mp4", media)
    metrics = train(1, config)

    plain = plain_dpo(config)
    loss = plain.loss
    plain.loss = lambda rows, root: loss([row for row in rows if plain.history or row["id"] != "other"], root)
    assert_same_run(metrics, plain.train())


@pytest.mark.parametrize("frames", [False, True])
def test_shards_keep_the_pairs(train, configure, data, tmp_path, frames):
    rows = [*PAIRS[:3], PAIRS[3] | {"start": 1, "end": 4, "rejected_start": [None], "rejected_end": [None]}, *PAIRS[4:]]
    config = configure(source(tmp_path, rows, data), *DPO, "train.steps=3")
    pack(config, tmp_path / "shards", frames, 4)
    packed = configure(f"data.train=[{{path: {tmp_path / 'shards'}}}]", *DPO, "train.steps=3")
    assert_same_run(train(1, packed), train(1, config), 1e-5)


@contextlib.contextmanager
def requiring_the_tower_before_reading():
    """Planning later samples holds the GIL, so the GPU must have work by then."""
    events = mock.Mock()

    def noting(owner, name):
        method = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *given: (method(*given), getattr(events, name)())[0])

    with (
        noting(TrainingLoader, "next_batch"),
        noting(TrainingLoader, "start_reading"),
        noting(StreamingEncoder, "encode_each"),
    ):
        yield
    names = [call[0] for call in events.mock_calls]
    assert {after for before, after in itertools.pairwise(names) if before == "next_batch"} == {"encode_each"}


def test_a_step_runs_the_tower_before_it_reads_ahead(train, configure, pairs):
    config = configure(*pairs, LORA, "train.steps=2")
    assert "reference_seconds" not in train(1, config, requiring_the_tower_before_reading)[0]
