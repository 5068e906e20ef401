# LoRA on Gemma 4, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/gemma4-lora
model: {init_from: google/gemma-4-E4B-it}
