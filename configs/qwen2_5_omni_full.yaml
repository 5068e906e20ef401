# All of Qwen2.5-Omni but its two towers, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/qwen2-5-omni-full
model: {init_from: Qwen/Qwen2.5-Omni-7B}
video: {max_frames: 256}
