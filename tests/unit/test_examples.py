"""From samples to packed micro-batches."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import tiny
from support.launching import ROOT
from support.media import as_input, composed_processor, example_of, video_at
from vidllm.config import SamplingConfig, SourceConfig
from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.data.batching.packing import collate, pack
from vidllm.data.batching.sampler import GlobalBatchSampler, SourceInfo
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import LocalReader
from vidllm.data.processing.size_estimates import estimate_size
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample
from vidllm.types import (
    IGNORE_INDEX,
    Example,
    FrameGroup,
    Message,
    Sample,
    VisualTokenLayout,
)

CHAT = ChatFormat(tiny.tokenizer())


def make(data, limit, answer="red", max_frames=8, videos=("9s.mp4",), **sampling):
    video = SamplingConfig(max_frames=max_frames, **sampling)
    processor = composed_processor(CHAT, VisualTokenLayout(16, num_separator_tokens=1), video, limit)
    messages = Message("user", "<video>" * len(videos) + "why"), Message("assistant", answer)
    return example_of(processor, Sample(0, "", "", messages, tuple(video_at(data / name) for name in videos)))


@pytest.mark.parametrize("timestamps", [False, True])
def test_a_long_sample_loses_frames_evenly_before_text(data, timestamps):
    by_frames = {n: make(data, 10_000, max_frames=n, timestamps=timestamps) for n in range(1, 9)}
    for limit in (60, 100, 101, 140):
        example = make(data, limit, timestamps=timestamps)
        best = by_frames[max(n for n, whole in by_frames.items() if len(whole.input_ids) <= limit)]
        assert np.array_equal(example.labels, best.labels)
        assert np.array_equal(example.visual_inputs[0].pixels, best.visual_inputs[0].pixels)


def test_the_longest_of_several_videos_loses_frames_first(data):
    example = make(data, 160, videos=("9s.mp4", "3s.mp4"))
    assert [len(visual.pixels) for visual in example.visual_inputs] == [5, 3]


def test_an_answer_is_never_cut(data):
    with pytest.raises(BadSample, match=r"lose the end of its answer\. Raise data\.max_sample_tokens"):
        make(data, 60, answer="a ball " * 100)


def numbered(number, length):
    labels, count = np.where(np.arange(length) % 3 == 0, number, IGNORE_INDEX), length % 3
    visual = as_input(np.full((count, 1, 1, 3), number))
    groups = tuple(FrameGroup(0, (frame,)) for frame in range(count))
    positions = np.array([[frame, -1] for frame in range(count)], np.int64).ravel()
    axes = np.stack([np.arange(length), np.full(length, number)])
    return Example(
        None,
        np.full(length, number),
        labels,
        axes,
        (visual,),
        groups,
        positions,
        np.full(len(groups), 2),
    )


@given(st.lists(st.integers(2, 60), min_size=1, max_size=25), st.integers(1, 100))
def test_packing_keeps_every_sample_whole_and_apart(lengths, limit):
    examples = [numbered(number, length) for number, length in enumerate(lengths)]
    groups = pack(examples, limit)
    assert sorted(example.input_ids[0] for group in groups for example in group) == list(range(len(lengths)))
    for group in groups:
        batch = collate(group)
        assert len(batch.input_ids) <= limit or len(group) == 1
        assert list(batch.label_counts) == [example.num_label_tokens for example in group]
        assert np.array_equal(batch.input_ids[batch.logit_positions], batch.target_ids)
        shown = [batch.visual_inputs[own.input].pixels[own.frames[0], 0, 0, 0] for own in batch.frame_groups]
        assert (
            shown == batch.input_ids[batch.visual_positions[::2]].tolist()
            and (batch.visual_positions[1::2] == -1).all()
        )
        assert batch.position_ids[0].tolist() == [i for length in batch.attention.lengths for i in range(length)]
        assert np.array_equal(batch.position_ids[1], batch.input_ids)
    assert sum(sum(len(example.input_ids) for example in group) <= limit / 2 for group in groups) <= 1


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 4), st.integers(0, 9), st.booleans())
def test_each_epoch_has_each_sample_once(size, batch, epochs, seed, shuffle):
    schedule = GlobalBatchSampler([SourceInfo(size)], batch, seed, shuffle, steps=None, epochs=epochs)
    batches = [schedule.indices(step) for step in range(1, schedule.steps + 1)]
    drawn = [number for batch_indices in batches for number in batch_indices]
    assert all(len(batch_indices) == batch for batch_indices in batches[:-1])
    assert [sorted(drawn[start : start + size]) for start in range(0, len(drawn), size)] == [list(range(size))] * epochs
    # Any batch_indices can be had alone, with no history.
    assert (
        GlobalBatchSampler([SourceInfo(size)], batch, seed, shuffle, steps=None, epochs=epochs).indices(schedule.steps)
        == batches[-1]
    )


def test_the_order_follows_the_seed_and_the_epoch():
    orders = [
        tuple(GlobalBatchSampler([SourceInfo(30)], 30, seed, True, 2, None).indices(step))
        for seed in (0, 1)
        for step in (1, 2)
    ]
    assert len(set(orders)) == 4


@given(st.lists(st.integers(0, 300), max_size=40), st.integers(1, 9), st.integers(1, 400))
def test_balancing_gives_each_sample_one_place_within_the_limit(lengths, ranks, limit):
    plan = balance_across_ranks([length + length**2 / 500 for length in lengths], lengths, ranks, limit)
    rows = [row for side_by_side in plan for row in side_by_side]
    assert Counter(index for row in rows for index in row) == Counter(range(len(lengths)))
    assert all(len(row) == 1 or sum(lengths[index] for index in row) <= limit for row in rows)
    assert all(len(side_by_side) == ranks for side_by_side in plan) and all(rows[: len(rows) - ranks])


def test_ranks_lose_little_time_to_a_long_tail(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    import balance

    assert balance.lost(64, 64, 16384, balanced=True) < 0.05 < 0.3 < balance.lost(64, 64, 16384, balanced=False)


@pytest.mark.parametrize("timestamps", [False, True])
def test_headers_alone_give_each_samples_size(data, timestamps):
    processor = composed_processor(
        CHAT, VisualTokenLayout(9, num_separator_tokens=1), SamplingConfig(timestamps=timestamps), 9999
    )
    for sample in Dataset([SourceConfig(path=str(data / "train.json"))], 0, "data"):
        example, size = example_of(processor, sample), estimate_size(processor, sample, LocalReader().estimate)
        assert size[:3] == (example.num_frames, len(example.input_ids), True)
        assert (example.visual_positions >= 0).sum() <= size.media_end < size.tokens
