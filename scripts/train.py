"""For launchers: `deepspeed scripts/train.py --config run.yaml [key.path=value ...]`."""

import sys

from vidllm.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
