"""The settings under `model.connector`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Discriminator, Tag, ValidationError, model_validator

from vidllm import plugins
from vidllm.config.fields import ByEffect, PositiveInt, Section
from vidllm.errors import VidllmError, did_you_mean


class ConnectorConfig(Section):
    """The base class of a connector's settings."""

    type: str
    pretrained_setting: ClassVar[str | None] = None
    """The name of the setting that holds a hub id or folder, if some of the connector's weights are pretrained."""

    def pretrained_source(self) -> tuple[str, str] | None:
        """Return the name and the value of the setting that says where the pretrained weights are, if there is one."""
        return (self.pretrained_setting, getattr(self, self.pretrained_setting)) if self.pretrained_setting else None


class MlpConfig(ConnectorConfig):
    """Two linear layers over pooled patches, as in LLaVA-OneVision."""

    type: Literal["mlp"] = "mlp"
    stride: PositiveInt = 2
    """Each side of the patch grid shrinks by this factor. Only 2 exports to transformers' LlavaOnevision."""


class PerceiverConfig(ConnectorConfig):
    """A fixed number of tokens for each clip of a few frames, as in Apollo."""

    type: Literal["perceiver"] = "perceiver"
    tokens: PositiveInt = 32
    """Tokens per clip."""
    clip_frames: PositiveInt = 4
    """Frames per clip, taken at `video.fps`."""
    layers: PositiveInt = 2
    """Cross-attention blocks."""
    heads: PositiveInt = 8
    """Attention heads, each 64 wide."""


class LlamaVidConfig(ConnectorConfig):
    """A question-guided context token and pooled content tokens for each frame, as in LLaMA-VID."""

    type: Literal["llama_vid"] = "llama_vid"
    pretrained_setting = "bert"
    bert: ByEffect[str] = "google-bert/bert-base-uncased"
    """A BERT for the Q-Former's text layers, or an InstructBLIP model for all of it. Hub id or folder."""
    queries: PositiveInt = 32
    """Learned queries. An InstructBLIP model brings its own number."""
    grid: PositiveInt = 1
    """Content tokens are a `grid` x `grid` average of the patches."""
    freeze_qformer: bool = False
    """Train only the projections around the Q-Former."""


class PretrainedConnectorConfig(ConnectorConfig):
    """The mergers or the projector of the pretrained model in `model.init_from`."""

    type: Literal["released"] = "released"


class PluginConnectorConfig(ConnectorConfig):
    """A connector from a plug-in. Its other keys are those of the plug-in's `config_class`."""

    # They stay plain values here, so that a manifest can be read without the plug-in.
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _from_own_class(cls, value: Any) -> Any:
        return value.model_dump() if isinstance(value, ConnectorConfig) else value


def _tag(value: Any) -> str:
    name = value.get("type", "mlp") if isinstance(value, dict) else getattr(value, "type", "mlp")
    return name if name in (*plugins.CONNECTORS.built_in, "released") else "plugin"


AnyConnectorConfig = Annotated[
    Annotated[MlpConfig, Tag("mlp")]
    | Annotated[PerceiverConfig, Tag("perceiver")]
    | Annotated[LlamaVidConfig, Tag("llama_vid")]
    | Annotated[PretrainedConnectorConfig, Tag("released")]
    | Annotated[PluginConnectorConfig, Tag("plugin")],
    Discriminator(_tag),
]


def validated_connector(config: ConnectorConfig) -> ConnectorConfig:
    """Return the settings as an instance of the connector's own `config_class`. Its plug-in must be imported."""
    if not isinstance(config, PluginConnectorConfig):
        return config
    config_class = plugins.CONNECTORS.get(config.type, "model.connector.type").config_class
    try:
        return config_class.model_validate(config.model_dump())
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("model.connector", *problem["loc"])))
        if problem["type"] == "extra_forbidden":
            hint = did_you_mean(str(problem["loc"][-1]), config_class.model_fields)
            if config_class is ConnectorConfig:
                hint = " Its class has no config_class that declares settings."
            raise VidllmError(f"{key} is not a setting of the {config.type} connector.{hint}") from None
        raise VidllmError(f"{key}: {problem['msg']}.") from None


def with_defaults(config: AnyConnectorConfig) -> AnyConnectorConfig:
    """Return the settings with a plug-in's defaults filled in, so that a saved model does not depend on those."""
    if not isinstance(config, PluginConnectorConfig):
        return config
    return PluginConnectorConfig(**validated_connector(config).model_dump(mode="json"))
