"""Find out how much of their work the questions on one video can share in a model."""

import torch

from vidllm.config.connectors import PluginConnectorConfig
from vidllm.data.batching.sharing import Sharing
from vidllm.families.base import ModelFamily
from vidllm.families.building import seeded
from vidllm.model.connectors.checks import reads_question
from vidllm.model.fast_path import FastPath, can_pack
from vidllm.model.llm import linear_attention_layers


def sharing_of(family: ModelFamily, fast_path: FastPath, max_tokens: int) -> Sharing:
    """Return what conversations can share, in sequences of up to `max_tokens`."""
    text, obstacle = family.llm_config.get_text_config(), ""
    if linear_attention_layers(text):
        obstacle = "its linear attention would carry one answer over into the next"
    elif not fast_path.packing and not can_pack(family.llm_config):
        obstacle = f"the sequences of a {text.model_type} model cannot be packed"
    elif not fast_path.packing:
        obstacle = "train.kernels is plain"
    return Sharing(obstacle, _reads_question(family), max_tokens)


def _reads_question(family: ModelFamily) -> bool:
    """A plug-in gets the question whatever its layout says, so it is tried."""
    if isinstance(family.spec.connector, PluginConnectorConfig):
        with seeded(0):
            connector = family.new_connector()
            return connector.layout.per_question or reads_question(connector, family.dims)
    with torch.device("meta"):
        return family.new_connector().layout.per_question
