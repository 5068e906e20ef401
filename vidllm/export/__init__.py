"""Turn a checkpoint into a model that stands alone. `exporter.py` chooses the format."""
