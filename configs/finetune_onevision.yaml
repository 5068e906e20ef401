# Tune a released LlavaOnevision model on your own videos. It exports to the same class.
# Departs from OneVision's paper: the tower is frozen, and the batch is small.
base: base.yaml
output_dir: runs/finetune-onevision
model: {init_from: llava-hf/llava-onevision-qwen2-0.5b-ov-hf}
video: {fps: 1, max_frames: 32}
data:
  train: [{path: data/train.json}]
train: {batch_size: 32, lr: {connector: 1e-5, llm: 1e-5}}
