"""Every field of a record is read, reported or refused, and each refusal's config lines mend it."""

import json
import re
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from support.data import as_lines, source, turns
from support.shards import write_shard
from vidllm.cli import app
from vidllm.config import SourceConfig
from vidllm.data.annotations import format_1
from vidllm.data.annotations.readers import json_files
from vidllm.data.annotations.records.field_mapping import FieldMapping, ReadOptions
from vidllm.data.annotations.records.media import SourceOptions
from vidllm.data.annotations.samples import to_sample
from vidllm.data.dataset import Dataset
from vidllm.errors import VidllmError
from vidllm.types import Message

QA = {"question": "why", "answer": "red"}
CLIP = {"video": "9s.mp4"}
GOOD = CLIP | QA


@pytest.fixture
def index(data, tmp_path):
    """Index some records, or a file's text, beside the tests' media."""
    shutil.copytree(data, tmp_path, dirs_exist_ok=True)

    def run(content, name="a.jsonl", resuming=False, **settings):
        if content is not None:
            (tmp_path / name).write_text(content if isinstance(content, str) else as_lines(content))
        return Dataset([SourceConfig(path=str(tmp_path / name), **settings)], 0, "data.train", resuming=resuming)

    return run


def said(sample):
    assert not sample.error, sample.error
    return [message.content.replace("<video>\n", "") for message in sample.messages]


def names(sample):
    return [[ref.name for ref in media.files] for media in sample.media]


