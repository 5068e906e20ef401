# LoRA on Qwen3-VL, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/qwen3-vl-lora
model: {init_from: Qwen/Qwen3-VL-8B-Instruct}
video: {max_frames: 128}  # So that two frames get up to 128 tokens, however long the video.
