"""Decode videos and images, and choose and resize their frames."""
