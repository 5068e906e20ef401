"""Probe a video or an image, plan which of its frames to take, and decode those."""
