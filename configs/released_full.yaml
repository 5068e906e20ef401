# What the full recipes for released models share: 8 GPUs of 80 GB train the connector and the LLM.
# To train the tower too, add `tower: 2e-6` to the rates.
base: base.yaml
video: {max_tokens: 16384, decoder: nvdec}
data:
  train: [{path: data/train.json}]
train: {batch_size: 64, lr: {connector: 1e-5, llm: 1e-5}}
