"""`vidllm plan` finds the micro-batch that training will have, from the videos' headers."""

import contextlib
import functools
from unittest import mock

import pytest

from support.data import source
from support.questions import DPO, PAIRS, QUESTIONS
from support.runs import exhaustive
from vidllm.cli.plan import report, step_sizes
from vidllm.distributed import collectives
from vidllm.model.video_llm import VideoLLM


def planned_tokens(capsys):
    return int(capsys.readouterr().out.partition("A micro-batch has ")[2].split()[0].replace(",", ""))


@contextlib.contextmanager
def noting_sizes(folder):
    forward = VideoLLM.forward

    def noting(self, batch, *more, **options):
        with (folder / f"sizes-{collectives.rank()}").open("a") as stream:
            print(len(batch.input_ids) * self.training, file=stream)
        return forward(self, batch, *more, **options)

    with mock.patch.object(VideoLLM, "forward", noting):
        yield


@pytest.mark.parametrize(
    ("count", "rows", "settings"),
    [
        (1, None, ["train.batch_size=5", "data.shuffle=true", "train.max_tokens=150"]),
        (2, QUESTIONS, ["train.batch_size=4", "data.questions_per_video=3"]),
        *exhaustive((1, PAIRS, DPO), (1, QUESTIONS, ["data.questions_per_video=3", "train.kernels=plain"])),
    ],
)
def test_the_fullest_micro_batch_is_that_of_the_run(train, configure, data, tmp_path, capsys, count, rows, settings):
    config = configure(*settings, *([source(tmp_path, rows, data)] if rows else []), "train.steps=3")
    train(count, config, functools.partial(noting_sizes, tmp_path))
    fullest = max(int(line) for file in tmp_path.glob("sizes-*") for line in file.read_text().split())
    assert report(config, count, 8, 80)
    assert fullest <= planned_tokens(capsys) <= 1.1 * fullest  # Headers do not tell what else than media is shared.


def test_data_that_is_elsewhere_is_left_out(configure, tmp_path, capsys):
    assert step_sizes(configure(f"data.train=[{{path: {tmp_path}/none.json}}]")) is None
    assert "it cannot be read here" in capsys.readouterr().out


def test_samples_that_were_not_read_count_as_large_as_they_may_be(configure, monkeypatch, capsys):
    def tokens(*more):
        report(configure("video.max_frames=500", "train.batch_size=1", "train.steps=100"), 1, 8, 80, *more)
        return planned_tokens(capsys)

    of_all = tokens()
    monkeypatch.setattr("vidllm.pipeline.step_sizes.MOST_SAMPLES", 2)
    assert of_all < tokens() == tokens(False)
