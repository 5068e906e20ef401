"""The runs that bench.py knows, by name."""

from dataclasses import dataclass

import videos
import workloads

MIXED = workloads.mixed_steps(22)
WEB, WEB_CORES = [videos.WEB], 4
OFFLOAD = "zero.offload_optimizer=cpu zero.offload_params=cpu"
SMALL_CARD = f"{OFFLOAD} model.lora={{}} train.gpu_memory=23 video.timeout=600"
GROUP_SIZE = 8
ANSWER_TOKENS = 256
"""Of a sampled answer. Random weights hardly ever end one sooner."""
SPLIT = "train.sequence_parallel=4 train.gpu_memory=30"


@dataclass(frozen=True)
class Run:
    llm: str
    """A size in workloads.py, or a model in pretrained_workloads.py."""
    steps: list[list[int]]
    """Each step's videos, by their seconds."""
    measured: int
    """How many of the last steps count."""
    options: str = ""
    peer: bool = False
    may_end: bool = False
    """Whether to end after some measured steps is a result, as when longer and longer videos fill the card."""
    web: bool = False
    """Whether the videos are web video, and the job is held to four cores."""
    questions: int = 1
    """The records on each video."""
    objective: str = "sft"
    clips: bool = False
    """Whether it is what `vidllm init` writes for a folder of short clips. `steps` then gives only their numbers."""
    frozen: bool = False
    """Whether such a run has the `clips` recipe as it is, with a frozen tower."""
    sound: bool = False
    """Whether the videos have sound."""
    ranks: int = 1
    """How many ranks share the one card. Such a run measures memory, not speed."""


def one_video(*frames: int) -> list[list[int]]:
    return [[count] for count in frames]


