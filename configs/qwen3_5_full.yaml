# All of Qwen3.5 but its tower, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/qwen3-5-full
model: {init_from: Qwen/Qwen3.5-9B}
video: {max_frames: 256}  # So that two frames get up to 128 tokens, however long the video.
