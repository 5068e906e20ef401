"""Bring samples to a loaded model: the workers, the loaders, the cache and the writer of shards."""
