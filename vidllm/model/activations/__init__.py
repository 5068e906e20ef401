"""Fit a micro-batch's activations into memory, by activation checkpointing, tiling and CPU offload."""
