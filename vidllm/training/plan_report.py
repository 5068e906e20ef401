"""`vidllm plan`: print a run's memory, and what to change if it does not fit."""

from vidllm.assembly import Assembly
from vidllm.config import Config
from vidllm.errors import counted
from vidllm.model_config import plan_model
from vidllm.training.plan import GIB, Estimate, Planner
from vidllm.zero.settings import zero_in_force


def report(config: Config, gpus: int, gpus_per_host: int, gib: float) -> bool:
    """Return whether the config fits as it is."""
    config = config.model_copy(update={"zero": zero_in_force(config)})
    if config.train.gpu_memory and config.train.gpu_memory < gib:
        gib = config.train.gpu_memory
        print(f"train.gpu_memory limits each GPU to {gib:g} GiB.")
    planner = Planner(Assembly(plan_model(config.model, config.train.lr.llm is not None)))
    estimate = planner.estimate(config, gpus, gib * GIB)
    _print(estimate, min(gpus, gpus_per_host))
    if estimate.fits:
        print(f"\nIt fits on {counted(gpus, 'GPU')} of {gib:g} GiB.")
    elif found := planner.cheapest(config, gpus, gib * GIB):
        overrides = " ".join(f"{key}={value}" for key, value in found[0].items())
        print(f"\nIt does not fit in {gib:g} GiB. It does, with the same losses, with:\n  {overrides}\n")
        _print(found[1], min(gpus, gpus_per_host))
    else:
        print(
            f"\nIt does not fit in {gib:g} GiB, and no setting that keeps the losses is enough. "
            "Lower video.max_frames or data.max_sample_tokens, or use model.lora or a smaller model."
        )
    return estimate.fits


def _print(estimate: Estimate, ranks: int) -> None:
    thrift = estimate.thrift
    print(
        f"A row of the longest videos has {estimate.tokens:,} tokens: "
        f"{counted(thrift.recomputed, 'layer')} recomputed, {thrift.offloaded} offloaded"
        + (f", MLP in tiles of {thrift.mlp_tile:,}." if thrift.mlp_tile else ".")
    )
    host = {part: size * (1 if "rank 0" in part else ranks) for part, size in estimate.host.items()}
    for title, parts in {"Per GPU": estimate.gpu, f"Per host of {counted(ranks, 'GPU')}": host}.items():
        print(f"\n{title:28}{sum(parts.values()) / GIB:8.1f} GiB")
        for part, size in parts.items():
            if size:
                print(f"  {part:26}{size / GIB:8.1f}")
