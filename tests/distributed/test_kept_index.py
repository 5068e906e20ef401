"""A run keeps a copy of its index, so it resumes with the samples that it began with."""

import shutil
from functools import partial

import pytest

from support.data import ROWS, source, write_data
from support.faults import stopping_after, with_another_parser
from support.runs import assert_same_run
from vidllm.data.splits import History, read_splits
from vidllm.errors import VidllmError


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_run_resumes_without_reading_its_records_again(train, configure, plain, tmp_path, has_moved):
    folder = write_data(tmp_path / "first")

    def config():
        return configure(f"data.train=[{{path: {folder / 'train.json'}}}]", f"output_dir={tmp_path / 'run'}")

    train(1, config(), partial(stopping_after, 2))
    if has_moved:
        folder = shutil.move(folder, tmp_path / "second")
    assert_same_run(train(2, config(), with_another_parser), plain())


def test_changed_records_are_not_hidden_by_the_copy(train, configure, data, tmp_path):
    config = configure(source(tmp_path, ROWS, data))
    train(1, config, partial(stopping_after, 1))
    source(tmp_path, ROWS[::-1], data)
    with pytest.raises(VidllmError, match=r"samples or weights of data\.train have changed"):
        train(1, config)


@pytest.mark.parametrize("content", [None, b"", b"ARROW1 and no more"])
def test_a_lost_copy_is_made_again(configure, tmp_path, content):
    config = configure()
    first = read_splits(config, History())
    first.keep_indexes(tmp_path)
    [copy] = tmp_path.glob("index/*.arrow")
    copy.unlink()
    if content is not None:
        copy.write_bytes(content)
    read_splits(config, History(is_resuming=True, run=tmp_path)).keep_indexes(tmp_path)
    with with_another_parser():
        assert list(read_splits(config, History(is_resuming=True, run=tmp_path)).train) == list(first.train)


def test_no_secret_in_a_url_reaches_the_runs_folder(configure, data, tmp_path):
    rows = [*ROWS, ROWS[0] | {"video": "https://videos.invalid/a.mp4?token=hunter2"}]
    (run := tmp_path / "run").mkdir()
    read_splits(configure(source(tmp_path, rows, data)), History()).keep_indexes(run)
    assert not any(b"hunter2" in file.read_bytes() for file in run.rglob("*") if file.is_file())
