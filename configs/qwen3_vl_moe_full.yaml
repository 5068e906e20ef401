# All of Qwen3-VL's mixture of experts but its tower, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/qwen3-vl-moe-full
model: {init_from: Qwen/Qwen3-VL-30B-A3B-Instruct}
video: {max_frames: 256}  # So that two frames get up to 128 tokens, however long the video.
zero: {offload_optimizer: cpu}
