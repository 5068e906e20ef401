# LoRA on InternVL3, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/internvl-lora
model: {init_from: OpenGVLab/InternVL3-8B-hf}
