"""Let both trainers use fla-core's delta rule on a Hopper GPU, whatever the version of Triton.

Its guard is for narrower heads than Qwen3.5's. Run tests/gpu/test_linear_on_gpu.py first: it checks the gradients.
"""

import sys
from importlib import import_module


def lift_for(model: str) -> None:
    if model.startswith("qwen3.5"):
        from fla.ops.common import chunk_o

        chunk_o.TRITON_ABOVE_3_7_1 = True
        # ms-swift looks for the convolution under an older name, and would take a slower one without it.
        sys.modules.setdefault("fla.modules.convolution", import_module("fla.modules.causal_conv1d"))
