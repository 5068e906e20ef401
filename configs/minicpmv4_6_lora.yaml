# LoRA on MiniCPM-V 4.6, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/minicpmv4-6-lora
model: {init_from: openbmb/MiniCPM-V-4.6}
