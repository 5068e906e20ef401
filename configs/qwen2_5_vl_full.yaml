# All of Qwen2.5-VL but its tower, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/qwen2-5-vl-full
model: {init_from: Qwen/Qwen2.5-VL-7B-Instruct}
video: {max_frames: 256}  # So that two frames get up to 128 tokens, however long the video.
