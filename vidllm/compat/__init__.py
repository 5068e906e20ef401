"""Every patch and private attribute of torch, transformers, fla-core and PyAV that vidllm relies on.

DeepSpeed's are in `vidllm.distributed.zero.compat`. tests/unit/test_compat.py checks that they all still exist.
"""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace an attribute for the length of the block. It must exist, so that a renamed one is noticed."""
    original = getattr(owner, name)
    is_own = name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
