"""Estimate a run's memory without loading it."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from vidllm.compat import patched
from vidllm.compat.torch import count_weights
from vidllm.config import Config, RolloutSettings, SamplingConfig, SourceConfig
from vidllm.config.video import MOST_FPS, MOST_FRAMES, SourceVideoConfig
from vidllm.data.media.nvdec import decoder as nvdec
from vidllm.data.processing.media_format import VideoSize
from vidllm.distributed.launchers import MOST_WORKERS
from vidllm.families.base import Family
from vidllm.families.building import build_on_meta, count_audio_weights
from vidllm.model import quantization
from vidllm.model.activations.policy import MEMORY_FRACTION, ActivationPolicy
from vidllm.model.fast_path import MAX_TOKENS
from vidllm.model.generation.memory import generation_bytes
from vidllm.objectives.base import HELD_SHARE
from vidllm.objectives.choice import build_objective
from vidllm.pipeline.step_sizes import Size, StepSizes
from vidllm.training.optim import freeze
from vidllm.training.strategy import Strategy
from vidllm.types import Overrides
from vidllm.vision.streaming import KEPT_SHARE, LAYER_WORK, frames_per_chunk

_RANK_BYTES = 4 << 30
_DECODER_BYTES = 64 << 20
_TORCH_DECODER_BYTES = 288 << 20
"""About what a process takes on the host once it has imported its libraries."""
GIB = 2**30
TEXT_TOKENS = 512
"""The text that a sample is taken to have beside its longest video, all of it trained on."""
_TOKEN_STEP = 2048
_ADAPTER_SHARE = 0.05
"""About how many weights a tower's adapters have for each of its own, up to a rank of 32."""


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of a run at its fullest micro-batch."""

    gpu: dict[str, float]
    """Bytes by part, at a GPU's peak."""
    host: dict[str, float]
    """Bytes by part, for each rank."""
    tokens: int
    policy: ActivationPolicy
    fits: bool
    stage: int | None
    """ZeRO's, or None without sharding."""


