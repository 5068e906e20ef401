"""Model families: what builds the tower, connector and LLM of a model, and prepares its inputs."""
