# LoRA on Qwen3-VL's mixture of experts, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/qwen3-vl-moe-lora
model: {init_from: Qwen/Qwen3-VL-30B-A3B-Instruct}
video: {max_frames: 128}  # So that two frames get up to 128 tokens, however long the video.
