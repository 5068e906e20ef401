"""vidllm's generator gives the answers of transformers' `generate`, in any batch, with each prefix run once."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from support.data import llava_row
from support.families import some
from support.generation import ASKED, check_range_attention, loaded_from, prompts_of
from support.graphs import Tape, emulated_graphs
from support.runs import exhaustive
from support.stock import Stock
from vidllm.data.batching.packing import collate
from vidllm.inference.assistant import Assistant
from vidllm.inference.generator import Generator
from vidllm.inference.runner import Runner
from vidllm.model.generation.completions import Stopping
from vidllm.model.generation.sampling import AnswerKey, Decoding, Sampler
from vidllm.pipeline.ordered_loader import Question
from vidllm.types import Message

SAMPLING = Decoding(temperature=1.3, seed=5)
OFTEN = range(0, 10**4, 7)
"""Stop tokens with which a random model's answers end at many lengths."""


def assert_same_answers(found, expected):
    assert [(one.token_ids, one.has_ended) for one in found] == [(one.token_ids, one.has_ended) for one in expected]
    for one, other in zip(found, expected, strict=True):
        assert one.log_probs == pytest.approx(other.log_probs, abs=2e-4)


def tokens_by_pass(loaded):
    """Return a list that gets the number of tokens of each pass through the LLM."""
    counts = []
    loaded.model.llm.get_decoder().layers[0].register_forward_pre_hook(
        lambda _, given: counts.append(given[0].shape[1])
    )
    return counts


@pytest.mark.parametrize("seed", range(12))
def test_each_query_reads_its_own_ranges(seed):
    check_range_attention(seed, longest=700)


@pytest.mark.exhaustive
def test_the_triton_kernel_in_its_interpreter():
    pytest.importorskip("triton")
    code = """if True:
        import torch
        from unittest import mock
        from support.generation import check_range_attention
        with mock.patch("vidllm.model.ops.range_attention.has_range_kernel", lambda _: True):
            with mock.patch("vidllm.model.ops.range_kernel.multiprocessors", lambda _: 20):
                for seed in range(8):
                    check_range_attention(seed, dtype=torch.float16, tolerance=2e-3, longest=200)
    """
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)


@pytest.mark.parametrize("name", some("qwen3_vl", "qwen3_5", "smolvlm"))
def test_greedy_answers_are_those_of_the_stock_model(released, model, data, name):
    loaded, stock = loaded_from(released(name)), Stock(model(name))
    assert loaded.model.fast_path.own_attention
    stopping = Stopping([stock.processor.tokenizer.eos_token_id], 9)
    found = Generator(loaded, prompts_of(loaded, data)).generate(Decoding(), stopping)
    expected = [stock.answer(llava_row(0, *asked, "red"), data, 9) for asked in ASKED]
    assert [answer.token_ids for answer in found] == expected


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5", "mistral", *exhaustive("qwen3_5_moe", "mixtral", "phi")])
def test_sampled_answers_end_and_grow_as_in_transformers_loop(released, configure, model, data, name):
    def answers(*settings):
        config = released(name, *settings) if "qwen" in name else configure(f"model.llm={model(name)}", *settings)
        loaded = loaded_from(config)
        return Generator(loaded, prompts_of(loaded, data)).generate(SAMPLING, Stopping(OFTEN, 8), copies=3)

    with mock.patch("vidllm.model.generation.loop._FIRST_CAPACITY", 2):
        found = answers()
    assert_same_answers(found, answers("train.kernels=plain"))
    assert len({len(answer.token_ids) for answer in found}) > 4 and {a.has_ended for a in found} == {True, False}
    assert all((answer.token_ids[-1] in OFTEN) == answer.has_ended for answer in found)


def test_a_prompt_past_a_dynamic_ropes_context_changes_no_other_answer(configure, data):
    scaling = "model.llm_config={max_position_embeddings: 60, rope_scaling: {rope_type: dynamic, factor: 8.0}}"
    fast, plain = (Assistant(loaded_from(configure(scaling, *more)), []) for more in ([], ["train.kernels=plain"]))
    videos = [data / name for name in ("1s.mp4", "1s.mp4", "9s.mp4", "still.png")]
    assert fast.loaded.model.fast_path.packing
    assert fast.chat_batch(videos, ["why?"] * 4, 4) == [plain.chat(video, "why?", 4) for video in videos]


def test_an_answer_follows_from_the_seed_step_record_and_copy_alone(released, data):
    loaded = loaded_from(released("qwen3_vl"))
    prompts, stopping = prompts_of(loaded, data), Stopping([1], 6)

    def answers(prompts, decoding=SAMPLING, copies=2, step=4):
        return Generator(loaded, prompts).generate(decoding, stopping, copies, step)

    together = answers(prompts)
    assert_same_answers([answer for prompt in prompts for answer in answers([prompt])], together)
    assert_same_answers(answers(prompts[::-1], copies=1)[::-1], together[::2])
    others = [*together, *answers(prompts, step=5), *answers(prompts, replace(SAMPLING, seed=6))]
    assert len({tuple(answer.token_ids) for answer in others}) == len(others)


