# LoRA on Qwen3.5, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/qwen3-5-lora
model: {init_from: Qwen/Qwen3.5-4B}
