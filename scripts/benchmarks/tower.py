"""Time the frozen SigLIP-SO400M on a GPU: with vidllm's fused forward pass, compiled by torch, and as it is."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import workloads

import vidllm

CHUNK, FRAMES = 32, 256


def frames_per_second(encoder: vidllm.StreamingEncoder) -> float:
    resize = encoder.tower.preprocessing.resize
    frames, times = np.zeros((FRAMES, resize.height, resize.width, 3), np.uint8), []
    frames[:] = np.random.default_rng(0).integers(0, 256, frames.shape[1:], np.uint8)
    for _ in range(6):  # The first pass compiles.
        began = time.perf_counter()
        encoder(frames)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return FRAMES / float(np.median(times[1:]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        tower = vidllm.load_tower(workloads.make_tower(Path(work), toy=False), dtype=torch.bfloat16).cuda()
    print(f"{torch.cuda.get_device_name()}, frames a second:")
    print(f"  plain    {frames_per_second(vidllm.StreamingEncoder(tower, CHUNK)):.0f}")
    print(f"  fused    {frames_per_second(vidllm.StreamingEncoder(tower, CHUNK, compiled=True)):.0f}")
    # The line above has also compiled the tower's blocks, which the plain forward pass now calls.
    print(f"  compiled {frames_per_second(vidllm.StreamingEncoder(tower, CHUNK)):.0f}")
