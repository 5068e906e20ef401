"""Teach a composed model, with real weights, the colour and the digit that are spoken in clips of the GRID corpus.

CLIPS holds one speaker's videos under the corpus's names, which spell the words. The run is the `hearing` recipe, and
then the same with `video.sound=false`. Further arguments are overrides for both.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import vidllm

RECIPE = Path(__file__).parents[2] / "configs" / "hearing.yaml"
QUESTION = "Which colour and digit?"
COLOURS = {"b": "blue", "g": "green", "r": "red", "w": "white"}
DIGITS = {"z": "zero", "1": "one", "2": "two", "3": "three", "4": "four"}
DIGITS |= {"5": "five", "6": "six", "7": "seven", "8": "eight", "9": "nine"}


def write_splits(clips: Path, work: Path, counts: dict[str, int]) -> list[str]:
    """Write each split's records, and return the overrides that name them."""
    videos = sorted(path.absolute() for path in clips.glob("*.mpg"))
    random.Random(0).shuffle(videos)
    work.mkdir(parents=True, exist_ok=True)
    overrides = []
    for split, count in counts.items():
        answers = {str(video): f"{COLOURS[video.stem[1]]} {DIGITS[video.stem[4]]}" for video in videos[:count]}
        records = [{"video": video, "question": QUESTION, "answer": answer} for video, answer in answers.items()]
        (work / f"{split}.json").write_text(json.dumps(records))
        overrides.append(f"data.{split}={json.dumps([{'path': str(work / f'{split}.json')}])}")
        del videos[:count]
    return overrides


def print_row(name: str, predictions: Path) -> None:
    """Print how many of the colours and of the digits are right."""
    lines = [json.loads(line) for line in predictions.read_text().splitlines()]
    right = [[word in line["prediction"].split() for word in line["reference"].split()] for line in lines]
    colours, digits = map(sum, zip(*right, strict=True))
    both = sum(line["prediction"] == line["reference"] for line in lines)
    print(f"| {name} | {len(lines)} | {colours} | {digits} | {both} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--train", type=int, default=600)
    parser.add_argument("--held-out", type=int, default=100)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "vidllm-real-sound")
    arguments = parser.parse_args()
    work = arguments.work
    shared = write_splits(arguments.clips, work, {"eval": arguments.held_out, "train": arguments.train})
    shared += [
        f"data.cache={work / 'cache'}",
        "data.holdout=null",
        "eval.max_new_tokens=4",
        "eval.before_training=false",
    ]
    print("| Sound | Held-out clips | Colour right | Digit right | Both right |\n|---|---|---|---|---|")
    for name, sound in {"on": "true", "off": "false"}.items():
        own = [f"output_dir={work / name}", f"video.sound={sound}"]
        with vidllm.Trainer(vidllm.load_config(RECIPE, [*shared, *own, *arguments.overrides])) as trainer:
            *_, last = trainer.steps()
        print_row(name, work / name / "eval" / f"step-{last['step']}.jsonl")


if __name__ == "__main__":
    main()