def refusal(index, *arguments, **settings):
    """Return the settings that a refusal proposes: to read the field, and to ignore it."""
    with pytest.raises(VidllmError) as caught:
        index(*arguments, **settings)
    text = str(caught.value)
    mend = yaml.safe_load("\n".join(line for line in text.splitlines() if line.startswith("  ")))
    return mend, yaml.safe_load(re.search("`(ignore: .*)`", text)[1])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"video_id": "3s"}, ["3s"]),
        ({"Footage": "3s.mp4"}, ["3s.mp4"]),
        ({"src": "https://example.org/a.mp4?token=1"}, ["https://example.org/a.mp4?token=1"]),
        ({"video_paths": ["3s.mp4"]}, ["3s.mp4"]),
        ({"photo": "still"}, ["still"]),
        ({"frames": ["still.png", "still.png"]}, ["still.png", "still.png"]),
        ({"meta": {"Clip Name": "3s"}}, ["3s"]),
        ({"media": [{"type": "video", "path": "3s.mp4"}]}, ["3s.mp4"]),
        ({"where": "deep/frames"}, ["deep/frames"]),
        ({"key": 4010069381}, ["4010069381"]),
        ({"uid": "abcdef"}, ["deep/v_abcdef"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("tag", ["", "<video>"])
def test_a_field_that_names_a_media_file_is_refused_until_it_is_read(index, tmp_path, fields, expected, tag):
    (tmp_path / "deep/frames").mkdir(parents=True)
    for name in ("4010069381.MP4", "deep/v_abcdef.mkv", "deep/frames/1.png"):
        shutil.copy(tmp_path / "3s.mp4", tmp_path / name)
    rows = [fields | QA | {"question": f"{tag}why"}, QA]
    mend, ignore = refusal(index, rows)
    mended = index(rows, **mend)
    assert [names(sample) for sample in mended] == [[expected], []]
    assert [names(sample) for sample in index(rows, **ignore)] == [[], []]
    assert "names a media file" in index(rows, resuming=True).warnings[0]


@pytest.mark.parametrize(
    ("fields", "more"),
    [
        ({"options": ["A. red", "B. blue"], "answer": "B"}, {}),
        ({"alternatives": ["red", "blue"], "answer": "(B)"}, {}),
        ({"choices": {"B": "blue", "A": "red"}, "answer": "b"}, {}),
        ({"list": "A. red B. blue", "answer": "B."}, {}),
        ({"options": "red|blue", "answer": "B"}, {}),
        ({"meta": {"options": ["a) red", "b) blue"]}, "answer": "B"}, {}),
        ({"choices": {"text": ["red", "blue"], "label": ["A", "B"]}, "answer": "B"}, {}),
        ({"choices": [{"text": "blue", "label": "B"}, {"text": "red", "label": "A"}], "answer": "B"}, {}),
        ({"choices": {"1": "blue", "0": "red"}, "answer": 1}, {"answer_is": "index_from_0"}),
        ({"messages": turns("B", "why"), "question": None, "answer": None, "options": ["red", "blue"]}, {}),
        ({"question": turns("B", "why")[:1], "answer": turns("B")[1:], "options": ["red", "blue"]}, {}),
        ({"A": "red", "B": "blue", "answer": "B"}, {}),
        ({"option_a": "red", "option_b": "blue", "answer": "B"}, {}),
        ({"a0": "red", "a1": "blue", "answer": 1}, {"answer_is": "index_from_0"}),
        ({"pick 1": "red", "pick 2": "blue", "answer": "2"}, {"answer_is": "index_from_1"}),
        ({"endings": "['red', 'blue']", "answer": 1.0}, {"answer_is": "index_from_0"}),
    ],
    ids=str,
)
def test_a_choice_among_options_that_the_prompt_lacks_is_refused(index, fields, more):
    mend, ignore = refusal(index, [GOOD | fields, GOOD])
    mended = index([GOOD | fields, GOOD], **mend, **more)
    assert [said(sample) for sample in mended] == [["why\nA. red\nB. blue", "B"], ["why", "red"]]
    assert mended.warnings == index([GOOD | fields], **ignore).warnings == []


@pytest.mark.parametrize(
    "fields",
    [
        {"question": "How many balls?", "answer": "2", "tags": ["ball", "red", "indoors"]},
        {"question": "Which? A. red B. blue", "answer": "B", "options": ["red", "blue"]},
        {"question": "(a) The red.\n(b) The blue.", "answer": "(b)", "candidates": ["the red", "the blue"]},
        {"question": "Which floor?", "answer": "2", "tags": ["house", "indoors", "stairs"]},
        {"candidates": ["red", "blue"]},
        {"answer": "1", "span": [6, 9]},
        {"label": 7},
        {"answer": "No.", "label": False},
        {"rejected": "blue"},
        {"video_start": 6, "video_end": 9},
        {"thumbnail": "still.png"},
        {"duration": "short"},
        {"Start (s)": 6, "camelCase": "a"},
    ],
    ids=str,
)
def test_a_field_that_may_rightly_be_left_is_named_once_until_it_is_ignored(index, fields):
    unread = sorted(fields.keys() - QA.keys())
    found = index([GOOD | fields] * 3)
    [warning] = found.warnings
    assert sorted(yaml.safe_load(warning.splitlines()[-1])["ignore"]) == unread
    quiet = index([GOOD | fields] * 3, ignore=unread)
    assert quiet.warnings == [] and quiet.fingerprint == found.fingerprint
    assert (found[0].media[0].start, said(found[0])) == (None, [(QA | fields)[key] for key in QA])


@pytest.mark.parametrize(
    ("options", "answer", "expected"),
    [
        ({"B": "red", "C": "blue"}, "C", ["why\nB. red\nC. blue", "C"]),
        ("A. vitamin C. B. plan B. C. none", "none", ["why\nA. vitamin C.\nB. plan B.\nC. none", "C"]),
        (["A. red", "B. blue", "None"], "None", ["why\nA. red\nB. blue\nC. None", "C"]),
        (["A. Smith", "Jones"], "The answer is B.", ["why\nA. A. Smith\nB. Jones", "The answer is B."]),
    ],
)
def test_options_keep_their_own_letters(index, options, answer, expected):
    rows = [GOOD | {"options": options, "answer": answer}]
    assert said(index(rows, fields={"options": "options"})[0]) == expected
    if answer.startswith("The"):
        assert refusal(index, rows)[0] == {"fields": {"options": "options"}}


@pytest.mark.parametrize(
    "row",
    [QA | {"id": "3s"}, QA | {"id": "3s.mp4"}, {"messages": [turns("a", "why")[0] | {"video": "3s"}, turns("a")[1]]}],
)
def test_a_video_that_only_an_id_or_a_turn_names_is_not_lost(index, row):
    mend, ignore = refusal(index, [row])
    assert names(index([row], **mend)[0])[0][0].startswith("3s") and index([row], **mend).warnings == []
    assert said(index([row], **ignore)[0])[0] == "why"


def test_a_field_that_serves_twice_keeps_its_usual_meaning(index):
    row = GOOD | {"start": 6, "length": 2, "meta": {"items": "cups"}, "o": ["x", "y"], "tags": "['a', 'b']"}
    prompt = "{{ video }} {{ meta.items }} {{ tags | join('+') }} {% for line in options %}<{{ line }}>{% endfor %}"
    [sample] = index(
        [row], fields={"id": "video", "options": "o"}, templates={"prompt": prompt, "end": "{{ start + length }}"}
    )
    assert (sample.id, names(sample), sample.media[0].start, sample.media[0].end) == ("9s.mp4", [["9s.mp4"]], 6, 8)
    assert said(sample)[0] == "9s.mp4 cups a+b <A. x><B. y>"


def test_unread_fields_inside_turns_parts_and_shards_are_named(index, tmp_path):
    content = [{"type": "video", "video": "9s.mp4", "max_pixels": 2}, {"type": "text", "text": "why"}]
    row = {"messages": [{"role": "user", "content": content, "name": "a"}, {"role": "assistant", "content": "red"}]}
    assert index([row]).warnings[0].endswith("ignore: [messages.name, messages.content.max_pixels]")
    assert index([row], ignore=["messages.name", "messages.content.max_pixels"]).warnings == []
    members = {"0.json": json.dumps(QA).encode(), "0.npy": b""}
    write_shard(tmp_path / "a.tar", members | {"0.mp4": b""})
    assert index(None, "a.tar").warnings[0].endswith("ignore: [key.npy]")
    write_shard(tmp_path / "b.tar", members)
    assert index(None, "b.tar", **refusal(index, None, "b.tar")[1]).warnings == []


def test_check_and_training_name_an_unread_field_once(train, ranks, configure, config_file, data, tmp_path, warnings):
    from support import ranks as ranks_module

    rows = source(tmp_path, [GOOD | {"scene_notes": "x"}] * 3, data)
    done = CliRunner().invoke(app, ["check", "--config", str(config_file), rows], catch_exceptions=False)
    assert done.exit_code == 0 and " ".join(warnings).count("scene_notes") == 1
    [told] = ranks(1).run(ranks_module.train, configure(rows, "train.steps=2"))
    assert told.count("scene_notes") == 1


@pytest.mark.parametrize("mark", [{"label": False}, {"kto_tag": "FALSE"}, {"sample_weight": 0}, {"rejected": True}])
def test_a_record_that_is_not_to_be_learnt_is_refused_until_it_is_excluded(index, mark):
    rows = [GOOD | {"answer": "BAD"} | mark, GOOD]
    assert [said(sample) for sample in index(rows, **refusal(index, rows)[0])] == [["why", "red"]]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"loss": 0}, {"train": False}, {"loss_mask": "0"}])
