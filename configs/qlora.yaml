# QLoRA on a 7B model, with videos of 128 frames, on one card of 12 GB. No weight is offloaded.
base: finetune_onevision.yaml
output_dir: runs/qlora
model:
  init_from: llava-hf/llava-onevision-qwen2-7b-ov-hf
  lora: {rank: 16, alpha: 32}
  quantize: nf4
video: {max_frames: 128, connector_frames: 16, chunk_frames: 8}
train: {lr: {connector: 2e-5, llm: 2e-4}, gpu_memory: 11, tile_tokens: 4096}
