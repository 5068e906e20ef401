"""Decode, convert and resize videos on the GPU, for `video.decoder: nvdec`."""
