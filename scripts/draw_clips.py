"""Draw the tutorial's clips: a ball that comes closer or moves away, in a folder for each of the two classes.

Colours, places and lengths are random, and each class is the other played backwards, so only the order tells.
"""

import argparse
import random
from pathlib import Path

import av
from PIL import Image, ImageDraw

SIZE, RATE = 256, 10


def draw_clip(path: Path, comes_closer: bool, chance: random.Random) -> None:
    frames = chance.randint(2 * RATE, 4 * RATE)
    ball, ground = (tuple(chance.randint(low, low + 90) for _ in range(3)) for low in (150, 10))
    centre = chance.randint(100, SIZE - 100), chance.randint(100, SIZE - 100)
    small, large = chance.randint(4, 12), chance.randint(90, 130)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=RATE, width=SIZE, height=SIZE, pix_fmt="yuv420p")
        for number in range(frames) if comes_closer else reversed(range(frames)):
            picture = Image.new("RGB", (SIZE, SIZE), ground)
            ImageDraw.Draw(picture).circle(centre, small * (large / small) ** (number / (frames - 1)), fill=ball)
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=100)
    args = parser.parse_args()
    chance = random.Random(args.folder.name)
    for number in range(args.count):
        draw_clip(args.folder / ("away", "closer")[number % 2] / f"{number}.mp4", bool(number % 2), chance)


if __name__ == "__main__":
    main()
