"""What the families in `models/` share: their parts are transformers' own modules, cut out of one model."""

import copy
import re
import sys
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModel,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from vidllm.artifacts.hub import WeightsRef, copy_small_files
from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.artifacts.tensors import assign_weights, load_model, read_config, read_tensors, write_tensors
from vidllm.audio.tower import AudioTower
from vidllm.config import SamplingConfig
from vidllm.config.connectors import PretrainedConnectorConfig
from vidllm.data.processing.chat_template import Placeholders
from vidllm.data.processing.pretrained import PretrainedFormat, normalization_of
from vidllm.data.processing.sound_format import SoundFormat
from vidllm.errors import VidllmError
from vidllm.families import source_weights
from vidllm.families.base import Family, Part, stored_precision
from vidllm.families.hearing import Hearing, OwnHearing
from vidllm.model import lora
from vidllm.model.connectors.base import ConnectorDims
from vidllm.model.connectors.chunked import SOUND
from vidllm.model.llm import read_tokenizer, with_overrides
from vidllm.types import Resize
from vidllm.vision.loading import require_unsharded
from vidllm.vision.tower import Preprocessing, Tower, TowerSize

# What may stand before a part's own names: in a peft adapter, in today's transformers files, and in older ones.
_OUTER = r"(base_model\.model\.)?(thinker\.)?(model\.)?"
AUDIO_TOWER = "audio_tower"
"""Where a sound encoder is in transformers' base model."""


class PretrainedTower(Tower):
    """A pretrained model's vision encoder. Its weights have the names that they have in the whole model."""

    def __init__(self, name: str, model: PreTrainedModel, preprocessing: Preprocessing, dims: ConnectorDims) -> None:
        super().__init__()
        self.add_module(name, model)
        self.preprocessing = preprocessing
        self.patches = dims.patches
        self.width = dims.vision_dim

    def save(self, folder: Path) -> None:
        write_tensors(folder, ((name, tensor.cpu()) for name, tensor in self.state_dict().items()))

    def to_transformers(self) -> None:
        return None

    def compile_kernels(self) -> None:
        """Do nothing: a vision transformer's plain layers are as fast as compiled ones."""


