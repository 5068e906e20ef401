# A small composed model that hears, for a task with some hundreds of short clips in which the sound matters.
base: base.yaml
output_dir: runs/hearing
model:
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  tower: google/siglip-base-patch16-224
  audio_tower: openai/whisper-tiny
  connector: {type: mlp, stride: 4}
  lora: {rank: 16, alpha: 32}
video: {num_frames: 2}
data:
  train: [{path: data/clips}]
  holdout: 0.2
  cache: runs/cache
train: {epochs: 3, batch_size: 4, lr: {connector: 1e-3, llm: 5e-4}}
