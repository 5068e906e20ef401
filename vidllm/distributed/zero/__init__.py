"""ZeRO sharding and offload. This is the only package that imports DeepSpeed."""