class MemoryPlanner:
    """Estimates the memory that a model needs on GPUs, under the `Strategy` that training would choose."""

    def __init__(
        self, family: Family, config: Config, user_file: dict[str, Any], sizes: StepSizes | None = None
    ) -> None:
        """`config` and `user_file` are what `with_user_file` returns. Later configs must train the same parts.

        Without the steps' `sizes`, every sample counts as being as large as the settings allow.
        """
        self._sizes = sizes
        self.family = family
        self._user_file = user_file
        self._videos: dict[str, VideoSize] = {}
        connector, llm = build_on_meta(family)
        trainable = self._strategy(config, config.train.sequence_parallel).trainable
        freeze(connector, llm, trainable)
        self._tower = family.tower_size()
        self._audio_weights = count_audio_weights(family)
        self._tower_trained: float = {
            "frozen": 0,
            "full": self._tower.weights,
            "lora": _ADAPTER_SHARE * self._tower.weights,
        }[trainable.tower]
        self._llm_weights = count_weights(llm)
        self._weights = count_weights(connector) + count_weights(llm)
        table = getattr(llm.get_decoder(), "embed_tokens_per_layer", None)
        self._per_layer_table = count_weights(table) if table else 0
        self._quantized = 0
        if family.spec.quantize:
            quantization.check_llm(llm)
            self._quantized = sum(linear.weight.numel() for linear in quantization.quantizable_layers(llm))
            self._weights -= self._quantized
        self._memory_use = cache(partial(build_objective(config.train).memory_use, config, family))
        self._trained = sum(p.numel() for p in [*connector.parameters(), *llm.parameters()] if p.requires_grad)

    def estimate(self, config: Config, gpus: int, memory: float) -> MemoryEstimate:
        """Return the memory of the run's fullest micro-batch, on GPUs of `memory` bytes."""
        return self._estimate(self.settled(config, gpus, memory), gpus, memory)

    def settled(self, config: Config, gpus: int, memory: float) -> Config:
        """Return the config with the choices made that it leaves to the GPUs' memory."""
        with patched(self, "_sizes", None):  # Training chooses before it has read any header.
            zero = self._with_stage(self._with_chunk_frames(config, gpus, memory), gpus, memory).zero
            config = self._with_chunk_frames(config.model_copy(update={"zero": zero}), gpus, memory)
            return self._with_max_tokens(config, gpus, memory)

    def _with_chunk_frames(self, config: Config, gpus: int, memory: float) -> Config:
        """Halve a trained tower's chunks until a graph takes at most half the room, and the run fits if it can.

        A frozen tower that takes any size has many small kernels, so where there is room its chunks are doubled.
        """
        if not (self._tower_trained or self._tower.takes_any_size) or "chunk_frames" in config.video.model_fields_set:
            return config
        strategy = self._strategy(config, gpus)
        room = MEMORY_FRACTION * _usable(config, memory) - sum(self._model_states(strategy, gpus)[0].values())
        if not self._tower_trained:
            longer = with_changes(config, {"video.chunk_frames": 2 * config.video.chunk_frames})
            room -= self._memory_use(memory).other_weights * strategy.dtype.itemsize
            return longer if 4 * self._tower_work(longer, strategy)[1] <= room else config
        halvings = range(config.video.chunk_frames.bit_length())
        shorter = (with_changes(config, {"video.chunk_frames": config.video.chunk_frames >> n}) for n in halvings)
        small = [
            one for one in shorter if one.video.chunk_frames == 1 or 2 * self._tower_work(one, strategy)[1] <= room
        ]
        return next((one for one in small if self._estimate(one, gpus, memory).fits), small[0])

    def _tower_work(self, config: Config, strategy: Strategy) -> tuple[int, float]:
        """Return the frames of a chunk of the largest video, and the bytes that the tower needs for them."""
        tower = self._tower
        trains = strategy.trainable.tower != "frozen"
        area = self._relative_area(config)
        frames = max(frames_per_chunk(config.video.chunk_frames, area, tower.frames_per_feature, trains), tower.window)
        layer = frames * area * tower.hidden_elements * strategy.dtype.itemsize * LAYER_WORK
        return frames, layer * (tower.layers if trains else 2)

    def _relative_area(self, config: Config) -> float:
        video = self.largest_video(config)
        usual = self.family.preprocessing.resize
        return video.height * video.width / (usual.height * usual.width)

    def _with_max_tokens(self, config: Config, gpus: int, memory: float) -> Config:
        """Shorten a narrow LLM's longer micro-batches until they need no recomputing, which costs more than they save.

        They stay where each would fetch offloaded weights again, or where they hold a shared prefix's branches.
        """
        strategy = self._strategy(config, gpus)
        tokens = strategy.fast_path.max_tokens or 0
        has_branches = config.train.objective.answers_each * config.data.questions_per_video > 1
        if config.train.max_tokens or tokens <= MAX_TOKENS or config.zero.offload_params != "none" or has_branches:
            return config
        automatic = with_changes(config, {"train.recompute": "auto", "train.offload_activations": "auto"})
        longest, text, _ = self._part(config, strategy)
        # A length in between leaves no room for CUDA graphs, nor for an error where nothing may be recomputed.
        may_fill = not strategy.is_replicated and config.train.recompute == "auto"
        for own in range(tokens, MAX_TOKENS, -_TOKEN_STEP) if may_fill else [tokens]:
            whole = own * config.train.sequence_parallel
            size = Size(whole, min(max(whole * text // longest, text), whole), False, own)
            if not self._micro_batch(automatic, strategy, gpus, memory, size).policy.checkpointed_layers:
                return config if own == tokens else with_changes(config, {"train.max_tokens": own})
        return with_changes(config, {"train.max_tokens": MAX_TOKENS})

    def _with_stage(self, config: Config, gpus: int, memory: float) -> Config:
        """Return the config with stage 3 in place of `auto`, if the LLM's frozen weights do not fit whole.

        They fit if they take at most half of a GPU, and send no more activations to the host than sharded ones would.
        """
        strategy = self._strategy(config, gpus)
        if gpus == 1 or self._quantized or not strategy.is_replicated:  # Sharding would save next to nothing.
            return config
        sharded = with_changes(config, {"zero.stage": 3})
        whole = self._estimate(config, gpus, memory)
        is_small = 2 * whole.gpu["weights"] <= _usable(config, memory)
        offloads_more = whole.policy.offloaded_layers > self._estimate(sharded, gpus, memory).policy.offloaded_layers
        return config if whole.fits and is_small and not offloads_more else sharded

    def _estimate(self, config: Config, gpus: int, memory: float) -> MemoryEstimate:
        strategy = self._strategy(config, gpus)
        return self._micro_batch(config, strategy, gpus, memory, self._fullest(config, strategy, gpus))

    def _fullest(self, config: Config, strategy: Strategy, gpus: int) -> Size:
        """Return the fullest micro-batch, over all the ranks that split it."""
        split = config.train.sequence_parallel
        limit = (strategy.fast_path.max_tokens or 0) * split
        shares = not strategy.sharing.obstacle
        longest, text, parts = self._part(config, strategy)
        has_branches = text > TEXT_TOKENS and shares
        if not self._sizes:
            tokens = max(min(limit, longest * parts * _own_samples(config, gpus)), longest)
            return Size(tokens, min(tokens * text // longest, tokens), has_branches, longest)
        found = self._sizes.fullest(config, limit or None, gpus // split, shares)
        return (
            found
            if self._sizes.has_all_samples
            else max(found, Size(longest, min(text, longest), has_branches, longest))
        )

    def largest_video(self, config: Config) -> VideoSize:
        """Return the largest video that the settings of the run or of a source allow, or that the data has."""
        if self._sizes and self._sizes.has_all_samples:
            found = self._sizes.largest
            usual = self.family.preprocessing.resize
            width = round(usual.width * found.frames / found.frame_count) if found.frame_count else usual.width
            return VideoSize(found.frame_count, usual.height, max(width, 1), found.media_end)
        key = config.video.model_dump_json(include=set(SamplingConfig.model_fields)) + str(
            config.data.max_sample_tokens
        )
        if key not in self._videos:
            processor = self.family.processor(config.video, config.data.max_sample_tokens)
            settings = {
                largest for source in config.data.train + config.data.eval for largest in _largest_settings(source)
            }
            videos = (processor.largest_video(overrides) for overrides in settings or [()])
            self._videos[key] = max(videos, key=lambda video: video.tokens)
        return self._videos[key]

    def _strategy(self, config: Config, gpus: int) -> Strategy:
        return Strategy.choose(config, self._user_file, self.family, gpus, gpu=True)

    def _part(self, config: Config, strategy: Strategy) -> tuple[int, int, int]:
        """Return the tokens and the text's tokens of the least that a micro-batch holds, and how many make a sample.

        That is one sequence with all its branches, or a pair whose two answers cannot share one.
        """
        video = self.largest_video(config).tokens
        limit = config.data.max_sample_tokens
        questions = config.data.questions_per_video
        objective = config.train.objective
        answers = objective.answers_each
        alone = min(video + TEXT_TOKENS, limit)
        if isinstance(objective, RolloutSettings):
            sampled = objective.max_new_tokens
            if strategy.sharing.obstacle:
                return alone + sampled, sampled, questions * answers
            room = max(strategy.fast_path.max_tokens or 0, alone) * config.train.sequence_parallel
            room = max(room, limit - alone) if questions > 1 else room
            together = max(min(questions * answers, room // sampled), 1)
            return alone + together * sampled, together * sampled, -(-questions * answers // together)
        text = answers * TEXT_TOKENS
        if strategy.sharing.obstacle:
            return answers * alone, text, questions
        together = 1 if strategy.sharing.why_never else max(min(questions, (limit - video) // text), 1)
        return alone + together * text - TEXT_TOKENS, together * text, -(-questions // together)

    def _micro_batch(self, config: Config, strategy: Strategy, gpus: int, memory: float, size: Size) -> MemoryEstimate:
        train = config.train
        family = self.family
        element = strategy.dtype.itemsize
        use = self._memory_use(memory)
        memory = _usable(config, memory)
        tower_trains = strategy.trainable.tower != "frozen"
        gpu, host = self._model_states(strategy, gpus)
        gpu["teacher or reference"] = use.other_weights * element

        video = self.largest_video(config)
        dims = family.dims
        area = self._relative_area(config)
        unit = self._tower.frames_per_feature
        # From here on, tokens and frames are one rank's part.
        split = train.sequence_parallel
        all_tokens = size.tokens
        video_frames = -(-video.frames // split)
        tokens = -(-size.tokens // split)
        own_frames = video_frames * _own_samples(config, gpus)
        parts = self._part(config, strategy)[2]
        per_video = max(size.longest, video.tokens) if size.has_branches else video.tokens
        frames = min(all_tokens * video_frames / max(per_video, 1), own_frames)
        frame_bytes = dims.patches * dims.vision_dim * element * area / unit
        prefetched = min(own_frames * frame_bytes, strategy.prefetch_bytes)
        kept = video_frames if parts > 1 else 0  # Of a video whose questions take several micro-batches.
        gpu["features"] = max((frames + kept) * frame_bytes * (3 if tower_trains else 1), prefetched)
        if use.holds_features:
            held = min(own_frames * frame_bytes, HELD_SHARE * max(memory - sum(gpu.values()), 0))
            gpu["features"] = max(gpu["features"], held + (held < own_frames * frame_bytes) * gpu["features"])
            host["features"] = own_frames * frame_bytes - held
        sampling = 0.0
        if isinstance(train.objective, RolloutSettings):
            sizes = min(video.tokens + TEXT_TOKENS, config.data.max_sample_tokens), train.objective.answers_each
            shares = strategy.fast_path.own_attention
            sampling = (
                generation_bytes(family.llm_config, element, *sizes, train.objective.max_new_tokens, shares) / split
            )
        at_once = config.video.connector_frames * unit
        connecting = min(frames, at_once) * frame_bytes * family.connector_growth()
        gpu["connector"] = connecting if frames <= at_once else 0  # Several calls are recomputed.
        gpu["DeepStack"] = 2 * family.llm_traits.extra_inputs * tokens * dims.llm_dim * element
        on_gpu = config.video.decoder == "nvdec"
        workers = config.data.workers
        workers = (nvdec.WORKERS if on_gpu else MOST_WORKERS) if workers is None else workers
        read = max(3 * own_frames, own_frames + 2 * workers * video_frames)  # This step's, and what is read ahead.
        host["frames"] = read * video.height * video.width * 3
        # With NVDEC, a CPU decoder starts only for a file that NVDEC does not take.
        decoders = 1 if on_gpu else max(workers, 1)
        host["processes"] = _RANK_BYTES + decoders * (
            _TORCH_DECODER_BYTES if family.has_own_processor else _DECODER_BYTES
        )
        host["processes"] += on_gpu * _RANK_BYTES
        if on_gpu:
            gpu["NVDEC"] = nvdec.PROCESS_BYTES + max(workers, 1) * nvdec.WORKER_BYTES
            gpu["frames"] = min(host["frames"], nvdec.MOST_FRAME_BYTES)
        if config.data.cache and config.data.cache_features and not tower_trains:
            host["frames"] = max(host["frames"], read * frame_bytes)

        label_tokens = -(-size.label_tokens // split)
        activations = strategy.activations
        if size.has_branches:
            gpu["attention masks"] = element * size.label_tokens * size.longest
            activations = activations.with_branches()
        budget = MEMORY_FRACTION * memory - sum(gpu.values())
        policy = activations.cheapest(tokens, label_tokens, budget, train)
        gpu["activations"] = activations.peak_bytes(tokens, label_tokens, policy)
        host["activations"] = policy.offloaded_layers * tokens * dims.llm_dim * element
        # These peaks come when the LLM's activations are gone, so only what they need beyond those counts.
        sharding = strategy.zero
        stepping = 4 * min(self._trained / gpus, sharding.stepped_weights) if sharding.offloaded_fraction < 1 else 0
        stepping *= 0 if strategy.is_replicated else element / 4 if sharding.fuses_step else 1
        chunk_frames, encoding = self._tower_work(config, strategy)
        graph = encoding * frames / chunk_frames
        keeps_all = not (policy.checkpointed_layers or split > 1)
        if (
            tower_trains
            and keeps_all
            and frames <= chunk_frames
            and graph <= KEPT_SHARE * (budget - gpu["activations"])
        ):
            gpu["tower's activations"] = graph
            encoding = 0
        others = stepping + encoding if prefetched else max(stepping, encoding), connecting - gpu["connector"]
        # Gemma 4's per-layer embeddings are gathered whole, and have a whole gradient with its copy.
        table = self._per_layer_table * element * ((sharding.stage == 3) + 2 * (strategy.trainable.llm == "full"))
        gpu["other work"] = max(max(*others, table) - gpu["activations"], 0)
        gpu["sampling answers"] = max(sampling - gpu["activations"] - gpu["other work"], 0)
        stage = None if strategy.is_replicated else sharding.stage
        return MemoryEstimate(gpu, host, tokens, policy, sum(gpu.values()) <= MEMORY_FRACTION * memory, stage)

    def _model_states(self, strategy: Strategy, gpus: int) -> tuple[dict[str, float], dict[str, float]]:
        """Return the bytes of weights, gradients and optimizer state, on each GPU and on the host for each rank."""
        sharding = strategy.zero
        zero = strategy.zero.options
        element = strategy.dtype.itemsize
        gpu: dict[str, float] = {"tower": self._tower.weights * element + 16 * self._tower_trained}
        gpu["audio tower"] = self._audio_weights * element
        gpu["4-bit weights"] = self._quantized * quantization.BYTES_PER_WEIGHT
        host: dict[str, float] = {"loading" if self._quantized else "loading, on rank 0": self._llm_weights * element}
        stage = sharding.stage
        gradients = self._trained * (element + 4 * strategy.is_replicated) / (gpus if stage >= 2 else 1)
        optimizer = self._trained * (12 if element == 2 or stage else 8) / (gpus if stage else 1)
        for part, size, offload in [
            ("weights", self._weights * element / (gpus if stage == 3 else 1), zero.offload_params),
            ("gradients", gradients, "cpu" if stage >= 2 and zero.offload_optimizer != "none" else "none"),
            ("optimizer", optimizer, zero.offload_optimizer),
        ]:
            if offload != "nvme":
                (gpu if offload == "none" else host)[part] = size
        if zero.offload_optimizer == "cpu":
            fraction = sharding.offloaded_fraction
            gpu["optimizer"] = (1 - fraction) * optimizer
            host["optimizer"] = fraction * optimizer
            host["gradients in fp32"] = 4 * self._trained / gpus
        gpu["ZeRO's buffers"] = element * (sharding.reduce_bucket + sharding.gathered_weights(self._weights))
        return gpu, host


def _largest_settings(source: SourceConfig) -> list[Overrides]:
    """Return a source's `video` settings, and the most that the fields which it names can ask for in their place."""
    most = {"fps": SourceVideoConfig(fps=MOST_FPS), "num_frames": SourceVideoConfig(num_frames=MOST_FRAMES)}
    named = (largest for key, largest in most.items() if getattr(source.fields, key))
    return [source.video.overrides, *(source.video.under(largest).overrides for largest in named)]


def _usable(config: Config, memory: float) -> float:
    return min(memory, (config.train.gpu_memory or memory) * GIB)


def _own_samples(config: Config, gpus: int) -> int:
    return -(-config.train.batch_size * config.train.sequence_parallel // gpus)


def with_changes(config: Config, changes: dict[str, Any]) -> Config:
    """Return a copy of the config, with these values for keys such as `zero.stage`."""
    config = config.model_copy(deep=True)
    for key, value in changes.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, value)
    return config
