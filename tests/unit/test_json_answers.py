"""Objects and lists as answers."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import as_lines, turns
from vidllm.config import SourceConfig
from vidllm.data.annotations.records.field_mapping import ReadOptions
from vidllm.data.dataset import Dataset

OBJECT = {"reason": "it's 打架 <b>", "fight": True, "boxes": [[1, 2.5]], "who": None}


def read(folder, rows, options=None, **settings):
    (folder / "a.jsonl").write_text(as_lines(rows))
    return Dataset([SourceConfig(path=str(folder / "a.jsonl"), **settings)], 0, "data.train", options)


@pytest.mark.parametrize(
    "value", [OBJECT, [OBJECT, OBJECT], [OBJECT], [[0, 3], [10, 40]], [[0, 3]], [3, 4], {"type": "jab"}]
)
def test_they_are_trained_on_as_json_with_their_order_and_letters(tmp_path, value):
    rows = [{"question": "why", "answer": value}, {"messages": turns(value, "why")}]
    dataset = read(tmp_path, rows)
    assert [sample.answer for sample in dataset] == [json.dumps(value, ensure_ascii=False)] * 2
    assert not dataset.warnings


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_short_lists_are_json_too_in_a_source_that_has_longer_ones(tmp_path, suffix):
    lists = [["fight"], [], ["fight", "referee"]]
    rows = [{"question": "why", "answer": labels} for labels in lists]
    assert "If they are alternatives" in read(tmp_path, rows).warnings[0]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    dataset = Dataset([SourceConfig(path=str(tmp_path / f"a.{suffix}"), fields={"answer": "answer"})], 0, "data.train")
    assert [json.loads(sample.answer) for sample in dataset] == lists and not dataset.warnings
    assert read(tmp_path, rows[:1])[0].answer == "fight"


@pytest.mark.parametrize("value", [["yes", "yes", "yeah"], ["A dog runs.", "A puppy runs."], {"score": float("nan")}])
def test_alternatives_and_what_json_cannot_hold_are_refused(tmp_path, value):
    assert read(tmp_path, [{"question": "why", "answer": answer} for answer in ("red", value)])[1].error


def test_tojson_writes_the_same_and_an_earlier_run_keeps_its_own(tmp_path):
    rows = [{"question": "why", "ann": {"reason": "it's 打", "fight": True}}]
    templates = {"answer": "{{ ann | tojson }}"}
    assert read(tmp_path, rows, templates=templates)[0].answer == """{"reason": "it's 打", "fight": true}"""
    earlier = read(tmp_path, rows, ReadOptions(format=3), templates=templates)
    assert earlier[0].answer == r'{"fight": true, "reason": "it\u0027s \u6253"}'
