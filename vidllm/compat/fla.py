"""What vidllm reads of fla-core's insides."""


def refuses_backward() -> bool:
    """Say whether its guard would refuse the delta rule's backward pass, as it does on Hopper with some Tritons."""
    from fla.ops.common import chunk_o

    return bool(chunk_o.IS_NVIDIA_HOPPER and chunk_o.TRITON_ABOVE_3_4_0 and not chunk_o.TRITON_ABOVE_3_7_1)
