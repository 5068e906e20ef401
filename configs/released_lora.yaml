# What the LoRA recipes for released models share: one card of 24 GiB, with the frozen weights on the host.
# The tower and the connector stay as they are, so `vidllm export --adapter` gives plain LoRA weights.
base: base.yaml
model:
  lora: {rank: 16, alpha: 32}
video: {max_tokens: 8192, decoder: nvdec}
data:
  train: [{path: data/train.json}]
train: {batch_size: 16, lr: {llm: 1e-4}, gpu_memory: 23}
zero: {offload_optimizer: cpu, offload_params: cpu}
