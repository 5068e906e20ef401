"""NVDEC against the CPU's decoder. Run with `make test-gpu`."""

import functools
from unittest import mock

import pytest
import torch

from support import nvdec
from support.data import llava_row, source
from support.runs import assert_same_run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and VIDLLM_TEST_GPU=1")


class TestOnTheGpu(nvdec.Checks):
    device = "cuda"


@pytest.mark.parametrize(("name", "count"), [(None, 2), ("qwen3_vl", 1)])
def test_training_with_a_bad_file_and_the_cache(train, configure, released, tmp_path, name, count):
    for file, options in {"a.mp4": {}, "b.mp4": nvdec.TAKEN["portrait.mp4"], "c.avi": nvdec.LEFT["mpeg4.avi"]}.items():
        nvdec.write(tmp_path / file, **options)
    (tmp_path / "d.mp4").write_bytes((tmp_path / "a.mp4").read_bytes()[:9000])
    rows = [llava_row(file, file, "<video>\nwhy?", f"it is {file}") for file in ("a.mp4", "b.mp4", "c.avi", "d.mp4")]
    settings = source(tmp_path, rows, tmp_path), "train.batch_size=4", "train.steps=3", "data.max_skipped=1"

    def run(*more, patch=None):
        return train(count, released(name, *settings, *more) if name else configure(*settings, *more), patch)

    on_gpu, on_cpu = run("video.decoder=nvdec"), run()
    through_the_host = functools.partial(mock.patch, "vidllm.data.media.nvdec.decoder.MOST_FRAME_BYTES", 0)
    assert_same_run(on_gpu, run("video.decoder=nvdec", patch=through_the_host))
    # With other pixels only the first loss compares, since rounding them moves a tiny model's updates by percents.
    # The stand-in's differ by the GPU's TF32 alone, and FFmpeg's by about one level.
    assert on_gpu[0]["loss"] == pytest.approx(run(patch=nvdec.standing_in)[0]["loss"], rel=1e-3)
    assert on_gpu[0]["loss"] == pytest.approx(on_cpu[0]["loss"], rel=2e-2)
    assert on_gpu[0]["loss"] != on_cpu[0]["loss"] and [row["skipped"] for row in on_gpu] == [1, 1, 1]
    for features in ("true", "false"):
        cached = run("video.decoder=nvdec", f"data.cache={tmp_path / 'cache'}", f"data.cache_features={features}")
        assert_same_run(cached, on_gpu, 1e-3)
