"""Probe, plan and decode in the test's own process."""

from vidllm.data.media.planning import Sampling
from vidllm.data.media.reader import LocalReader, read_planned
from vidllm.data.processing.composed import ComposedFormat
from vidllm.data.processing.processor import Processor
from vidllm.pipeline.media_loader import load_alone
from vidllm.types import FileRef, FramePlan, Media, Message, Resize, Sample, VisualInput


def video_at(path, **bounds):
    return Media("video", (FileRef(str(path)),), **bounds)


def read_evenly(media, sampling=None, resize=None, reader=None):
    """Return the frames that vidllm's own rule takes."""
    sampling = sampling or Sampling()
    return read_planned(reader or LocalReader(), media, lambda info: info.plan_evenly(media, sampling, resize))


def example_of(processor, sample):
    """Return a sample's example, with its pixels."""
    return load_alone(processor, sample, LocalReader())[0]


def inputs_of(processor, *media):
    """Return the visual inputs that these media become in one prompt."""
    return example_of(processor, Sample(0, "", "", (Message("user", "<video>" * len(media)),), media)).visual_inputs


def as_input(frames):
    return VisualInput(FramePlan(times=tuple(range(len(frames))), size=frames.shape[1:3], duration=1), frames)


def composed_processor(chat, layout, video, limit):
    return Processor(chat, lambda video: ComposedFormat(chat, layout, Resize(8, 8), video, limit), video, limit)
