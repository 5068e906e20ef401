"""The best choice of attention kernels for transformers' `generate` with a cache that grows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers import GenerationMixin


@contextmanager
def cudnn_for_the_prefill_alone() -> Iterator[None]:
    """cuDNN is the fastest on a prompt, but would make a plan for each new length of keys, and so for each token."""
    prefill = GenerationMixin._prefill

    def last_use(*given: Any, **options: Any) -> Any:
        torch.backends.cuda.enable_cudnn_sdp(True)
        outputs = prefill(*given, **options)
        torch.backends.cuda.enable_cudnn_sdp(False)
        return outputs

    try:
        with patch.object(GenerationMixin, "_prefill", last_use):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
