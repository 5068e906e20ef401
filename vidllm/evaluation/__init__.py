"""Compute the loss on held-out samples, generate answers and score them."""
