"""`vidllm plan`: print a run's memory, and what to change if it does not fit."""

import math
from itertools import islice

from vidllm.cli import inputs
from vidllm.config import Config
from vidllm.config.checks import check_trainable
from vidllm.data.processing.media_format import VideoSize
from vidllm.distributed.zero.config import with_user_file
from vidllm.errors import VidllmError, pluralize, printable
from vidllm.families.base import Family
from vidllm.families.building import check_vocabulary
from vidllm.families.defaults import resolve_run
from vidllm.model.activations.policy import MEMORY_FRACTION
from vidllm.objectives.choice import build_objective
from vidllm.pipeline.step_sizes import StepSizes
from vidllm.training.memory_plan import GIB, MemoryEstimate, MemoryPlanner
from vidllm.training.memory_savings import cheapest, smallest_split


def report(config: Config, gpus: int, gpus_per_host: int, gib: float, reads_data: bool = True) -> bool:
    """Print the estimate, and return whether the config fits as it is."""
    check_trainable(config)
    gpus_per_host = min(gpus, gpus_per_host)
    config, user_file = with_user_file(config)
    if config.train.gpu_memory and config.train.gpu_memory < gib:
        gib = config.train.gpu_memory
        print(f"train.gpu_memory limits each GPU to {gib:g} GiB.")
    sizes = step_sizes(config) if reads_data and config.data.train else None
    config, family = resolve_run(config)
    check_vocabulary(family)
    build_objective(config.train).meet(config, family.chat)
    planner = MemoryPlanner(family, config, user_file, sizes)
    estimate = planner.estimate(config, gpus, gib * GIB)
    _print_run(config, family, planner.largest_video(config), sizes)
    _print_use_of_gpus(config, family, gpus, gpus_per_host)
    too_big = f"\nIt does not fit in {gib:g} GiB, of which {1 - MEMORY_FRACTION:.0%} is kept free"
    _print(estimate, gpus_per_host)
    if estimate.fits:
        host = math.ceil(sum(_host_bytes(estimate, gpus_per_host).values()) / GIB)
        print(f"\nIt fits on {pluralize(gpus, 'GPU')} of {gib:g} GiB, if each host has {host:,} GiB of its own.")
        if estimate.policy.offloaded_layers and (found := smallest_split(planner, config, gpus, gib * GIB)):
            size = found[0]["train.sequence_parallel"]
            print(f"Its activations go to the host. train.sequence_parallel={size} would send fewer there.")
            _print_if_across_hosts(size, gpus_per_host)
    elif found := cheapest(planner, config, gpus, gib * GIB) or smallest_split(planner, config, gpus, gib * GIB):
        overrides = " ".join(f"{key}={value}" for key, value in found[0].items())
        print(f"{too_big}. It does, with the same losses, with:\n  {overrides}\n")
        _print_if_across_hosts(found[0].get("train.sequence_parallel", 1), gpus_per_host)
        _print(found[1], gpus_per_host)
    else:
        has_own_video = any(source.video.overrides for source in config.data.train)
        lora = "model.lora or " if config.train.lr.llm is not None and not config.model.lora else ""
        print(
            f"{too_big}, and no setting that keeps the losses is enough. "
            f"Lower video.max_frames, video.max_tokens or data.max_sample_tokens, or use {lora}a smaller model."
            + " A source's own `video` comes before the run's."
            * has_own_video
        )
    return estimate.fits


def step_sizes(config: Config) -> StepSizes | None:
    """Return the sizes of the run's first steps, or None if this machine cannot tell them."""
    try:
        dataset = inputs.splits(config).train
    except VidllmError as error:
        print(printable(f"The data is left out, since it cannot be read here: {error}"))
        return None
    assert dataset is not None
    preparer = inputs.preparer(config, dataset)
    with inputs.workers(config) as workers:
        sizes = StepSizes.read(config, dataset, inputs.objective(config, preparer).preparer(preparer, "train"), workers)
    if not sizes.are_known:
        print("The data is left out, since some of its videos are remote or cannot be read here.")
    return sizes if sizes.are_known else None


def _print_run(config: Config, family: Family, video: VideoSize, sizes: StepSizes | None) -> None:
    """Say what the figures rest on, where a config may not show it."""
    rates = [f"{part} {'frozen' if rate is None else rate}" for part, rate in config.train.lr]
    print(f"train.lr: {', '.join(rates)}.")
    print(*family.processor(config.video, config.data.max_sample_tokens).describe(config.data), sep="\n")
    if sizes:
        steps = pluralize(len(sizes.steps), "step")
        print(f"The micro-batches are those of the run's first {steps}, by the headers of their videos.")
    else:
        print("Every sample is taken to be as large as the settings allow, and micro-batches to be full.")
    if not (sizes and sizes.has_all_samples):
        size = f" of {video.width}x{video.height}" if family.has_own_processor else ""
        frames = pluralize(video.frames, "frame")
        print(f"The largest video, from 1080p, has {frames}{size} and {video.tokens:,} tokens.")


def _print_use_of_gpus(config: Config, family: Family, gpus: int, gpus_per_host: int) -> None:
    samples = config.train.batch_size
    split = config.train.sequence_parallel
    idle = gpus - samples * split
    if idle > 0:
        remedies = [f"train.batch_size={gpus // split}"]
        sizes = range(split + 1, gpus_per_host + 1) if family.llm_traits.can_split else ()
        enough = (size for size in sizes if gpus % size == gpus_per_host % size == 0 and samples * size >= gpus)
        remedies += [f"train.sequence_parallel={size}" for size in islice(enough, 1)]
        print(f"train.batch_size is {samples}, so {idle} of the GPUs idle. {' or '.join(remedies)} would use them.")
    _print_if_across_hosts(split, gpus_per_host)


def _print_if_across_hosts(split: int, gpus_per_host: int) -> None:
    if gpus_per_host % split:
        print(
            f"A split over {split} GPUs spans hosts of {gpus_per_host}, so attention would wait for the network in "
            "every layer."
        )


def _host_bytes(estimate: MemoryEstimate, ranks: int) -> dict[str, float]:
    return {part: size * (1 if "rank 0" in part else ranks) for part, size in estimate.host.items()}


def _print(estimate: MemoryEstimate, ranks: int) -> None:
    policy = estimate.policy
    measures = [
        f"{pluralize(policy.checkpointed_layers, 'layer')} checkpointed",
        f"{policy.offloaded_layers} offloaded",
    ]
    if 0 < (policy.mlp_tile_tokens or 0) < estimate.tokens:
        measures.append(f"MLP in tiles of {policy.mlp_tile_tokens:,}")
    if policy.head_groups > 1:
        measures.append(f"attention in {policy.head_groups} groups of heads")
    print(f"A micro-batch has {estimate.tokens:,} tokens on each GPU: {', '.join(measures)}.")
    print(
        "The frozen weights stay whole on every GPU."
        if estimate.stage is None
        else f"ZeRO runs at stage {estimate.stage}."
    )
    host = _host_bytes(estimate, ranks)
    for title, parts in {"Per GPU": estimate.gpu, f"Per host of {pluralize(ranks, 'GPU')}": host}.items():
        print(f"\n{title:28}{sum(parts.values()) / GIB:8.1f} GiB")
        for part, size in parts.items():
            if size:
                print(f"  {part:26}{size / GIB:8.1f}")