class PretrainedFamily(Family):
    """A family whose tower, connector and LLM are parts of one transformers class, and whose inputs are its own."""

    has_own_processor = True
    rates = (1e-5, 1e-4)
    model_type: ClassVar[str]
    """As in the model's config.json."""
    title: ClassVar[str]
    """Its name, as its makers write it."""
    tower_name: ClassVar[str]
    """Where the tower is in transformers' base model."""
    decoder_name: ClassVar[str] = "language_model"
    connector_parent: ClassVar[str] = ""
    """The path of the module that holds the connector's modules, if that is not the base model."""
    connector_names: ClassVar[tuple[str, ...]]
    sound_connector_parent: ClassVar[str] = ""
    sound_connector_names: ClassVar[tuple[str, ...]] = ()
    """The same for a sound encoder's connector, which the family's own holds as `sound`."""
    format_class: ClassVar[type[PretrainedFormat]]
    section: ClassVar[str | None] = None
    """The key in config.json of the model that trains, if that is only a part of what is stored."""

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.processor is not None
        folder = spec.processor.files(weights=False)
        self.config = self._read_config(folder)
        """The whole model's config, as it was released."""
        self.hf_processor = _read_processor(folder)
        llm_folder = spec.llm.files(weights=False)
        stored = spec.llm.stored_config()
        if stored.get("model_type") == self.model_type:
            whole = self._read_config(llm_folder)
            text = whole.text_config
            text.tie_word_embeddings = _is_tied(whole, stored.get(self.section or "", stored))
        else:
            text = (
                type(self.config.text_config).from_pretrained(llm_folder) if self.section else read_config(llm_folder)
            )
        if hasattr(text, "num_experts"):
            text.output_router_logits = False  # The causal class reads it, and not every family's config has it.
        tokenizer = read_tokenizer(llm_folder, spec.chat_template)
        if not tokenizer.chat_template:
            tokenizer.chat_template = self.hf_processor.chat_template
        super().__init__(spec, with_overrides(text, spec.llm_config), tokenizer, self._placeholders(spec))
        usual_size, patches, vision_dim = self._describe_tower()
        self.preprocessing = Preprocessing(usual_size, *normalization_of(self.hf_processor.video_processor))
        self.dims = ConnectorDims(patches, vision_dim, text.hidden_size)

    @abstractmethod
    def _describe_tower(self) -> tuple[Resize, int, int]:
        """Return the usual size of a frame, its number of features, and their width."""

    @abstractmethod
    def _new_tower(self, vision_config: PreTrainedConfig) -> PretrainedTower:
        """Return a tower whose weights are yet to be loaded."""

    def _placeholders(self, spec: ModelSpec) -> Placeholders:
        """Return how the chat template marks media."""
        audio = self.hf_processor.audio_token if getattr(self.config, "audio_config", None) else None
        return Placeholders(self.hf_processor.video_token, self.hf_processor.image_token, audio=audio)

    def _modeling(self, name: str) -> Any:
        """Return one of transformers' classes for this model."""
        return getattr(sys.modules[self.model_class.__module__], name)

    @cached_property
    def _on_meta(self) -> PreTrainedModel:
        """transformers' base model without its weights, for its methods."""
        with torch.device("meta"):
            return AutoModel.from_config(self.config)

    def _own_hearing(self, sound_format: SoundFormat, width: int, new_tower: Callable[[], AudioTower]) -> Hearing:
        """Return what `hearing` does, for a family that has a sound encoder."""
        names = rf"{_OUTER}(?!{self._sound_connector_pattern})(?={AUDIO_TOWER}\.)"
        return OwnHearing(self.spec, sound_format, width, new_tower, names)

    @property
    def _sound_connector_pattern(self) -> str:
        return f"{re.escape(self.sound_connector_parent)}(?=({'|'.join(self.sound_connector_names)})\\.)"

    def _read_config(self, folder: Path) -> PreTrainedConfig:
        config = read_config(folder)
        return getattr(config, self.section) if self.section else config

    def save_config(self, config: PreTrainedConfig, folder: Path) -> None:
        """Put what `whole_config` gave into the config.json of an export."""
        if self.section:
            stored = read_config(folder)
            setattr(stored, self.section, config)
            config = stored
        config.save_pretrained(folder)

    @classmethod
    def describe_pretrained(cls, weights: WeightsRef, config: Mapping[str, Any]) -> Manifest:
        """Return the manifest for a model as transformers stores it, from the content of its config.json."""
        if config.get("quantization_config"):
            raise VidllmError(f"{weights.name} is quantised, so it cannot be trained. Name the model in 16 bits.")
        spec = ModelSpec(
            family=config["model_type"],
            **dict.fromkeys(["llm", "tower", "connector_weights", "processor"], weights),  # type: ignore[arg-type]
            tower_layer=-1,
            connector=PretrainedConnectorConfig(type="released"),
            origins={"llm": weights, "tower": weights},
        )
        video = SamplingConfig(fps=None, max_frames=None)
        return Manifest(kind="transformers", model=spec, video=video, precision=stored_precision(config))

    def media_format(self, video: SamplingConfig, max_tokens: int | None) -> PretrainedFormat:
        if video.timestamps:
            raise VidllmError(f"video.timestamps is set, but {self.title} has a prompt of its own. Remove the setting.")
        model = self.chat, self.hf_processor, self.config, self.preprocessing.resize
        return self.format_class(*model, video.with_own_defaults(), max_tokens, self.spec.format_2_frames)

    def connector_growth(self) -> float:
        return 3.3  # It keeps its features normalised, and twice more around its activation.

    def tower_on_meta(self) -> PretrainedTower:
        """Return the tower as shapes without memory."""
        with torch.device("meta"):
            return self._new_tower(copy.deepcopy(self.config.vision_config))

    def tower_size(self) -> TowerSize:
        tower = self.tower_on_meta()
        return TowerSize(
            sum(weight.numel() for weight in tower.parameters()),
            len(tower.blocks),
            tower.hidden_elements(),
            tower.frames_per_feature,
            takes_any_size=tower.takes_any_size,
        )

    def connector_weights(self, seed: int) -> Mapping[str, torch.Tensor]:
        assert self.spec.connector_weights is not None
        weights = self.read_part("connector", self.spec.connector_weights)
        if not self.spec.merged_into_connector:
            return weights
        with torch.device("meta"):
            connector = self.new_connector()
        assign_weights(connector, weights, torch.float32, self.spec.connector_weights.name)
        for adapter in self.spec.merged_into_connector:
            lora.merge_adapters(connector, adapter.files(), partial(self.stored_name, "connector"))
        return connector.state_dict()

    def stored_name(self, part: Part, name: str) -> str:
        if part == "llm":
            return re.sub(r"^model\.", f"model.{self.decoder_name}.", name)
        if part == "connector" and name.startswith(f"{SOUND}."):
            return f"model.{self.sound_connector_parent}{name.removeprefix(f'{SOUND}.')}"
        return f"model.{self.connector_parent if part == 'connector' else ''}{name}"

    def save_processor(self, folder: Path, saved: ModelSpec) -> None:
        """Write what `processor` refers to in the spec that is being `saved`."""
        assert self.spec.processor is not None
        copy_small_files(self.spec.processor.files(weights=False), folder)
        if not source_weights.whole_model(saved):
            source_weights.keep(self.spec, self.shapes(), folder)

    def shapes(self) -> Mapping[str, torch.Tensor]:
        """Return the whole model's weights that may train, on the meta device."""
        with torch.device("meta"):
            weights = self.model_class(self.whole_config(self.llm_config)).state_dict()
        frozen = re.compile(rf"{_OUTER}(?!{self._sound_connector_pattern}){AUDIO_TOWER}\.")
        return {name: weight for name, weight in weights.items() if not frozen.match(name)}

    def read_part(self, part: Part, weights: WeightsRef) -> dict[str, torch.Tensor]:
        """Return the tower's or the connector's weights by its own names, from a larger model or its own folder."""
        connector = f"({re.escape(self.connector_parent)})?(?=({'|'.join(self.connector_names)})\\.)"
        pattern = _OUTER + (connector if part == "connector" else rf"(?!{connector})(?={self.tower_name}\.)")
        renames = {pattern: ""}
        if part == "connector" and self.sound_connector_names:
            renames[rf"{_OUTER}({SOUND}\.|{self._sound_connector_pattern})"] = f"{SOUND}."
        return read_tensors(weights.files(part=renames), renames)

    def whole_config(self, text_config: PreTrainedConfig) -> PreTrainedConfig:
        """Return the whole model's config, with this one for its LLM."""
        config = copy.deepcopy(self.config)
        config.text_config = copy.deepcopy(text_config)
        config.tie_word_embeddings = text_config.tie_word_embeddings
        config.text_config.name_or_path = ""
        if hasattr(config.text_config, "mtp_num_hidden_layers"):  # transformers does not load those layers.
            config.text_config.mtp_num_hidden_layers = 0
        if "vocab_size" in vars(config):
            config.vocab_size = text_config.vocab_size
        return config

    @property
    def model_class(self) -> type[PreTrainedModel]:
        """transformers' class for the whole model."""
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(self.config)]

    @property
    def loading_class(self) -> str:
        return self.model_class.__name__ if self.section else super().loading_class

    def _read_tower(self, dtype: torch.dtype) -> Tower:
        with no_init_weights():
            tower = self._new_tower(copy.deepcopy(self.config.vision_config))
        require_unsharded(tower)
        assign_weights(tower, self.read_part("tower", self.spec.tower), dtype, self.spec.tower.name)
        return tower.eval().requires_grad_(False)

    def _read_llm(self, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
        folder = self.spec.llm.files()
        llm = self._llm_traits(config).empty_llm(dtype)  # Memory that is never written to costs nothing.
        if self.spec.llm.stored_config()["model_type"] == self.model_type:
            # Only the whole class knows how the released files differ from the modules, as in the experts' layout.
            whole = load_model(self.model_class, folder, self.whole_config(config), dtype)
            llm.model = getattr(whole.model, self.decoder_name, whole.model)
            llm.lm_head = whole.lm_head
            llm.config = llm.model.config
        else:
            stored = read_tensors(folder)
            tied = {"lm_head.weight": stored["model.embed_tokens.weight"]} if config.tie_word_embeddings else {}
            assign_weights(llm, tied | stored, dtype, self.spec.llm.name)
            llm.tie_weights()
        return llm.eval()


def _is_tied(config: PreTrainedConfig, stored: Mapping[str, Any]) -> bool:
    """Say whether the head is the embedding. Older files say so only for the text model, which then holds."""
    if "tie_word_embeddings" in stored:
        return config.tie_word_embeddings
    default = getattr(config.text_config, "tie_word_embeddings", config.tie_word_embeddings)
    return stored.get("text_config", {}).get("tie_word_embeddings", default)


def _read_processor(folder: Path) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
    else:
        if getattr(processor, "video_processor", None):
            return processor
        cause = "it has only a tokenizer"
    raise VidllmError(f"{folder} has no usable processor ({cause}). Save the original model's processor there too.")
