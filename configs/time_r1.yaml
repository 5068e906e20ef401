# Time-R1's temporal grounding, on 8 GPUs of 80 GB. `media_root` is the folder that its paths begin in.
# Its reward also falls with the errors of the start and the end; the manual's page on GRPO has that as a plug-in.
# Its loss is a mean over each micro-batch's tokens, and this one over the step's. Easy records are not filtered out.
base: base.yaml
output_dir: runs/time-r1
model: {init_from: Qwen/Qwen2.5-VL-7B-Instruct}
video: {fps: 2, max_frames: 448, max_tokens: 3584}
data:
  train:
    - path: data/time-r1/dataset/timer1/annotations/train_2k5.json
      media_root: data/time-r1
      instruction: Think between <think> and </think>, and then answer between <answer> and </answer>.
train:
  objective: {type: grpo, rewards: {iou: 1, format: 1}, beta: 0.04, max_new_tokens: 200}
  epochs: 5
  batch_size: 16
  lr: {connector: 1e-6, llm: 1e-6}
  schedule: linear
  warmup: 0
