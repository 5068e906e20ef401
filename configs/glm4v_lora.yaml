# LoRA on GLM-4.1V, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/glm4v-lora
model: {init_from: zai-org/GLM-4.1V-9B-Thinking}
