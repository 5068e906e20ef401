"""The samples that most tests train on, and their media."""

import json
import os

from PIL import Image

from support import tiny
from vidllm.config import SourceConfig
from vidllm.data.dataset import Dataset


def llava_row(id_, medium, *texts):
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    kind = "image" if "png" in medium else "audio" if "wav" in medium else "video"
    return {"id": id_, "conversations": turns} | ({kind: medium} if medium else {})


# Two at a time, these make updates of: long video and text; text alone; image and video; two videos.
ROWS = [
    llava_row("long", "9s.mp4", "<video>\nwhat is in the video?", "a red ball moves, and then a blue ball moves"),
    llava_row("text", "", "why?", "it is"),
    llava_row("text-turns", "", "how many?", "one", "and then?", "two green"),
    llava_row("text-long", "", "what is a ball?", "a ball is a ball is a ball. " * 4),
    llava_row("image", "still.png", "what is in <image> it?", "blue"),
    llava_row("short", "1s.mp4", "<image>\nwhy?", "red"),
    llava_row("turns", "3s.mp4", "what moves?", "a ball", "how many?", "two"),
    llava_row("late-tag", "5s.mp4", "what is it?\n<video>", "é 猫 green"),
]
# Two at a time: a sound file and text; a silent video and one with sound; an image and text; sound alone.
HEARD_ROWS = [
    llava_row("tune", "tune.wav", "<audio>\nwhat is it?", "a ball"),
    *(ROWS[number] for number in (1, 5, 0, 4, 2, 6)),
    llava_row("late-tune", "tune.wav", "how many? <audio>", "two"),
]


def write_data(folder):
    """Write the media of ROWS, and ROWS as train.json. The videos of 3 and 9 seconds have sound."""
    folder.mkdir(exist_ok=True)
    for seconds in (1, 3, 5, 9):
        tiny.write_video(folder / f"{seconds}s.mp4", seconds, seed=seconds, sound=seconds in (3, 9))
    tiny.write_sound(folder / "tune.wav", tiny.tune(2.537))
    Image.fromarray(tiny.pictures(1, height=70, width=45)[0]).save(folder / "still.png")
    (folder / "train.json").write_text(json.dumps(ROWS, indent=1))
    return folder


def source(folder, rows, media_root, split="train"):
    """Write the rows, and return the override that makes them the only source."""
    (folder / f"{split}.json").write_text(json.dumps(rows))
    return f"data.{split}=[{{path: {folder / f'{split}.json'}, media_root: {media_root}}}]"


QUESTION = "what is in the video?"


def turns(answer, prompt=f"<video>\n{QUESTION}", roles=("user", "assistant")):
    return [{"role": roles[0], "content": prompt}, {"role": roles[1], "content": answer}]


def as_lines(items):
    return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in items)


def read(path, **settings):
    return list(Dataset([SourceConfig(path=str(path), **settings)], 0, "data.train"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def write_classes(folder, counts):
    """Write a folder of short clips for each class, and return the folder above them."""
    for place, (name, count) in enumerate(counts.items()):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            tiny.write_video(folder / name / f"{number}.mp4", 1 + number % 2, seed=100 * place + number)
    return folder
