"""Connectors turn the tower's features into the LLM's visual tokens. `base.py` has the interface."""

from vidllm import plugins
from vidllm.config import ConnectorConfig
from vidllm.config.connectors import validated_connector
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.connectors.llama_vid import LlamaVid
from vidllm.model.connectors.mlp import Mlp
from vidllm.model.connectors.perceiver import Perceiver

BUILT_IN: dict[str, type[Connector]] = {"mlp": Mlp, "perceiver": Perceiver, "llama_vid": LlamaVid}


def build_connector(config: ConnectorConfig, dims: ConnectorDims) -> Connector:
    """Return a new connector of the type that the config names, built in or from a plug-in."""
    build = BUILT_IN.get(config.type) or plugins.CONNECTORS.get(config.type, "model.connector.type").build
    return build(validated_connector(config), dims)
