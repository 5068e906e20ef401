"""Fill in the settings that a run's model decides: frames, learning rates, the token limit and the ZeRO stage."""

from vidllm.artifacts.manifest import ModelSpec
from vidllm.config import Config, DataConfig, ModelConfig, ZeroConfig
from vidllm.config.checks import inherits_model
from vidllm.config.connectors import with_defaults
from vidllm.config.schema import RatesConfig
from vidllm.data.history import earlier_stage
from vidllm.errors import VidllmError
from vidllm.families.base import Family
from vidllm.families.loading import family_class, family_of
from vidllm.families.spec import inherited_connector, new_spec, open_parent
from vidllm.model.llm import context_length


def resolve_run(config: Config, format_2_frames: bool = False) -> tuple[Config, Family]:
    """Return a new run's model, and its config with all that the model decides."""
    model = config.model.model_copy(update={"init_from": earlier_stage(config)})
    parent = open_parent(model)
    spec = new_spec(model, parent, config.train.lr.llm is not None)
    spec.format_2_frames |= format_2_frames
    family = family_of(spec)
    video = config.video.over(parent.video) if parent else config.video
    data = config.data.model_copy(update={"max_sample_tokens": sample_limit(config.data, family)})
    return resolved_config(config.model_copy(update={"video": video, "data": data}), spec), family


def resumed_config(config: Config, spec: ModelSpec, recorded: Config) -> Config:
    """Return a resumed run's config. What its model decided at the start stays, whatever the defaults are now."""
    config = config.model_copy()
    if inherits_model(config.model):
        config.video = config.video.over(recorded.video)
    if "max_sample_tokens" not in config.data.model_fields_set:
        config.data = config.data.model_copy(update={"max_sample_tokens": recorded.data.max_sample_tokens})
    if family_class(spec).rates and "lr" not in config.train.model_fields_set:
        config.train = config.train.model_copy(update={"lr": recorded.train.lr})
    return resolved_config(config, spec)


def sample_limit(data: DataConfig, family: Family) -> int:
    """Return `data.max_sample_tokens`, which by default is at most the LLM's context."""
    if "max_sample_tokens" in data.model_fields_set or family.spec.format_2_frames:
        return data.max_sample_tokens
    return min(data.max_sample_tokens, context_length(family.llm_config) or data.max_sample_tokens)


def resolved_config(config: Config, spec: ModelSpec) -> Config:
    """Return the config with what `init_from` or a plug-in decided, where it does not say."""
    resolved: dict[str, object] = {"model": _resolved_model(config.model, spec)}
    has_own_processor = family_class(spec).has_own_processor
    if has_own_processor:
        resolved["video"] = config.video.with_own_defaults()
    if spec.quantize:
        resolved["zero"] = _for_quantized(config)
    # The settings' own default is for a new connector, and would ruin a trained one.
    defaults = config.train.objective.rates or family_class(spec).rates
    if defaults and "lr" not in config.train.model_fields_set:
        rate, of_adapters = defaults
        is_plain_lora = spec.lora and has_own_processor  # Servers take no adapter that holds a connector.
        of_connector = None if is_plain_lora else rate
        if spec.audio_tower and not config.train.objective.rates:  # Its connector has more to learn.
            of_connector = of_adapters
        rates = RatesConfig(connector=of_connector, llm=of_adapters if spec.lora else rate)
        resolved["train"] = config.train.model_copy(update={"lr": rates})
    return config.model_copy(update=resolved)


def _for_quantized(config: Config) -> ZeroConfig:
    """Return stage 2 at most. The quantised LLM is whole on every rank, so ZeRO has only the adapters to shard."""
    zero = config.zero
    if config.train.fp8:
        raise VidllmError("model.quantize and train.fp8 are both set. Remove one.")
    if zero.offload_params != "none" or zero.offload_optimizer == "nvme":
        raise VidllmError(
            "model.quantize keeps the weights on the GPU, so it goes with neither zero.offload_params nor NVMe. "
            "Set zero.offload_params=none, and zero.offload_optimizer to none or cpu."
        )
    return zero if zero.allows_replication else zero.model_copy(update={"stage": min(zero.sharded_stage, 2)})


def _resolved_model(config: ModelConfig, spec: ModelSpec) -> ModelConfig:
    if not inherits_model(config):
        return config.model_copy(update={"connector": with_defaults(config.connector)})
    unsaid = {
        key: getattr(spec, key) for key in ("tower_layer", "lora", "quantize") if key not in config.model_fields_set
    }
    unsaid |= {} if "anyres" in config.model_fields_set else {"anyres": spec.anyres is not None}
    return config.model_copy(update=unsaid | {"connector": inherited_connector(spec, config)})
