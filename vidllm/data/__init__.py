"""From annotation files to packed micro-batches. Nothing here imports torch."""
