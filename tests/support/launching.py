"""Start the real commands."""

import subprocess
import sys
from pathlib import Path

from support.ranks import TIMEOUT, free_port

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts/train.py"


def command(launcher, config_file, *overrides, count=2, script=SCRIPT):
    start = {
        "deepspeed": ["deepspeed", "--quiet", "--num_accelerators", count, "--master_port", free_port(), script],
        "torchrun": ["torchrun", "--nproc-per-node", count, "--master-port", free_port(), script],
        "python": [sys.executable, script],
        "vidllm": ["vidllm", "train"],
    }[launcher]
    return [str(part) for part in (*start, "--config", config_file, *overrides)]


def run(arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done
