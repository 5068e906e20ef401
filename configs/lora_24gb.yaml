# LoRA on a 7B model, with videos of 128 frames, on one card of 24 GiB. The host holds the 14 GiB of frozen weights.
# Departs from LLaVA-1.5's LoRA recipe, whose rates these are: rank 16, not 128; it starts from OneVision.
base: finetune_onevision.yaml
output_dir: runs/lora-24gb
model:
  init_from: llava-hf/llava-onevision-qwen2-7b-ov-hf
  lora: {rank: 16, alpha: 32}
video: {max_frames: 128}
train: {lr: {connector: 2e-5, llm: 2e-4}, gpu_memory: 23}
zero: {offload_optimizer: cpu, offload_params: cpu}
