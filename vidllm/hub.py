"""Find the files of a pretrained model, and record exactly which ones they were."""

import hashlib
import re
from pathlib import Path

from pydantic import BaseModel

from vidllm.errors import VidllmError, did_you_mean

OPEN_CLIP = "open_clip:"
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS = (
    ["model*.safetensors", "open_clip_model.safetensors"],
    ["pytorch_model*.bin", "open_clip_pytorch_model.bin"],
)
_BLOCK, _BLOCKS = 1 << 16, 256


class Base(BaseModel, frozen=True):
    """A pretrained part: a hub id at one commit, or a folder or file with a digest of its weights."""

    name: str
    revision: str | None = None
    digest: str | None = None

    @property
    def is_pinned(self) -> bool:
        """Whether it is recorded as someone else's. If not, it belongs to the checkpoint or export that names it."""
        return bool(self.revision or self.digest or self.name.startswith(OPEN_CLIP))

    def files(self, weights: bool = True) -> Path:
        """Return the local folder or file, downloading it if need be."""
        if self.revision:
            return _download(self.name, self.revision, weights)
        path = Path(self.name)
        if not path.exists():
            raise VidllmError(f"{path} is gone, and this model is built on its weights. Put it back.")
        return path

    def check(self) -> None:
        """Refuse a folder whose weights are not the ones recorded."""
        if self.digest and digest(self.files()) != self.digest:
            raise VidllmError(
                f"The weights in {self.name} have changed since this model was trained on them. Put the originals back."
            )


def find(name: str, key: str) -> Base:
    """Pin the hub id or path that the setting `key` names."""
    check_name(name, key)
    path = Path(name).expanduser()
    if path.exists():
        return Base(name=str(path.absolute()), digest=digest(path))
    try:
        return Base(name=name, revision=_download(name, None, weights=False).name)
    except VidllmError as error:
        raise VidllmError(f"{key}: {error}") from None


def find_tower(name: str) -> Base:
    """Pin a tower. Of open_clip's, only those named by architecture and tag stay in its hands."""
    if not name.startswith(OPEN_CLIP):
        return find(name, "model.tower")
    rest = name.removeprefix(OPEN_CLIP)
    place = rest.removeprefix("local-dir:").removeprefix("hf-hub:")
    if place != rest or Path(place).expanduser().is_dir():
        return find(place, "model.tower")
    return Base(name=name)


def check_name(name: str, key: str) -> None:
    """Without the network, refuse a name that is neither on disk nor likely to be a hub id."""
    path = Path(name).expanduser()
    if not path.exists() and not _HUB_ID.fullmatch(name):
        raise VidllmError(f"{key}: {name} does not exist.{near(path)}")


def near(path: Path) -> str:
    """Return a sentence that suggests an existing path like this one, or nothing."""
    if not path.parent.is_dir():
        return ""
    return did_you_mean(path.name, (entry.name for entry in path.parent.iterdir()))


def digest(path: Path) -> str:
    """Hash up to 16 MiB of each weight file, spread evenly, so that 100 GB take seconds."""
    files = [path] if path.is_file() else sorted([*path.glob("*.safetensors"), *path.glob("*.bin")])
    hashed = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        hashed.update(str(size).encode())
        with file.open("rb") as stream:
            for offset in range(0, size, max(_BLOCK, size // _BLOCKS)):
                stream.seek(offset)
                hashed.update(stream.read(_BLOCK))
    return hashed.hexdigest()


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download  # Slow to import, and a config error should be instant.

    def fetch(patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        except (OSError, ValueError) as error:
            raise VidllmError(
                f"{name} is no folder here, and the Hugging Face Hub did not give it ({type(error).__name__}). "
                f"Check the name, the network and `hf auth login`.{near(Path(name))}"
            ) from None

    folder = fetch(_SMALL_FILES)
    if not weights:
        return folder
    if (folder / "vidllm.json").is_file():  # A bundle has a folder for each part.
        return fetch([*_SMALL_FILES, "*.safetensors"])
    for patterns in _WEIGHTS:
        folder = fetch(_SMALL_FILES + patterns)
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder
