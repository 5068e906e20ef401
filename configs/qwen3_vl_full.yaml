# All of Qwen3-VL but its tower, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/qwen3-vl-full
model: {init_from: Qwen/Qwen3-VL-8B-Instruct}
video: {max_frames: 256}  # So that two frames get up to 128 tokens, however long the video.
