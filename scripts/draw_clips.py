"""Draw the tutorial's clips: a ball that comes closer or moves away, in a folder for each of the two classes.

Colours, places and lengths are random, and each class is the other played backwards, so only the order tells.
A name that ends in .mp4 gets one recording instead, with a scene every 3 s. In every third, the ball comes closer.
"""

import argparse
import random
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import av
from PIL import Image, ImageDraw

SIZE = 256
RATE = 10


def draw_scene(comes_closer: bool, chance: random.Random, frames: int | None = None) -> Iterator[Image.Image]:
    frames = frames or chance.randint(2 * RATE, 4 * RATE)
    ball, ground = (tuple(chance.randint(low, low + 90) for _ in range(3)) for low in (150, 10))
    centre = chance.randint(100, SIZE - 100), chance.randint(100, SIZE - 100)
    small = chance.randint(4, 12)
    large = chance.randint(90, 130)
    for number in range(frames) if comes_closer else reversed(range(frames)):
        picture = Image.new("RGB", (SIZE, SIZE), ground)
        ImageDraw.Draw(picture).circle(centre, small * (large / small) ** (number / (frames - 1)), fill=ball)
        yield picture


def write_video(path: Path, pictures: Iterable[Image.Image]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("libx264", rate=RATE, width=SIZE, height=SIZE, pix_fmt="yuv420p")
        for picture in pictures:
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=100)
    args = parser.parse_args()
    chance = random.Random(args.out.name)
    if args.out.suffix == ".mp4":
        write_video(args.out, chain.from_iterable(draw_scene(n % 3 == 2, chance, 3 * RATE) for n in range(args.count)))
        return
    for number in range(args.count):
        write_video(args.out / ("away", "closer")[number % 2] / f"{number}.mp4", draw_scene(bool(number % 2), chance))


if __name__ == "__main__":
    main()