def test_a_turns_weight_of_zero_is_honoured(index, mark):
    first, second = turns("WRONG", "why"), turns("red", "again")
    rows = [{"messages": [first[0] | mark, first[1] | mark, *second]}]
    settings = refusal(index, rows)[0] if "loss_mask" in mark else {}
    assert [message.is_trained_on for message in index(rows, **settings)[0].messages] == [False, False, False, True]


def test_a_chosen_answer_ends_its_conversation(index):
    rows = [{"messages": [*turns("hello", "hi"), {"role": "user", "content": "why"}], "rejected": "bad"}]
    rows[0]["chosen"] = {"from": "gpt", "value": "good"}
    mended = index(rows, **refusal(index, rows)[0])
    assert said(mended[0]) == ["hi", "hello", "why", "good"] and "rejected answer" in mended.warnings[0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tar", "a.csv"])
def test_a_list_of_captions_is_never_joined(index, tmp_path, name):
    row = CLIP | {"caption": ["a man cooks", "a chef"]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (tmp_path / "a.csv").write_text(f'video,caption\n9s.mp4,"{row["caption"]}"')
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    write_shard(tmp_path / "a.tar", {"0.json": json.dumps(row).encode(), "0.mp4": b"x"})
    with pytest.raises(VidllmError, match="a list of 2") as caught:
        index(None, name)
    each, first, together = (yaml.safe_load(line) for line in re.findall("`(.*?)`", str(caught.value)))
    assert [said(sample)[1] for sample in index(None, name, **each)] == row["caption"]
    assert [said(sample) for sample in index(None, name, **first)] == [["Describe the video.", "a man cooks"]]
    assert said(index(None, name, **together)[0])[1] == "a man cooks, a chef"


def test_for_each_takes_lists_of_objects_and_lists_side_by_side(index):
    pairs = [{"q": "why", "a": "red"}, {"q": "and?", "a": "blue"}]
    assert [said(sample) for sample in index([CLIP | {"QA": pairs}], for_each="QA")] == [
        ["why", "red"],
        ["and?", "blue"],
    ]
    assert said(index([CLIP | {"QA": pairs}], fields={"conversation": "QA"})[0]) == ["why", "red", "and?", "blue"]
    row = CLIP | {"spans": [[0, 2], [6, 9]], "sentences": ["a", "b"]}
    found = index(
        [row], for_each=["spans", "sentences"], fields={"start": "spans.0", "end": "spans.1", "answer": "sentences"}
    )
    assert [(s.media[0].start, s.media[0].end, said(s)[1]) for s in found] == [(0, 2, "a"), (6, 9, "b")]
    assert len({sample.location for sample in found}) == 2 and found.warnings == []


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": turns("red", [{"type": "video", **CLIP, "video_start": 6, "video_end": 9}, "why"])}, {}),
        ({"messages": turns("red", [{"type": "video", "start": "0:06", "end": 9}, "why"]), **CLIP}, {}),
        (QA | {"video": {"path": "9s.mp4", "start": 6, "end": 9}}, {}),
        (QA | {"video": {"path": "9s.mp4", "start": 6}, "end": 9}, {}),
        (GOOD | {"Start (s)": 6, "End (s)": 9}, {"fields": {"start": "Start (s)", "end": "End (s)"}}),
        (
            GOOD | {"From Frame": "30", "to": "45"},
            {"templates": {"start": "{{ record['From Frame'] | int / 5 }}", "end": "{{ to | int * 0.2 }}"}},
        ),
    ],
)
def test_clip_bounds_beside_the_path_or_named_by_the_source(index, row, settings):
    found = index([row], **settings)
    assert (found[0].media[0].start, found[0].media[0].end, said(found[0]), found.warnings) == (
        6,
        9,
        ["why", "red"],
        [],
    )


