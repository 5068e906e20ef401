"""Train video language models with DeepSpeed. docs/python.md describes the names, which `__init__.pyi` lists."""

import lazy_loader

__version__ = "0.1.0"

# They are imported on first use, so that `vidllm --help` and decoder processes do not pay for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
