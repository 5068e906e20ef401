# Video-R1's GRPO stage, on 8 GPUs of 80 GB, from a model that has been tuned on its reasoning.
# It leaves out the bonuses for frame order and for length. A record earns each reward that fits its kind of answer,
# and ROUGE-L stands in for the word error rate and for the mean of three ROUGE scores.
base: base.yaml
output_dir: runs/video-r1
model: {init_from: Video-R1/Qwen2.5-VL-7B-COT-SFT}
video: {max_frames: 16, max_tokens: 1024}
data:
  train:
    - path: data/Video-R1-data/Video-R1-260k.json
      instruction: Think between <think> and </think>, and then answer between <answer> and </answer>.
train:
  objective:
    type: grpo
    rewards: {accuracy: 1, regression: 1, rouge_l: 1, format: 1}
    loss: grpo
    beta: 0.04
    max_new_tokens: 768
    top_p: 0.95
  batch_size: 8
  lr: {connector: 1e-6, llm: 1e-6}
  warmup: 0
  weight_decay: 0.01
  clip: 5
