# LoRA on Qwen2.5-Omni, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/qwen2-5-omni-lora
model: {init_from: Qwen/Qwen2.5-Omni-7B}
video: {max_frames: 256}
