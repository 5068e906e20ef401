# Teach a released model a task from some hundreds of short clips, with LoRA. `vidllm init` starts from it,
# and for a GPU adds adapters on the tower and fits the epochs and the frames to the data.
base: base.yaml
output_dir: runs/clips
model:
  init_from: Qwen/Qwen3-VL-2B-Instruct
  lora: {rank: 16, alpha: 32}
video: {num_frames: 8, max_tokens: 2048}
data:
  train: [{path: data/clips}]
  holdout: 0.2
  cache: runs/cache
train: {epochs: 5, batch_size: 4, lr: {llm: 2e-4}}
