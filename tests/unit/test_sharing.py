"""Records with the same media are grouped, decoded once, and laid out behind one prefix."""

import re
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vidllm
from support.data import as_lines, llava_row, source
from support.media import example_of
from support.questions import DPO, PAIRS, QUESTIONS, SHARED
from vidllm.cli import inputs
from vidllm.cli.check import check
from vidllm.config import SourceConfig
from vidllm.data.batching.sampler import GlobalBatchSampler, SourceInfo
from vidllm.data.dataset import Dataset, GroupedDataset, group_equal
from vidllm.data.media.reader import LocalReader
from vidllm.model.connectors.checks import reads_question
from vidllm.types import AttentionLayout


@given(st.lists(st.integers(-2, 3), min_size=1, max_size=40), st.integers(1, 5))
def test_groups_fill_in_order(keys, limit):
    expected, filling = [], {}
    for index, key in enumerate(keys):
        if not key or len(filling.get(key, ())) in (0, limit):
            filling[key] = []
            expected.append(filling[key])
        filling[key].append(index)
    order, sizes = group_equal(np.array(keys), limit)
    assert [own.tolist() for own in np.split(order, np.cumsum(sizes)[:-1])] == expected


def test_only_the_same_media_and_bounds_of_one_source_are_grouped(data, tmp_path):
    clips = [
        {},
        {"start": 1},
        {"start": 0, "duration": 9},
        {"end": 4},
        {"start": "00:01"},
        {"video": ["9s.mp4", "1s.mp4"]},
    ]
    (tmp_path / "a.jsonl").write_text(as_lines({"video": "9s.mp4", "caption": "a"} | own for own in clips))
    config = SourceConfig(path=str(tmp_path / "a.jsonl"), media_root=str(data))
    groups = GroupedDataset(
        Dataset([config, config.model_copy(update={"sampling_strategy": "end:5", "weight": 2})], 0, ""), 8
    )
    assert [[sample.number for sample in group] for group in groups] == [
        [0, 2],
        [1, 4],
        [3],
        [5],
        [6, 9],
        [7],
        [8],
        [10],
    ]
    assert [(part.size, part.weight) for part in groups.parts] == [(4, 1), (4, 2)]


@given(st.integers(1, 9), st.sampled_from([0.4, 1, 2.5]), st.integers(1, 4), st.integers(1, 12), st.data())
def test_first_draws_are_those_of_the_steps_to_come(size, weight, batch_size, steps, choices):
    sampler = GlobalBatchSampler([SourceInfo(size, weight), SourceInfo(2)], batch_size, 0, True, steps, None)
    first = choices.draw(st.integers(1, steps + 1))
    wanted = np.array(choices.draw(st.lists(st.booleans(), min_size=size + 2, max_size=size + 2)))
    drawn = [index for step in range(first, steps + 1) for index in sampler.indices(step) if wanted[index]]
    assert sampler.first_draws(first, wanted).tolist() == list(dict.fromkeys(drawn))


@pytest.mark.parametrize("name", [None, "qwen3_vl", "qwen2_5_vl", "smolvlm", "internvl", "qwen3_5"])
def test_a_group_is_decoded_once_and_its_size_is_foreseen(configure, released, data, tmp_path, name):
    settings = source(tmp_path, QUESTIONS, data), *SHARED
    config = released(name, *settings) if name else configure(*settings)
    preparer = inputs.preparer(config)
    for group in GroupedDataset(inputs.splits(config).train, 3):
        reader = mock.Mock(wraps=LocalReader())
        parts = preparer(group, reader).parts
        assert reader.probe.call_count == reader.decode.call_count == len(group[0].media)
        real, size = AttentionLayout.joined(own.attention for own in parts), preparer.estimate_size(group, reader)
        assert len(size.attention.lengths) == len(real.lengths)
        if "png" not in str(group[0].media):  # An estimate leaves out the text between an image's tiles.
            assert sum(size.attention.lengths) == pytest.approx(sum(real.lengths), rel=0.1, abs=20 * len(group))


def test_a_bad_video_is_tried_once(configure, data, tmp_path):
    config = configure(source(tmp_path, [QUESTIONS[0], *[llava_row(1, "gone.mp4", "a", "b")] * 3], data))
    reader = mock.Mock(wraps=LocalReader())
    group = GroupedDataset(inputs.splits(config).train, 3)[1]
    prepared = inputs.preparer(config)(group, reader)
    assert (len(reader.mock_calls), len(prepared.dropped), prepared.parts) == (1, 3, [])


def test_a_sequence_with_its_branches_stays_within_the_limit(configure, data, tmp_path):
    config = configure(source(tmp_path, [QUESTIONS[6]] * 8, data), "data.max_sample_tokens=140")
    prepared = inputs.preparer(config)(list(inputs.splits(config).train), LocalReader())
    [batch] = prepared.parts
    assert 1 < len(batch.attention.lengths) < 8 and max(batch.attention.lengths) <= 140
    assert len(batch.visual_inputs) == 1 and "together they are over" in prepared.unshared_warning


@pytest.mark.parametrize("name", [None, "qwen3_vl"])
def test_both_answers_of_a_long_pair_see_the_same_frames(configure, released, data, tmp_path, name):
    rows = [PAIRS[0] | {"rejected_response": "a ball is a ball. " * 6}]
    settings = source(tmp_path, rows, data), *DPO
    config = released(name, *settings) if name else configure(*settings)
    [pair] = inputs.splits(config).train
    alone = example_of(inputs.preparer(config).processor, pair)
    config.data.max_sample_tokens = limit = len(alone.input_ids) + 10
    preparer = inputs.preparer(config)
    [(chosen, rejected)] = preparer.conversations([pair], LocalReader())
    assert chosen.visual_inputs == rejected.visual_inputs and len(chosen.visual_positions) < len(alone.visual_positions)
    assert chosen.num_label_tokens == alone.num_label_tokens and len(rejected.input_ids) <= limit


@pytest.mark.parametrize("setting", [1, 8])
def test_check_tells_what_training_then_saves(train, configure, data, tmp_path, capsys, setting):
    rows = source(tmp_path, QUESTIONS, data), "train.steps=1"
    assert check(configure(*rows, f"data.questions_per_video={setting}")) == 0
    said = capsys.readouterr().out
    [shared], [apart] = (
        train(1, configure(*rows, f"data.questions_per_video={n}", f"train.batch_size={size}"))
        for n, size in [(8, 6), (1, 12)]
    )
    assert f"=8, the 12 records {'would make' if setting == 1 else 'make'} 6 samples" in said
    for name in ("frames", "tokens"):
        assert re.search(rf"{shared[name]:,} {name} in place of {apart[name]:,}", said)
    assert "In 1 sample not all questions can share the LLM's pass: their text before the video differs." in said


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda group: 0, False),
        (lambda group: "ball" in group.question, True),
        (lambda group: len(tuple(group)[2]), True),
    ],
)
def test_a_plugin_that_reads_the_question_is_found_out(use, expected):
    class Own(vidllm.Connector):
        layout = vidllm.VisualTokenLayout(tokens_per_group=4)

        def forward(self, features, groups):
            return features[:, 0] + torch.tensor([use(group) for group in groups])[:, None, None]

    assert reads_question(Own(), vidllm.ConnectorDims(4, 8, 8)) == expected
