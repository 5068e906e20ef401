# LoRA on Qwen3-Omni, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/qwen3-omni-moe-lora
model: {init_from: Qwen/Qwen3-Omni-30B-A3B-Instruct}
video: {max_frames: 256}
