# All of SmolVLM2 but its tower, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/smolvlm-full
model: {init_from: HuggingFaceTB/SmolVLM2-2.2B-Instruct}
