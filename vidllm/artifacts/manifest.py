"""What a model is made of and where each part's weights are, as checkpoints and exports record it in vidllm.json."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.places import moved_along, with_place, without_place
from vidllm.config import AnyConnectorConfig, LoraConfig, Precision, SamplingConfig
from vidllm.errors import VidllmError

MANIFEST = "vidllm.json"
FORMAT = 5
"""Each format added keys, whose defaults describe the one before, but for those named after format 2."""
START = "start"
"""The folder in which a run keeps the checkpoint that it started from, since that one's own run may prune it."""
START_MARK = ".kept-by-vidllm"


_LATER_KEYS = {"times_from", "further_towers", "sound", "audio_tower", "sound_connector"}
"""The keys of a model or of its `video` that were added after runs first stored a model's identity."""
_LISTS = ("merged", "merged_into_tower", "merged_into_connector", "further_towers")


class DamagedManifest(VidllmError):
    """A vidllm.json is missing or cannot be parsed."""


class AnyRes(BaseModel):
    """How LLaVA-OneVision cuts images into tiles."""

    grids: list[tuple[int, int]] = [(rows, columns) for rows in range(1, 7) for columns in range(1, 7)]
    """The rows and columns of tiles that it chooses among."""
    most_kept: int = 9
    """An image's features are scaled down to about this many tiles' worth."""


class ModelSpec(BaseModel):
    """What a model is made of, and where each part's weights are. The fields are the JSON keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    llm: WeightsRef
    tower: WeightsRef
    further_towers: list[WeightsRef] = []
    """Their features are joined to the first one's. Once they are saved, `tower` has a folder for each."""
    tower_layer: int
    connector: AnyConnectorConfig
    connector_weights: WeightsRef | None = None
    """None for a new connector."""
    connector_source: WeightsRef | None = Field(default=None, validation_alias="bert", serialization_alias="bert")
    """The pretrained model that a connector is built from: its config and tokenizer, and for a new one its weights."""
    audio_tower: WeightsRef | None = None
    """A Whisper model, for a model that has no sound encoder of its own."""
    sound_connector: WeightsRef | None = None
    """The weights among which that encoder's connector is. None for a new one."""
    merged: list[WeightsRef] = []
    """Adapters of earlier stages, folded into the LLM as it loads."""
    merged_into_tower: list[WeightsRef] = []
    merged_into_connector: list[WeightsRef] = []
    """Only another trainer's adapters reach a connector."""
    lora: LoraConfig | None = None
    adapter: WeightsRef | None = None
    """None for new adapters."""
    lora_on_experts: bool = False
    """Whether `lora` may reach a mixture's experts. Adapters that were begun without them stay so."""
    llm_config: dict[str, Any] = {}
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    origins: dict[str, WeightsRef] = {}
    """The pretrained models that the first stage started from. They are named, and never needed again."""
    family: str | None = None
    """The `model_type` of a pretrained model that is not a composed one."""
    processor: WeightsRef | None = None
    """For such a model: a folder with its config and its processor."""
    added_tokens: list[str] = []
    anyres: AnyRes | None = None
    quantize: Literal["nf4"] | None = None
    """How the LLM's linear layers are quantised as they load, once `merged` is folded in."""
    merged_into_quantized: list[int] = []
    """The indices of those in `merged` that were trained on quantised weights, and so are folded into such."""
    format_2_frames: bool = False
    """Whether a pretrained model gets the frames that formats 1 and 2 gave it. Later stages inherit this."""
    format_2_samples: bool = False
    """Whether samples are labelled and cut as in formats 1 and 2. It holds for the run that began then, alone."""

    @property
    def towers(self) -> list[WeightsRef]:
        """Where the towers are."""
        return [self.tower, *self.further_towers]

    def map_weights(self, change: Callable[[WeightsRef], WeightsRef]) -> "ModelSpec":
        """Return a copy in which `change` is applied to every reference to weights."""
        changed: dict[str, Any] = {name: change(value) for name, value in self if isinstance(value, WeightsRef)}
        lists = {name: [change(ref) for ref in getattr(self, name)] for name in _LISTS}
        return self.model_copy(update=changed | lists)

    def moved(self, source: Path, target: Path) -> "ModelSpec":
        """Return a copy that has in `target` what this one has in the folder `source`."""

        def move(ref: WeightsRef) -> WeightsRef:
            if not Path(ref.name).is_relative_to(source):
                return ref
            return ref.model_copy(update={"name": str(target / Path(ref.name).relative_to(source))})

        return self.map_weights(move)

    def weight_refs(self) -> list[WeightsRef]:
        """Return every reference to weights that the model needs."""
        single = [value for _, value in self if isinstance(value, WeightsRef)]
        return single + [ref for name in _LISTS for ref in getattr(self, name)]

    def with_adapter_merged(self) -> "ModelSpec":
        """Return the spec of the same model, with its adapter folded into its weights."""
        assert self.adapter and self.lora
        changes = {
            "merged": [*self.merged, self.adapter],
            "merged_into_tower": self.merged_into_tower + [self.adapter] * self.lora.tower,
            "merged_into_quantized": self.merged_into_quantized + [len(self.merged)] * bool(self.quantize),
        }
        return self.model_copy(update=changes | {"adapter": None, "lora": None, "quantize": None})

    def check(self) -> None:
        """Raise a `VidllmError` if weights that are stored elsewhere have changed."""
        for ref in dict.fromkeys(self.weight_refs()):
            ref.check()


