"""A reward that costs nothing and differs between a random model's answers, so that every group is trained on."""

import zlib

import vidllm


@vidllm.register_scorer("checksum")
def checksum(prediction: vidllm.Prediction) -> float:
    return zlib.crc32(prediction.text.encode()) / 2**32
