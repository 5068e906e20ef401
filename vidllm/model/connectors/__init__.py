"""Connectors turn patch features into the LLM's tokens. A new one is a file, a config class and an entry here.

Each is built as `Class(config, dims)`, has a `layout`, and maps features [units, frames_per_group, patches, width]
and one question per unit to tokens [units, tokens_per_group + num_separator_tokens, hidden]. Every call must use every
parameter, whatever the data: under ZeRO, ranks that differ in that hang or mix up their gradients.
"""

from torch import nn

from vidllm.config import ConnectorConfig
from vidllm.model.connectors.base import ConnectorDims
from vidllm.model.connectors.llama_vid import LlamaVid
from vidllm.model.connectors.mlp import Mlp
from vidllm.model.connectors.perceiver import Perceiver

CONNECTORS: dict[str, type[nn.Module]] = {"mlp": Mlp, "perceiver": Perceiver, "llama_vid": LlamaVid}


def build_connector(config: ConnectorConfig, dims: ConnectorDims) -> nn.Module:
    return CONNECTORS[config.type](config, dims)
