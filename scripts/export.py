"""`python scripts/export.py RUN_OR_CHECKPOINT OUT`, the same as `vidllm export`."""

import sys

from vidllm.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
