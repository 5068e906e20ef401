"""Where the archives of released formats are, and how to start from their exports."""

from pathlib import Path

from vidllm.config.loading import load_config

FOLDER = Path(__file__).parents[1] / "released"


def starting_from(root, export, output_dir):
    """An adapter's export needs to be told where its bases are now."""
    weight_refs = f", llm: {root / 'llama'}, tower: {root / 'clip-vision'}" if export == "adapter" else ""
    if export == "family-adapter":
        weight_refs = f", llm: {root / 'qwen3_vl'}, lora: {{rank: 2}}"
    overrides = f"model={{init_from: {root / export}{weight_refs}}}", "train.steps=1", f"output_dir={output_dir}"
    return load_config(root / "config.yaml", overrides)
