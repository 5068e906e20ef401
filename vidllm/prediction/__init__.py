"""`vidllm predict`: answers for many videos, or for the windows of long ones."""
