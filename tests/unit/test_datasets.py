"""The manual's sources for published data sets, on made-up records in their published forms."""

import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from support.launching import ROOT
from support.media import read_evenly
from vidllm.config.loading import load_config
from vidllm.data.dataset import Dataset

BLOCKS = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/datasets.md").read_text(), re.DOTALL)
LETTER = "\nAnswer with the option's letter."
THINK = "Think between <think> and </think>, and then answer between <answer> and </answer>."
WHOLE = [0.4, 1.4, 2.4]
CUT_FROM = {"category": 9, "url": "https://example.org/watch?v=1", "start time": 1.5, "end time": 149.4}
R1 = {"data_source": "STAR", "reward": 1.0, "select": True}

# For each block: its files, where its media lie, and each sample's prompt, answer and frame times.
PUBLISHED = [
    (
        {
            f"LLaVA-Video-178K/0_30_s_academic_v0_1/0_30_s_academic_{kind}_processed.json": [
                {
                    "id": "X1",
                    "conversations": [{"from": "human", "value": f"<image>\n{asked}"}, {"from": "gpt", "value": said}],
                    "data_source": "0_30_s_academic_v0_1",
                    "video": "academic_source/Charades/X1.mp4",
                }
            ]
            for kind, asked, said in [("mc_qa", "Who?\nA. a cat\nB. a dog", "B."), ("v0_1_cap", "Tell me.", "A dog.")]
        },
        ["LLaVA-Video-178K/0_30_s_academic_v0_1/academic_source/Charades/X1.mp4"],
        [("Who?\nA. a cat\nB. a dog", "B.", WHOLE), ("Tell me.", "A dog.", WHOLE)],
    ),
    (
        {"VideoInstruct-100K/VideoInstruct100K.json": [{"q": "Why?", "a": "So.", "video_id": f"v_{n}"} for n in "xy"]},
        ["VideoInstruct-100K/videos/v_x.mp4", "VideoInstruct-100K/videos/v_y.mkv"],
        [("Why?", "So.", WHOLE)] * 2,
    ),
    (
        {
            "nextqa/train.csv": "video,frame_count,width,height,question,answer,qid,type,a0,a1,a2,a3,a4\n"
            "4010000001,15,64,48,how many cups are there,3,6,DC,3,two,one,four,six\n",
            "nextqa/map_vid_vidorID.json": {"4010000001": "1106/4010000001", "5": "0001/5"},
        },
        ["nextqa/NExTVideo/1106/4010000001.mp4"],
        [(f"how many cups are there?\nA. 3\nB. two\nC. one\nD. four\nE. six{LETTER}", "D", WHOLE)],
    ),
    (
        {
            "activitynet-qa/train_q.json": [
                {"video_name": "-ab.c", "question": asked, "question_id": f"v_-ab.c_{n}"}
                for n, asked in enumerate(["is it day", "how many people"])
            ],
            "activitynet-qa/train_a.json": [
                {"answer": "2", "type": 7, "question_id": "v_-ab.c_1"},
                {"answer": "yes", "type": 3, "question_id": "v_-ab.c_0"},
            ],
        },
        ["activitynet-qa/videos/v_-ab.c.webm"],
        [("is it day?", "yes", WHOLE), ("how many people?", "2", WHOLE)],
    ),
    (
        {
            "Video-MME/videomme/test-00000-of-00001.parquet": [
                {"video_id": "001", "duration": "short", "domain": "Knowledge", "sub_category": "History"}
                | {"url": "https://example.org/watch?v=fF", "videoID": "fF", "question_id": "001-1"}
                | {"task_type": "Counting", "question": "Which?", "options": ["A. Cups.", "B. Pots."], "answer": "B"}
            ]
        },
        ["Video-MME/data/fF.mp4"],
        [(f"Which?\nA. Cups.\nB. Pots.{LETTER}", "B", WHOLE)],
    ),
    (
        {
            "MVBench/json/action_sequence.json": [
                {"video": "Z1.mp4", "question": "Which letter?", "candidates": ["b", "a", "3"], "answer": answer}
                | {"start": 1.0, "end": 3.0}
                for answer in ("a", "3")
            ]
        },
        ["MVBench/video/star/Charades_v1_480/Z1.mp4"],
        [(f"Which letter?\nA. b\nB. a\nC. 3{LETTER}", letter, WHOLE[1:]) for letter in "BC"],
    ),
    (
        {
            "MSR-VTT/train_val_videodatainfo.json": {
                "info": {"year": "2016"},
                "videos": [
                    CUT_FROM | {"video_id": f"video{n}", "split": split, "id": n}
                    for n, split in enumerate(["train", "validate"])
                ],
                "sentences": [{"caption": f"clip {n}", "video_id": f"video{n % 2}", "sen_id": n} for n in range(3)],
            }
        },
        ["MSR-VTT/TrainValVideo/video0.mp4"],
        [("Describe the video.", f"clip {n}", WHOLE) for n in (0, 2)],
    ),
    (
        {
            "MSR-VTT/msrvtt_train_7k.json": [
                {"video_id": "video0", "video": "video0.mp4", "caption": ["a", "b"], "source": "MSR-VTT", "id": 0}
                | CUT_FROM
            ]
        },
        ["MSR-VTT/video/video0.mp4"],
        [("Describe the video.", caption, WHOLE) for caption in "ab"],
    ),
    (
        {
            "Video-R1-data/Video-R1-COT-165k.json": [
                {"problem_id": 1, "problem": "Who?", "data_type": "video", "problem_type": "multiple choice"}
                | {"options": ["A. a cat", "B. a dog"], "process": "<think>It barks.</think>"}
                | {"solution": "<answer>B</answer>", "path": "./STAR/a.mp4", **R1},
                {"problem_id": 2, "problem": "How many?", "data_type": "image", "problem_type": "numerical"}
                | {"options": [], "solution": "<answer>4</answer>", "path": "./Math/b.png", **R1},
            ]
        },
        ["Video-R1-data/STAR/a.mp4", "Video-R1-data/Math/b.png"],
        [
            (f"Who?\nA. a cat\nB. a dog\n{THINK}", "<think>It barks.</think>\n<answer>B</answer>", WHOLE),
            (f"How many?\n{THINK}", "<answer>4</answer>", [0]),
        ],
    ),
]


@pytest.mark.parametrize(
    ("block", "published"),
    list(zip(BLOCKS, PUBLISHED, strict=True)),
    ids=[next(iter(files)) for files, *_ in PUBLISHED],
)
def test_the_manuals_source_reads_the_published_form(block, published, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files, media, expected = published
    for name in [*files, *media]:
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if name in media:
            shutil.copy(data / ("still.png" if name.endswith(".png") else "3s.mp4"), path)
        elif name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(files[name]), path)
        else:
            path.write_text(files[name] if name.endswith(".csv") else json.dumps(files[name]))
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"data": {"train": [yaml.safe_load(block)]}}))
    index = Dataset(load_config("run.yaml").data.train, 0, "data.train")
    assert index.warnings == [] and [sample.error for sample in index] == [None] * len(expected)
    found = [
        (*(message.content for message in sample.messages), read_evenly(*sample.media).times.tolist())
        for sample in index
    ]
    assert found == [(f"<video>\n{asked}", said, times) for asked, said, times in expected]
