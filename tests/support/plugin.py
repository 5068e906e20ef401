"""A user's own module, as docs/python.md describes one. Tests copy it, or name it under `plugins`."""

import torch

import vidllm


class MeanConfig(vidllm.ConnectorConfig):
    clip_frames: int = 2
    gain: float = 1.0


@vidllm.register_connector("mean")
class Mean(vidllm.Connector):
    config_class = MeanConfig

    def __init__(self, config, dims):
        super().__init__()
        self.layout = vidllm.VisualTokenLayout(tokens_per_group=dims.side, frames_per_group=config.clip_frames)
        self.dims, self.linear = dims, torch.nn.Linear(dims.vision_dim, dims.llm_dim)
        self.project = self.linear  # One module under two names.
        self.register_buffer("gain", torch.tensor(config.gain))

    def forward(self, features, groups):
        return self.gain * self.linear(self.dims.to_grid(features.mean(1)).mean(-1).mT)


@vidllm.register_reader("bars")
def read_bars(path):
    for line in path.read_text().splitlines():
        video, question, answer = line.split("|")
        yield {"video": video, "question": question, "answer": answer}


@vidllm.register_scorer("extra_letters")
def extra_letters(prediction):
    return len(prediction.text) - len(prediction.reference)
