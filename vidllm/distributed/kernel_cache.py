"""Where the ranks keep the kernels that they compile."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path


def use_local_kernel_cache() -> None:
    """Keep Triton's compiled kernels on this machine. In a home folder on NFS, ranks that compile at once crash."""
    if "TRITON_CACHE_DIR" in os.environ:
        return
    folder = Path(tempfile.gettempdir(), f"vidllm-triton-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():  # Another user's folder could hold code of theirs.
            os.environ["TRITON_CACHE_DIR"] = str(folder)
