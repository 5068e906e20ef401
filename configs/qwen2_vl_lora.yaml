# LoRA on Qwen2-VL, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/qwen2-vl-lora
model: {init_from: Qwen/Qwen2-VL-7B-Instruct}
video: {max_frames: 128}  # So that two frames get up to 128 tokens, however long the video.
