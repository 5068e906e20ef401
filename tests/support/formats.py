"""Where the archives of released formats are, and how to start from their exports."""

import json
import shutil
import tempfile
from pathlib import Path

from support.ranks import Ranks
from vidllm.config.loading import load_config

FOLDER = Path(__file__).parents[1] / "formats"


def starting_from(root, export, output_dir):
    """An adapter's export needs to be told where its bases are now."""
    weight_refs = f", llm: {root / 'llama'}, tower: {root / 'clip-vision'}" if export == "adapter" else ""
    if export == "family-adapter":
        weight_refs = f", llm: {root / 'qwen3_vl'}, lora: {{rank: 2}}"
    overrides = f"model={{init_from: {root / export}{weight_refs}}}", "train.steps=1", f"output_dir={output_dir}"
    return load_config(root / "config.yaml", overrides)


def write_archive(name, write, count):
    """Make an archive of what `write(root, scratch, ranks)` puts into a new folder."""
    archive, group = FOLDER / f"{name}.zip", Ranks(count)
    assert not archive.exists(), f"{archive} is written already."
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as scratch:
        try:
            write(Path(root), Path(scratch), group)
        finally:
            group.close()
        shutil.make_archive(archive.with_suffix(""), "zip", root)


def unpack(name, folder):
    """Unpack an archive, mend its configs' paths as a user would, and return its losses."""
    shutil.unpack_archive(FOLDER / f"{name}.zip", folder)
    about = json.loads((folder / "about.json").read_text())
    for config in folder.rglob("*.yaml"):
        config.write_text(config.read_text().replace(about["root"], str(folder)))
    return about["losses"]