# vidllm meets new lengths in every step. The peer is timed on the same last steps, after a rehearsal of them.
RUNS = {
    # Epochs of 60 steps. Only the first step is left out, so compiling and the uncached epoch count.
    "clips-smol": Run("smolvlm2-256m", [[2] * 4] * 180, 179, clips=True),
    "clips-smol-peer": Run("smolvlm2-256m", [[2] * 4] * 60, 40, peer=True, clips=True),
    "clips-qwen3-vl": Run("qwen3-vl-2b", [[2] * 4] * 180, 179, clips=True),
    "clips-qwen3-vl-swift": Run("qwen3-vl-2b", [[2] * 4] * 60, 40, "tuned", peer=True, clips=True),
    "frozen-smol": Run("smolvlm2-256m", [[2] * 4] * 300, 299, clips=True, frozen=True),
    "frozen-smol-peer": Run("smolvlm2-256m", [[2] * 4] * 60, 40, peer=True, clips=True, frozen=True),
    "frozen-qwen3-vl": Run("qwen3-vl-2b", [[2] * 4] * 300, 299, clips=True, frozen=True),
    "frozen-qwen3-vl-swift": Run("qwen3-vl-2b", [[2] * 4] * 60, 40, "tuned", peer=True, clips=True, frozen=True),
    "short": Run("1.5b", MIXED, 4),
    "short-peer": Run("1.5b", MIXED[-4:] * 2, 4, "tuned", peer=True),
    "short-peer-whole": Run("1.5b", MIXED[-4:] * 2, 4, "tuned whole", peer=True),
    "short-peer-plain": Run("1.5b", MIXED[-1:] * 2, 1, peer=True),
    "short-offload": Run("1.5b", MIXED[:8], 3, OFFLOAD),
    "short-plain": Run("1.5b", MIXED[:6], 3, "train.kernels=plain"),
    "short-sharded": Run("1.5b", MIXED, 4, "sharded"),
    "short-fp8": Run("1.5b", MIXED, 4, "train.fp8=true"),
    "web": Run("1.5b", WEB * 12, 6, "video.decoder=nvdec", web=True),
    "web-cpu": Run("1.5b", WEB * 5, 2, web=True),
    "web-cached": Run("1.5b", WEB * 10, 4, "video.decoder=nvdec data.cache=CACHE", web=True),
    "lora": Run("7b", MIXED[-2:] * 3, 2, "model.lora={}"),
    "lora-fp8": Run("7b", MIXED[-2:] * 3, 2, "model.lora={} train.fp8=true"),
    "frames-1024": Run("1.5b", one_video(16, 1024), 1),
    "frames-1024-peer": Run("1.5b", one_video(16, 1024), 1, "tuned whole recompute", peer=True),
    "offload": Run("3b", MIXED[:10] + MIXED[-3:], 3, OFFLOAD),
    "offload-one-row": Run("3b", MIXED[:10] + MIXED[-3:], 3, f"{OFFLOAD} train.max_tokens=65536"),
    "offload-peer": Run("3b", MIXED[-3:] * 2, 3, "tuned offload", peer=True),
    "offload-peer-reflow": Run("3b", MIXED[-3:] * 2, 3, "tuned offload reflow", peer=True),
    "long": Run("1.5b", one_video(16, 2048, 4096), 2, "train.gpu_memory=77 video.timeout=600"),
    "unsplit": Run("1.5b", one_video(16, 128), 1, "train.recompute=false"),
    "split": Run("1.5b", one_video(16, 128), 1, f"{SPLIT} train.recompute=false", ranks=4),
    "split-offload": Run("1.5b", one_video(16, 256), 1, f"{SPLIT} train.offload_activations=true", ranks=4),
    "small-card": Run("7b", one_video(16, 128, 128), 1, SMALL_CARD),
    "small-card-768": Run("7b", one_video(16, 768), 1, SMALL_CARD),
    "small-card-1024": Run("7b", one_video(16, 1024), 1, SMALL_CARD),
    "qlora": Run("7b", one_video(16, 128, 128), 1, "model.lora={} model.quantize=nf4 train.gpu_memory=11"),
    "curve": Run("1.5b", one_video(16, 32, 128, 256, 512, 1024), 5, "train.offload_activations=true", may_end=True),
    "curve-peer": Run(
        "1.5b", one_video(16, 32, 128, 256, 512, 1024), 5, "tuned whole recompute", peer=True, may_end=True
    ),
    "qwen3-vl": Run("qwen3-vl-2b", MIXED, 3),
    "qwen3-vl-swift": Run("qwen3-vl-2b", MIXED[-3:] * 3, 3, "tuned", peer=True),
    "qwen3-vl-65": Run("qwen3-vl-2b", MIXED[-3:] * 3, 3, "train.gpu_memory=65"),
    "qwen3-vl-swift-recipe": Run("qwen3-vl-2b", MIXED[-1:] * 3, 1, peer=True),
    "qwen3-vl-web": Run("qwen3-vl-2b", WEB * 10, 5, "video.decoder=nvdec video.max_tokens=7000", web=True),
    "qwen3-vl-web-swift": Run("qwen3-vl-2b", WEB * 4, 2, "tuned", peer=True, web=True),
    "qwen3-vl-long": Run("qwen3-vl-2b", one_video(16, 1024), 1, "video.fps=1 train.gpu_memory=77 video.timeout=600"),
    "questions": Run("1.5b", [[32] * 4] * 8, 4, "data.questions_per_video=8", questions=8),
    "questions-apart": Run("1.5b", [[32] * 4] * 3, 2, questions=8),
    "dpo": Run("qwen3-vl-2b", MIXED[-3:] * 2, 3, objective="dpo"),
    "dpo-swift": Run("qwen3-vl-2b", MIXED[-3:] * 2, 3, "tuned", peer=True, objective="dpo"),
    "grpo": Run("qwen3-vl-2b", [MIXED[-1][::2]] * 5, 3, objective="grpo"),
    "grpo-swift": Run("qwen3-vl-2b", [MIXED[-1][::2]] * 2, 1, "tuned", peer=True, objective="grpo"),
    "qwen2.5-vl-lora": Run("qwen2.5-vl-7b", MIXED[-2:] * 3, 2, "model.lora={}"),
    "qwen3.5": Run("qwen3.5-2b", MIXED[-3:] * 3, 3),
    "qwen3.5-swift": Run("qwen3.5-2b", MIXED[-3:] * 3, 3, "tuned", peer=True),
    "gemma4": Run("gemma4-e2b", MIXED[-3:] * 3, 3),
    "gemma4-swift": Run("gemma4-e2b", MIXED[-3:] * 3, 3, "tuned", peer=True),
    "omni": Run("qwen2.5-omni-3b", MIXED[-3:] * 3, 3, sound=True),
    "omni-swift": Run("qwen2.5-omni-3b", MIXED[-3:] * 3, 3, "tuned", peer=True, sound=True),
    "moe": Run("qwen3-vl-30b-a3b", MIXED[-3:] * 3, 3),
    "moe-lora": Run("qwen3-vl-30b-a3b", MIXED[-3:] * 3, 3, "model.lora={}"),
    "moe-swift": Run("qwen3-vl-30b-a3b", MIXED[-3:] * 3, 3, "tuned", peer=True),
}
