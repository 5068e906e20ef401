"""The same samples, in every form that people keep them in."""

import csv
import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vidllm
from support.data import QUESTION, as_lines, llava_row, read, turns
from support.shards import write_shard
from vidllm.config import SourceConfig
from vidllm.data.annotations import sources
from vidllm.data.annotations.readers import json_files
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.dataset import Dataset
from vidllm.errors import VidllmError
from vidllm.types import Message

PAIRS = [("3s.mp4", 'a "red" ball, é 猫'), ("5s.mp4", "one\ntwo; blue")]


def typed(answer, **video):
    return turns([{"type": "text", "text": answer}], [{"type": "video"} | video, {"type": "text", "text": QUESTION}])


ROW_FORMS = {
    "llava": lambda v, a: llava_row(7, v, f"<image>\n{QUESTION}", a),
    "no-tag": lambda v, a: {"video": [v], "conversations": turns(a, QUESTION, ("HUMAN", "Gpt"))},
    "messages": lambda v, a: {"messages": turns(a), "videos": [v]},
    "typed": lambda v, a: {"messages": typed(a, video=v)},
    "typed-apart": lambda v, a: {"messages": typed(a), "videos": [v]},
    "swift": lambda v, a: {"query": f"<video>\n{QUESTION}", "response": a, "videos": v},
    "question": lambda v, a: {"Video": v, "Question": QUESTION, "Answer": a},
    "caption": lambda v, a: {"video": v, "caption": a},
}


def rows(form):
    return [ROW_FORMS[form](video, answer) for video, answer in PAIRS]