def test_templates_write_values_as_text_and_take_their_fields_out_of_the_usual_reading(index):
    row = CLIP | {"Context": "{{ 7 * 7 }} ${seed}", "question": "007", "start": 2, "end": 4}
    templates = {"prompt": "{{ Context }}: {{ question }}{% if hint %}!{% endif %}", "answer": "{{ start }}-{{ end }}"}
    [sample] = index([row], templates=templates)
    assert said(sample) == ["{{ 7 * 7 }} ${seed}: 007", "2-4"] and sample.media[0].start is None


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ question.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ cycler.__init__.__globals__ }}", "unsafe"),
        ("{{ tags.append(1) }}", "unsafe"),
        ("{% include 'a.jsonl' %}", "no loader"),
        ("{{ question * 10000000000 }}", "take only numbers"),
        ("{{ 9 ** 999999999 }}", "not allowed"),
        ("{{ tags }}", "is not text"),
        ("{{ tags.append }}", "unsafe"),
        ("{{ question | join(', ') }}", "not a list"),
        ("{{ nothing | join(', ') }}", "undefined"),
        ("{{ '2' + '3' }}", "take only numbers"),
        ("{{ question | float }}", "could not convert"),
        ("{{ nothing }}", "'nothing' is undefined"),
        ("{{ question", "not a valid Jinja template"),
    ],
)
def test_templates_are_sandboxed(index, template, message):
    with pytest.raises(VidllmError, match=rf"data\.train\.0\.templates\.prompt .*{message}"):
        index([GOOD | {"tags": ["a", "b"], "nothing": None}], templates={"prompt": template})