def test_a_video_runs_once_and_ended_answers_leave_the_batch(released, data):
    loaded = loaded_from(released("qwen3_5"))
    prompts, passes = prompts_of(loaded, data, [ASKED[0], ASKED[4]]), tokens_by_pass(loaded)
    answers = Generator(loaded, prompts).generate(SAMPLING, Stopping(OFTEN, 200), copies=8)
    prefix, questions, *steps = passes
    assert prefix >= prompts[0].media_end and 2 * prefix + questions == sum(len(p.input_ids) for p in prompts)
    open_answers = [sum(len(answer.token_ids) > step for answer in answers) for step in range(1, len(steps) + 2)]
    assert open_answers.pop() == 0
    assert all(count <= rows < 2 * count for count, rows in zip(open_answers, steps, strict=True))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_loss_answer_and_classes_come_from_one_prefill(released, data, name):
    loaded = loaded_from(released(name))
    questions = []
    for prompt in prompts_of(loaded, data):
        turns = (*prompt.sample.messages, Message("assistant", "a red ball " * (prompt.sample.number % 3)))
        example = loaded.processor.encode(sample := replace(prompt.sample, messages=turns), prompt.visual_inputs)
        questions.append(Question(sample, (example,), prompt))
    batch, classes = collate([one.conversations[0] for one in questions]), {"a": "red", "b": "a blue ball"}
    expected = loaded.model(batch, loaded.remembered_features(batch.visual_inputs)).log_probs
    plain = loaded_from(released(name, "train.kernels=plain"))

    with mock.patch.object(loaded.model.connector, "forward", wraps=loaded.model.connector.forward) as connector:
        runner = Runner(loaded, questions)
        torch.testing.assert_close(runner.log_probs()[0], expected, atol=1e-4, rtol=0)
        answers = runner.answers(3)
        shares = runner.probabilities(lambda _: classes, answers)
    groups = sum(len(call.args[1]) for call in connector.call_args_list if call.args[0].any())
    assert groups == len(questions[0].prompt.frame_groups) + len(questions[3].prompt.frame_groups)
    for found, wanted in zip(shares, Runner(plain, questions).probabilities(lambda _: classes, answers), strict=True):
        assert np.log([*found.values()]) == pytest.approx(np.log([*wanted.values()]), abs=1e-3)


def test_no_pass_grows_with_the_number_of_classes(released, data):
    loaded = loaded_from(released("smolvlm"))
    [prompt], passes = prompts_of(loaded, data, ASKED[:1]), tokens_by_pass(loaded)
    classes = {
        str(number): " ".join(f"{number:b}").replace("0", "red").replace("1", "blue") for number in range(64, 128)
    }

    def shares():
        return Runner(loaded, [Question(prompt.sample, (prompt,), prompt)]).probabilities(lambda _: classes, [None])[0]

    at_once = shares()
    passes.clear()
    with mock.patch("vidllm.inference.generator._SCORED_TOKENS", 50):
        assert shares() == pytest.approx(at_once, rel=1e-3)
    assert passes[0] == len(prompt.input_ids) and max(passes[1:]) <= 50 < len(passes) * 10


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.6, 0.3, 0.1]),
        ({"temperature": 0.5}, [36 / 46, 9 / 46, 1 / 46]),
        ({"temperature": 1, "top_k": 2}, [2 / 3, 1 / 3, 0]),
        ({"temperature": 1, "top_p": 0.5}, [1, 0, 0]),
    ],
)
def test_tokens_are_drawn_independently_from_the_right_distribution(settings, expected):
    sampler = Sampler(Decoding(**settings, seed=0), [AnswerKey(0, n, 0) for n in range(8000)], torch.device("cpu"))
    logits = torch.tensor([0.6, 0.3, 0.1]).log() + 2
    (first, odds), (second, _) = (sampler(logits.expand(8000, 3)) for _ in range(2))
    pairs = Counter(zip(first.tolist(), second.tolist(), strict=True))
    found = [pairs[one, other] / 8000 for one in range(3) for other in range(3)]
    assert found == pytest.approx(np.outer(expected, expected).flatten(), abs=0.017)
    unfiltered = torch.distributions.Categorical(logits=logits / settings["temperature"])
    torch.testing.assert_close(odds, torch.stack([unfiltered.log_prob(first), unfiltered.entropy().expand(8000)], 1))


def test_a_long_tail_of_rare_tokens_gets_its_share():
    sampler = Sampler(Decoding(temperature=1, seed=1), [AnswerKey(0, 0, n) for n in range(100)], torch.device("cpu"))
    logits = torch.tensor([0.8] + [0.2 / 10_000] * 10_000).log().expand(100, -1)
    drawn = torch.cat([sampler(logits)[0] for _ in range(20)])
    rare = drawn[drawn > 0]
    assert len(rare) / 2000 == pytest.approx(0.2, abs=0.027) and len(rare.unique()) > 0.95 * len(rare)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", *exhaustive("smolvlm", "qwen2_vl", "qwen2_5_vl")])
def test_replayed_passes_give_the_same_answers(released, data, name):
    loaded = loaded_from(released(name))
    assert loaded.family.llm_traits.can_replay
    prompts, sampling = prompts_of(loaded, data), replace(SAMPLING, top_p=0.95, top_k=50)
    expected = Generator(loaded, prompts).generate(sampling, Stopping(OFTEN, 14), copies=2)
    loaded.model.fast_path = replace(loaded.model.fast_path, replays=True)
    with (
        emulated_graphs(),
        mock.patch.multiple("vidllm.model.generation.loop", _FIRST_CAPACITY=6, _FREE_ROWS=4),
        mock.patch.object(Tape, "replay", autospec=True, side_effect=Tape.replay) as replay,
    ):
        assert_same_answers(Generator(loaded, prompts).generate(sampling, Stopping(OFTEN, 14), copies=2), expected)
    assert replay.call_count > 4 and len({call.args[0] for call in replay.call_args_list}) > 1
