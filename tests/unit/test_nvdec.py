"""Decoding on the GPU, with FFmpeg's own decoders and CPU tensors standing in for NVDEC and the card."""

from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from PIL import Image

import vidllm
from support import nvdec, tiny
from support.media import as_input
from vidllm.compat.pyav import discard_frame
from vidllm.data.media.nvdec import decoder, pixels
from vidllm.pipeline.workers import WorkerPool


class TestOnTheCpu(nvdec.Checks):
    device = "cpu"


@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mp4", "vp9.webm"])
def test_discarded_frames_are_decoded_but_not_handed_out(tmp_path, name):
    def decode(wanted):
        with av.open(str(tmp_path / name)) as video:
            for number, packet in enumerate(video.demux()):
                if packet.size and number not in wanted:
                    discard_frame(packet)
                yield from ((frame.pts, frame.to_ndarray().tobytes()) for frame in packet.decode())

    nvdec.write(tmp_path / name, **nvdec.TAKEN[name])
    assert len(few := dict(decode([7, 30, 59]))) == 3 and few.items() <= dict(decode(range(99))).items()


@pytest.mark.parametrize("turn", Image.Transpose)
def test_frames_turn_as_in_pillow(turn):
    [frame] = tiny.pictures(1, height=4, width=6)
    turned = pixels.upright(torch.tensor(frame).permute(2, 0, 1), turn).permute(1, 2, 0)
    assert np.array_equal(turned, Image.fromarray(frame).transpose(turn))


def test_the_tower_takes_frames_from_either_side(model):
    frames = tiny.pictures(5, height=tiny.EDGE, width=tiny.EDGE)
    on_host = as_input(frames)
    on_device = replace(on_host, pixels=torch.tensor(frames))
    encoder = vidllm.StreamingEncoder(vidllm.load_tower(model("siglip")), chunk_frames=3)
    for features in encoder.encode_each([on_device, on_host, on_device, on_device]):
        torch.testing.assert_close(features, encoder(frames))


def test_without_nvdec_the_cpu_decodes_and_that_is_said_once(tmp_path, warnings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: object())
    media = nvdec.write(tmp_path / "a.mp4")
    with WorkerPool(2, "pyav", 60, decoder.NvdecDecoder(torch.device("cuda:99"), 60)) as pool:
        assert all(future.result().any() for future in [nvdec.read(pool, media) for _ in range(4)])
    assert len(warnings) == 1 and "the CPU decodes all videos: the GPU cannot be opened" in warnings[0]