def as_csv(items, separator=","):
    writer = csv.DictWriter(text := io.StringIO(), list(items[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(items)
    return text.getvalue()


def test_every_form_gives_the_same_loss(train, configure, data, tmp_path):
    for form in ROW_FORMS:
        (tmp_path / f"{form}.json").write_text(json.dumps(rows(form)))
    (tmp_path / "lines.jsonl").write_text(as_lines(rows("llava")))
    for form in ("question", "caption"):
        (tmp_path / f"{form}.csv").write_text(as_csv(rows(form)))
    for form in ("question", "caption", "messages"):
        pq.write_table(pa.Table.from_pylist(rows(form)), tmp_path / f"{form}.parquet")
    for form in ("llava", "typed", "question"):
        members = {f"{n}.json": json.dumps(row).encode() for n, row in enumerate(rows(form))}
        members |= {f"{n}.mp4": (data / video).read_bytes() for n, (video, _) in enumerate(PAIRS)}
        write_shard(tmp_path / f"{form}.tar", members)
    members = {name: b'{"status": "success"}' if "json" in name else value for name, value in members.items()}
    write_shard(tmp_path / "video2dataset.tar", members | {f"{n}.txt": a.encode() for n, (_, a) in enumerate(PAIRS)})
    halves = [{"json_path": "llava.json", "sampling_strategy": strategy} for strategy in ("first:50%", "end:1")]
    (tmp_path / "mixture.yaml").write_text(yaml.safe_dump({"datasets": halves}))
    files = sorted(tmp_path.iterdir())
    listed = [{"path": str(file), "media_root": str(data), "caption_prompt": QUESTION} for file in files]

    for video, _ in PAIRS:
        (tmp_path / video[:2]).mkdir()
        for number, frame in enumerate(vidllm.read_video(data / video).frames, 8):
            Image.fromarray(frame).save(tmp_path / video[:2] / f"{number}.png")
    frames = {"folders": ["3s", "5s"], "lists": [[f"{s}s/{n + 8}.png" for n in range(s)] for s in (3, 5)]}
    for form, videos in frames.items():
        content = [{"messages": turns(answer), "videos": [v]} for v, (_, answer) in zip(videos, PAIRS, strict=True)]
        (tmp_path / f"{form}.json").write_text(json.dumps(content))
        listed.append({"path": str(tmp_path / f"{form}.json")})

    # At a rate of zero, each update is one source's two samples through the same weights.
    metrics = train(2, configure(f"data.train={json.dumps(listed)}", "train.steps=null", "train.lr={connector: 0}"))
    assert len(metrics) == len(listed) == 21
    assert {(row["loss"], row["grad_norm"], row["frames"]) for row in metrics} == {
        (metrics[0]["loss"], metrics[0]["grad_norm"], 8)
    }


SAVED = {
    "bom-crlf-blank.jsonl": "\ufeff" + as_lines(rows("question")).replace("\n", "\r\n\r\n"),
    "lines-as.json": as_lines(rows("question")),
    "indented.json": "\ufeff" + json.dumps(rows("question"), indent=2).replace("\n", "\r\n"),
    "backslashes.json": json.dumps([row | {"Video": f".\\{row['Video']}"} for row in rows("question")]),
    "excel.csv": "\ufeff" + as_csv(rows("question"), ";").replace("\n", "\r\n") + ";;\r\n",
    "title.csv": "My data\n\n" + as_csv(rows("question")),
    "tabs.TSV": as_csv(rows("question"), "\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(name, data, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    found = [
        (s.messages, s.media[0].files[0].path.replace("/./", "/")) for s in read(tmp_path / name, media_root=str(data))
    ]
    asked = Message("user", f"<video>\n{QUESTION}")
    assert found == [((asked, Message("assistant", answer)), str(data / video)) for video, answer in PAIRS]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[\n{"a": 1},\n{"a": 1,}]', r"a\.json:3: not valid JSON"),
        ("a.jsonl", b'{"a": 1}\n{"a": "\xe9"}', r"a\.jsonl:2: the text is not UTF-8"),
        ("a.json", "[]".encode("utf-16"), "not UTF-8"),
        ("a.json", b"[" * 100_000, "nested"),
        ("a.json", b"[]", "gives no samples"),
        ("a.json", b'[{"clip": "a.mp4", "grade": 3}]', "no answer to learn. Its fields are clip, grade"),
        ("a.csv", b"clip,label\na.mp4,3", "no header names the columns"),
        ("a.csv", b'video,caption\na.mp4,"open\nb.mp4,x', r"a\.csv:2: .*Close each quoted cell"),
        ("a.parquet", b"PAR1", "not a Parquet file"),
        ("a.yaml", b"datasets: [{json_pth: a.json}]", "Did you mean json_path"),
        ("a.pkl", b"", "cannot read"),
        ("a.json", json.dumps(rows("llava")).encode(), "Set media_root"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause_and_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(VidllmError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": turns("a", "<video><video>"), "videos": ["1s.mp4"]}, "2 <video> tags but 1 video"),
        ({"messages": turns("a", roles=("user", "judge"))}, "the role 'judge'"),
        ({"messages": turns(""), "video": "1s.mp4"}, "no answer"),
        ({"messages": turns("a", roles=("assistant", "user"))}, "no user turn before"),
        ({"messages": turns("a", roles=("system", "assistant"))}, "no user turn before"),
        ({"messages": turns("a"), "video": float("nan")}, "not a path"),
        ({"messages": turns("a"), "video": "1s.mp4", "start": 3, "end": 2}, "not after its start"),
        (None, "not an object"),
    ],
)
def test_a_bad_row_costs_one_sample(row, problem, data, tmp_path):
    (tmp_path / "a.jsonl").write_text(as_lines([*rows("llava"), row]))
    *good, bad = read(tmp_path / "a.jsonl", media_root=str(data))
    assert [sample.error for sample in good] == [None, None]
    assert problem in bad.error and bad.location.endswith("a.jsonl:3") and bad.id == 2


def test_rows_on_one_line_have_places_of_their_own(data, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(rows("llava")))
    places = [sample.location for sample in read(tmp_path / "a.json", media_root=str(data))]
    assert places == [f"{tmp_path}/a.json:1", f"{tmp_path}/a.json:1 (row 2)"]


def test_several_media_a_system_prompt_and_a_clip(data, tmp_path):
    row = {"system": "be brief", "messages": turns("a", "<video> and <image> and <video>"), "images": ["still.png"]}
    row |= {"videos": ["9s.mp4", "5s.mp4"], "start": ["0:02", None], "end": [4.5, None]}
    (tmp_path / "a.json").write_text(json.dumps([row]))
    [sample] = read(tmp_path / "a.json", media_root=str(data))
    assert [message.role for message in sample.messages] == ["system", "user", "assistant"]
    expected = [("9s.mp4", 2, 4.5), ("still.png", None, None), ("5s.mp4", None, None)]
    assert [(media.files[0].name, media.start, media.end) for media in sample.media] == expected


def test_strategies_and_weights(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(as_lines(llava_row(f"{name}{n}", "", "q", "a") for n in range(10)))
    chosen = [sample.id for sample in read(tmp_path / "a.jsonl", sampling_strategy="random:25%")]
    assert len(set(chosen)) == 3 and chosen != ["a0", "a1", "a2"]
    weights = {"a": 2, "b": 0.5}
    index = Dataset([SourceConfig(path=str(tmp_path / f"{n}.jsonl"), weight=w) for n, w in weights.items()], 0, "")
    schedule = GlobalBatchSampler(index.parts, 25, 0, True, None, 2)
    epochs = [sorted(index[number].id for number in schedule.indices(step)) for step in (1, 2)]
    assert all(ids[:20] == sorted([f"a{n}" for n in range(10)] * 2) and len(set(ids[20:])) == 5 for ids in epochs)
    assert epochs[0] != epochs[1] and schedule.steps == 2


def test_the_index_is_cached_until_its_file_changes(data, tmp_path, monkeypatch):
    path = shutil.copy(data / "train.json", tmp_path)
    first = read(path, media_root=str(data))
    with monkeypatch.context() as patch:
        patch.delattr(sources.Source, "read")
        assert read(path, media_root=str(data)) == first
    (tmp_path / "train.json").write_text((data / "train.json").read_text().replace("red", "tan"))
    assert read(path, media_root=str(data))[5].messages[-1].content == "tan"


values = st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@given(st.lists(st.dictionaries(st.text(), values, max_size=3), max_size=6), st.integers(1, 40), st.booleans())
def test_streaming_json_equals_the_standard_librarys(tmp_path_factory, items, block, listed):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    path.write_text(json.dumps(items, indent=1) if listed else as_lines(items))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_BLOCK", block)
        assert [row for _, row in json_files.read_json(path)] == items
