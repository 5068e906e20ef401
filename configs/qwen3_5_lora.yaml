# LoRA on Qwen3.5, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/qwen3-5-lora
model: {init_from: Qwen/Qwen3.5-4B}
video: {max_frames: 128}  # So that two frames get up to 128 tokens, however long the video.