@pytest.mark.parametrize(
    ("row", "settings", "problem"),
    [
        (GOOD | {"answer": None, "description": "Subscribe!"}, {}, "no answer to learn"),
        (GOOD | {"answer": ["A dog.", "A puppy."]}, {}, "its answer is a list of 2"),
        (GOOD | {"question": ["why", "how"]}, {}, "its question is a list of 2"),
        ({"messages": turns(["dog", "puppy"], "why")}, {}, "its messages.content is a list of 2"),
        (CLIP | {"question": "why", "A": "red", "B": "blue", "correct": "B"}, {}, "no answer to learn"),
        (CLIP | {"messages": [*turns("a", "q"), {"role": "user", "content": "<video>"}]}, {}, "after its last answer"),
        ({"messages": [turns("a", "q")[0], turns("a")[1] | {"weight": 0.5}]}, {}, "a weight of 0.5"),
        ({"messages": [turns("a", "q")[0], turns("a")[1] | {"weight": 0}]}, {}, "nothing to learn"),
        (GOOD | {"Answer": "blue"}, {}, "the key answer twice"),
        (GOOD | {"start": "1,5"}, {}, "decimal comma"),
        (GOOD | {"o": ["x", "y"], "answer": 1}, {"fields": {"options": "o"}}, "counted from 0 or from 1"),
        (GOOD | {"o": ["B", "A"], "answer": "A"}, {"fields": {"options": "o"}}, "one option's letter and another's"),
        (GOOD | {"o": ["x", "y"], "answer": "C"}, {"fields": {"options": "o"}}, "none of its 2 options"),
    ],
)
def test_a_record_that_cannot_be_read_rightly_says_why(index, row, settings, problem):
    assert problem in index([GOOD, row], **settings)[1].error


def test_blanks_and_spare_names(index, tmp_path):
    blank = index("video,question,answer\n9s.mp4,why,red\n,and then?,blue\n", "a.csv")
    assert blank[0].media and "its video is blank" in blank[1].error
    assert not index([CLIP | QA, QA | {"video": None}])[1].error
    assert "description is used as the answer" in index([CLIP | {"question": "q", "description": "d"}]).warnings[0]
    empty = index([{"messages": [*turns("", "q"), *turns("a", "q")]}])
    assert [m.is_trained_on for m in empty[0].messages] == [
        False,
        False,
        False,
        True,
    ] and "empty answer" in empty.warnings[0]
    for row in ({"image": "still.png", "file_name": "still.png"}, {"file_name": "still.png"}):
        [sample] = index([row | {"caption": "red"}])
        assert (names(sample), said(sample)) == ([["still.png"]], ["Describe the image.", "red"])
    pq.write_table(pa.Table.from_pylist([{"video": b"9s.mp4", "caption": "café".encode()}]), tmp_path / "a.parquet")
    assert said(index(None, "a.parquet")[0])[1] == "café"
    with pytest.raises(VidllmError, match=r"fields\.video is vidoe, but no record has such a field"):
        index([QA], fields={"video": "vidoe"})


