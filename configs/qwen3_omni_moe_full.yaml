# All of Qwen3-Omni but its two towers, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/qwen3-omni-moe-full
model: {init_from: Qwen/Qwen3-Omni-30B-A3B-Instruct}
video: {max_frames: 256}
zero: {offload_optimizer: cpu}
