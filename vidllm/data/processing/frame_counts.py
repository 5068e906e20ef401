"""Sampling for the pretrained models whose processor takes a number of frames, evenly spaced."""

from typing import Any

from vidllm.config import SamplingConfig
from vidllm.data.processing.pretrained import PretrainedFormat


class FrameCountFormat(PretrainedFormat):
    """A video gives a number of frames whatever its length, unless the run sets a rate."""

    def set_frames(self, limits: SamplingConfig, default: int, frame_tokens: int) -> tuple[float | None, int]:
        """Do the work of `configure`. `default` is the number for a processor that has none."""
        videos = self.hf_videos
        most = limits.max_frames or videos.num_frames or default
        fps = limits.fps or (None if videos.num_frames or limits.max_frames else videos.fps)
        if limits.max_tokens:
            most = min(most, max(limits.max_tokens // frame_tokens, 1))
        # It takes either a rate or a number. Its do_sample_frames stays as it is, since vLLM passes sampled frames.
        has_rate = fps and not (limits.max_frames or limits.fps)
        videos.fps = fps if has_rate else None
        videos.num_frames = None if has_rate else most
        return fps, most

    def sampling_arguments(self, count: int, rate: float) -> dict[str, Any]:
        if self.format_2 and self.fps:
            return {"fps": self.fps}
        wanted = max(int(count / rate * self.fps), 1) if self.fps else count
        return {"num_frames": min(wanted, self.sampling.max_frames, count)}

    def sampling_code(self) -> str:
        by_rate = f", max(int(metadata.duration * {self.fps:g}), 1)" if self.fps else ""
        return f"num_frames=min({self.sampling.max_frames}, len(times){by_rate})"
