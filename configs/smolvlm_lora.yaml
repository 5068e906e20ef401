# LoRA on SmolVLM2, on one card of 24 GiB.
base: released_lora.yaml
output_dir: runs/smolvlm-lora
model: {init_from: HuggingFaceTB/SmolVLM2-2.2B-Instruct}
zero: {offload_optimizer: none, offload_params: none}  # It fits as it is.
