"""Draw clips of a ball that changes colour, train on them, export, and ask the export about unseen clips.

Both orders of each pair of colours occur, so a model that ignores the order of frames is right half the time at best.
Arguments are passed on to the training as overrides.
"""

import json
import random
import shutil
import socket
import subprocess
import sys
from itertools import cycle, islice, permutations
from pathlib import Path

import av
import torch
import transformers
from PIL import Image, ImageDraw

import vidllm

ROOT = Path(__file__).resolve().parent.parent
WORK = Path("runs/demo")
COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230), "yellow": (235, 215, 50)}
QUESTION = "Which colours, in order?"
SIZE, RATE = 128, 8


def draw_clip(path: Path, first: str, second: str, chance: random.Random) -> None:
    frames = chance.randint(2 * RATE, 5 * RATE)
    radius, grey = chance.randint(44, 56), chance.randint(20, 40)
    (x0, x1), (y0, y1) = ([chance.randint(radius, SIZE - radius) for _ in range(2)] for _ in range(2))
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=RATE, width=SIZE, height=SIZE, pix_fmt="yuv420p")
        for number in range(frames):
            share = number / (frames - 1)
            picture = Image.new("RGB", (SIZE, SIZE), (grey,) * 3)
            centre = (x0 + share * (x1 - x0), y0 + share * (y1 - y0))
            ImageDraw.Draw(picture).circle(centre, radius, fill=COLOURS[first if share < 0.5 else second])
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())


def draw_set(name: str, count: int) -> list[tuple[Path, str]]:
    """Write the clips and a LLaVA JSON file. Return each clip with its answer."""
    chance, folder = random.Random(name), WORK / "data"
    folder.mkdir(parents=True, exist_ok=True)
    clips, rows = [], []
    for number, (first, second) in enumerate(islice(cycle(permutations(COLOURS, 2)), count)):
        path, answer = folder / f"{name}-{number}.mp4", f"{first}, then {second}"
        draw_clip(path, first, second, chance)
        turns = [{"from": "human", "value": f"<video>\n{QUESTION}"}, {"from": "gpt", "value": answer}]
        clips.append((path, answer))
        rows.append({"id": path.stem, "video": path.name, "conversations": turns})
    (folder / f"{name}.json").write_text(json.dumps(rows, indent=1))
    return clips


def run(program: str, *arguments: object) -> None:
    command = [str(Path(sys.executable).with_name(program)), *map(str, arguments)]
    print(f"\n$ {program} {' '.join(command[1:])}", flush=True)
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def main() -> None:
    shutil.rmtree(WORK, ignore_errors=True)
    draw_set("train", 192)
    unseen = draw_set("test", 48)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = min(torch.cuda.device_count() or 2, 2)
    launcher = ["--quiet", "--num_accelerators", ranks, "--master_port", port]
    run("deepspeed", *launcher, ROOT / "scripts/train.py", "--config", ROOT / "configs/demo.yaml", *sys.argv[1:])
    run("vidllm", "export", WORK / "run", WORK / "export")

    print(f"\nAsking the export about {len(unseen)} unseen clips: {QUESTION}")
    transformers.logging.disable_progress_bar()
    answers = vidllm.load(WORK / "export").chat_batch([path for path, _ in unseen], [QUESTION] * len(unseen), 16)
    for (path, truth), answer in islice(zip(unseen, answers, strict=True), 0, None, 7):
        print(f"  {path.name:12} {answer:22} (truth: {truth})")
    right = sum(answer == truth for (_, truth), answer in zip(unseen, answers, strict=True))
    print(f"held-out accuracy: {right / len(unseen):.0%}")


if __name__ == "__main__":
    main()
