"""Read the records that are published for reinforcement learning: Video-R1's, Time-R1's, EasyR1's and TRL's."""

import copy
import math
from typing import Any

from vidllm.data.annotations.record import Record, parse_list
from vidllm.data.annotations.records.field_mapping import DEFAULT_FIELDS, FieldMapping
from vidllm.errors import BadSample

_OF_VIDEO_R1 = ("problem_type", "data_type", "data_source", "process", "reward", "select")
_OF_TIME_R1 = ("difficulty", "pred", "video_start", "video_end")
_WHEN = 'When does this happen in the video? "{}"\nGive its start and its end in seconds, as in "2.5 to 7.0".'


def add_usual_fields(record: Record, mapping: FieldMapping) -> FieldMapping:
    """Give a record the usual fields that it lacks, from those of these forms. Return the mapping that reads it."""
    _offer(record, mapping, "id", "problem_id", "qid")
    if mapping.name_of(record, "conversation"):
        return mapping
    _offer(record, mapping, "question", "problem")
    _offer(record, mapping, "answer", "solution")
    if "sentence" in record.fields and "timestamp" in record.fields:
        _add_time_r1(record, mapping)
    if "problem_type" in record.fields:
        record.pass_over(_OF_VIDEO_R1)
        if not mapping.options and record.find(("options",)):
            mapping = copy.copy(mapping)
            mapping.options = ["options"]
    return mapping


def _offer(record: Record, mapping: FieldMapping, role: str, *names: str) -> None:
    if _lacks(record, mapping, role) and record.find(names):
        record.fields[DEFAULT_FIELDS[role][0]] = record.first(names)


def _lacks(record: Record, mapping: FieldMapping, role: str) -> bool:
    return not mapping.name_of(record, role)


def _add_time_r1(record: Record, mapping: FieldMapping) -> None:
    if _lacks(record, mapping, "question") and record.find(("sentence",)):
        record.fields["question"] = _WHEN.format(record.get("sentence"))
    if _lacks(record, mapping, "answer") and record.find(("timestamp",)):
        span = parse_list(record.get("timestamp"))
        times = list(map(_number, span)) if isinstance(span, list) else []
        if len(times) != 2 or not 0 <= times[0] < times[1] < math.inf:
            raise BadSample(f"its timestamp is {span!r:.60}, not a start and a later end in seconds.")
        record.fields["answer"] = f"{round(times[0], 3)} to {round(times[1], 3)}"
    start, end, duration = (_number(record.peek(name)) for name in ("video_start", "video_end", "duration"))
    # In the published set they say where the file was cut from, and `duration` is the file's own.
    if not math.isclose(end - start, duration, abs_tol=0.5):
        _offer(record, mapping, "start", "video_start")
        _offer(record, mapping, "end", "video_end")
    record.pass_over(_OF_TIME_R1)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