def test_reasoning_tools_and_a_pairs_system_prompt_are_kept(index):
    call = {"id": "c1", "type": "function", "function": {"name": "zoom", "arguments": '{"t": 2}'}}
    messages = [
        {"role": "user", "content": "why"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "hm"},
        {"role": "tool", "content": "red", "tool_call_id": "c1"},
    ]
    tools = [{"type": "function", "function": {"name": "zoom"}}]
    found = index(
        [{"messages": messages, "tools": tools}, {"conversation": [{"system": "S", "human": "q", "assistant": "a"}]}]
    )
    _, answer, result = found[0].messages
    assert json.loads(answer.tool_use)["tool_calls"][0]["function"] == {"name": "zoom", "arguments": {"t": 2}}
    assert (answer.reasoning_content, answer.is_trained_on, json.loads(found[0].tools)) == ("hm", True, tools)
    assert result == Message("tool", "red", tool_use='{"tool_call_id": "c1"}')
    assert said(found[1]) == ["S", "q", "a"] and found.warnings == []


def test_quotation_marks_in_tables(index):
    captions = ['"Hello she says', '"Hi" he says', 'a screen of 55"']
    for some in (captions, captions[::2]):
        found = index("video\tcaption\n" + "".join(f"9s.mp4\t{caption}\n" for caption in some), "a.tsv")
        assert [said(sample)[1] for sample in found] == some
    assert said(index('video\tcaption\n9s.mp4\t"a ""red"" ball"\n', "a.tsv")[0])[1] == 'a "red" ball'
    swallowed = index('video,caption\n9s.mp4,ok\n9s.mp4,"Hello\n1s.mp4,a man\n9s.mp4,55"\n', "a.csv")
    assert "runs on over the rows below it" in swallowed[1].error
    assert said(index("Clip;Label\n9s.mp4;cat\n", "a.csv", fields={"video": "Clip", "answer": "Label"})[0])[1] == "cat"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '[\n{"a": 1},\n]', r"a\.json:3: .*trailing comma"),
        ("a.json", '[{"a": [1,\n]}]', r"a\.json:2: .*trailing comma"),
        ("a.jsonl", '{"a": 1},\n{"a": 1}', r"a\.jsonl:1: .*trailing comma"),
        ("a.json", '[{"a": 1} // one\n]', "comment"),
        ("a.json", "```json\n[]\n```", "Markdown fence"),
        ("a.jsonl", "{'a': 1}", "single quotes"),
        ("a.jsonl", '{"question": "q", "answer": "a", "answer": "b"}', "the key answer twice"),
        ("a.yaml", "datasets:\n- json_path: a.json\n  json_path: b.json", r"a\.yaml:3: .*duplicate key json_path"),
        ("a.yaml", "datasets:\n\t- json_path: a.json", "has a tab"),
        (
            "a.jsonl",
            json.dumps(GOOD | {"answer": "a" * json_files.MAX_RECORD_CHARACTERS}),
            "over 8,388,608 characters",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_slip_in_a_file_is_named(index, name, text, message):
    with pytest.raises(VidllmError, match=message):
        index(text, name)


def test_joined_files_stars_in_folders_and_hard_links(index, tmp_path):
    assert len(index(f"\ufeff{json.dumps(QA)}\n" * 2)) == 2
    for folder in ("m10x", "m2x"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.json").write_text(json.dumps(QA | {"id": folder}))
    assert [sample.id for sample in index(None, "m*x/a.json")] == ["m2x", "m10x"]
    (tmp_path / "0.txt").write_text("red")
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        for key in "01":
            (tmp_path / f"{key}.mp4").hardlink_to(tmp_path / "9s.mp4")
            shard.add(tmp_path / f"{key}.mp4", f"{key}.mp4")
            shard.add(tmp_path / "0.txt", f"{key}.txt")
    first, second = (sample.media[0].files[0] for sample in index(None, "a.tar"))
    assert (first.offset, first.size) == (second.offset, second.size)


texts = st.sampled_from(["why", " red ", "<video> a", "a\n<image>", 3])
parts = st.lists(
    st.sampled_from([{"type": "video"}, {"type": "image", "image": "a.png"}, {"type": "text", "text": "a"}])
)
conversations = st.lists(st.tuples(texts | parts, texts), min_size=1, max_size=3).map(
    lambda pairs: [turn for asked, answer in pairs for turn in turns(answer, asked)]
)
media = st.sampled_from(["a.mp4", ["a.mp4", "b.mp4"], ["a.png", "b.png"], [["a.png"]], {"path": "a.mp4"}, None])
usual_records = st.builds(
    lambda words, more: words | more,
    st.fixed_dictionaries({"messages": conversations})
    | st.fixed_dictionaries({"question": texts, "answer": texts}, optional={"history": st.just([["q", "a"]])})
    | st.fixed_dictionaries({"instruction": texts, "input": texts, "output": texts})
    | st.fixed_dictionaries({"prompt": st.just(turns("a", "q")[:1]), "completion": st.just(turns("a")[1:])})
    | st.fixed_dictionaries({"Caption": texts}),
    st.fixed_dictionaries(
        {},
        optional={"Video": media, "path": st.just("c.mp4"), "image": st.just("c.png"), "system": texts, "id": texts}
        | {"start": st.sampled_from([1, "0:02", None]), "end_time": st.just(5), "duration": texts, "other": texts},
    ),
)


@given(usual_records)
def test_a_record_that_format_1_read_rightly_gives_the_same_sample(row):
    config = SourceConfig(path="a.json")
    options = SourceOptions(config, "root", FieldMapping(config, "", ReadOptions()), ReadOptions())
    before, now = (read(row, 0, "", options) for read in (format_1.to_sample, to_sample))
    assert before.error or now == before


def test_a_label_of_0_refuses_a_source_unless_it_is_a_class(index):
    def rows(*pairs):
        return [CLIP | {"question": "why", "answer": answer, "label": label} for answer, label in pairs]

    kto = rows(("it is red", 1), ("it is blue", 0), ("a ball", 1))
    with pytest.raises(VidllmError, match=r"exclude: \{label: 0\}"):
        index(kto)
    assert [said(sample)[1] for sample in index(kto, exclude={"label": 0})] == ["it is red", "a ball"]
    assert len(index(rows(("cat", 0), ("dog", 1), ("cat", 0)))) == len(index(rows(("a", 0), ("b", 1), ("c", 2)))) == 3


@pytest.mark.parametrize("settings", [{}, {"ignore": ["objects"]}])
def test_ms_swifts_grounding_placeholders_are_never_trained_on(index, settings):
    objects = {"ref": ["the kite"], "bbox": [[100, 100, 400, 300]]}
    row = {"images": ["still.png"], "messages": turns("<bbox>", "<image>Find <ref-object>"), "objects": objects}
    with pytest.raises(VidllmError, match="placeholder <ref-object>"):
        index([row], **settings)


def test_tool_calls_that_are_turns_of_their_own_are_read_as_an_answers(index):
    call = {"name": "zoom", "arguments": {"t": 2}}
    asked, result, answer = turns("red", "why")[0], {"content": "a ball"}, turns("red")[1]
    usual = [asked, {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}]
    swift = [asked, {"role": "tool_call", "content": json.dumps(call)}]
    [expected] = index([{"messages": [*usual, result | {"role": "tool"}, answer]}])
    [found] = index([{"messages": [*swift, result | {"role": "tool_response"}, answer]}])
    assert found.messages == expected.messages and "zoom" in found.messages[1].tool_use


def test_a_list_of_data_sets_is_named_as_such(index):
    with pytest.raises(VidllmError, match=r"dataset_info\.json, which only lists data sets"):
        index(json.dumps({"mine": {"file_name": "mine.json", "formatting": "sharegpt"}}), "dataset_info.json")


def test_a_list_of_frames_takes_its_rate_from_its_part_or_a_named_field(index):
    frames = ["still.png"] * 3
    content = [{"type": "video", "video": frames, "sample_fps": 0.5}, {"type": "text", "text": "why"}]
    found = index([{"messages": turns("red", content)}])
    assert found[0].media[0].frame_rate == 0.5 and not found.warnings
    assert index([QA | {"video": frames, "rate": 30}], fields={"frame_rate": "rate"})[0].media[0].frame_rate == 30
