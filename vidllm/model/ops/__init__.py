"""Attention, log-probabilities and fused kernels for packed sequences."""