class Task(BaseModel):
    """A question that a model was asked about many videos."""

    prompt: str
    """The user's turn, with a `<video>` tag where the video, image or sound stands."""
    system: str | None = None
    classes: list[str] = []
    labels: list[str] = []
    """If its answers are sets of labels, those."""
    share: float
    """Of the training samples."""
    longest_answer: int = 0
    """In bytes, of which a token has one or more."""
    has_images: bool = False
    has_sounds: bool = False
    has_clips: bool = False
    """Whether most of its videos were parts of longer files."""
    video: dict[str, Any] = {}
    """The `video` settings that it was trained with, if its source or its records had their own."""


class Manifest(BaseModel):
    """The content of vidllm.json, which every checkpoint and export has."""

    format: int = FORMAT
    kind: Literal["checkpoint", "bundle", "onevision", "transformers", "adapter"]
    model: ModelSpec
    video: SamplingConfig
    max_sample_tokens: int | None = None
    """The limit of its training, to which the `video` settings of a source or a record were lowered."""
    precision: Precision
    checksums: dict[str, str] = {}
    """Size and CRC-32 of each file of a checkpoint."""
    tasks: list[Task] = []
    """The commonest comes first."""
    folder: Path | None = Field(default=None, exclude=True)
    """Where the manifest was read from."""

    def identity(self) -> str:
        """Return what is equal for models that give the same answers, by their content."""
        weights = [ref.identity() for ref in self.model.weight_refs()]
        nameless = self.model.map_weights(lambda _: WeightsRef(name=""))
        left_out = {"origins", "lora_on_experts"}  # The adapter's own identity covers the second.
        described = [weights, _identifying(nameless, left_out), _identifying(self.video, set()), self.precision]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def write(self, folder: Path) -> None:
        """Write the manifest, so that its folder or its run can be moved. An export's has no path of this machine."""
        folder = folder.absolute()

        def relative(ref: WeightsRef) -> WeightsRef:
            path = Path(ref.name)
            if path.is_relative_to(folder):
                return WeightsRef(name=f"./{path.relative_to(folder)}")
            if self.kind != "checkpoint":
                return without_place(ref)
            if path.is_relative_to(folder.parent / START):
                return ref.model_copy(update={"name": f"./../{path.relative_to(folder.parent)}"})
            return ref

        model = self.model.map_weights(relative)
        if self.kind != "checkpoint":
            model.origins = {part: without_place(ref) for part, ref in model.origins.items()}
        text = self.model_copy(update={"model": model, "format": FORMAT}).model_dump_json(indent=2)
        (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Return a folder's manifest, with absolute paths."""

        def absolute(ref: WeightsRef) -> WeightsRef:
            if ref.name.startswith("./../"):
                return ref.model_copy(update={"name": str((folder / ref.name).resolve())})
            if ref.name.startswith("./"):
                return WeightsRef(name=str(folder.absolute() / ref.name))
            return moved_along(with_place(ref, folder), folder)

        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            if stored["format"] > FORMAT:
                raise VidllmError(f"{folder} has format {stored['format']}, newer than {FORMAT}. Upgrade vidllm.")
            manifest = cls.model_validate(stored)
        except (OSError, ValueError, ValidationError, KeyError, TypeError) as error:
            raise DamagedManifest(f"{folder / MANIFEST} cannot be read ({str(error).splitlines()[0]})") from None
        model = manifest.model.map_weights(absolute)
        if manifest.format <= 2:
            model.format_2_frames = model.format_2_samples = True
        return manifest.model_copy(update={"model": model, "folder": folder})


def _identifying(settings: BaseModel, left_out: set[str]) -> dict[str, Any]:
    """Return the settings without the later keys that have their defaults, so that stored identities stay valid."""
    fields = type(settings).model_fields
    unused = {name for name in _LATER_KEYS & fields.keys() if getattr(settings, name) == fields[name].default}
    return settings.model_dump(mode="json", exclude=left_out | unused)
