# LLaVA-1.5, stage 2: tune the connector and the LLM on instructions.
# Departs from the paper: as stage 1 does; images are cropped to a square, not padded.
base: base.yaml
output_dir: runs/llava-stage2
model: {init_from: runs/llava-stage1}
data:
  train: [{path: data/llava_v1_5_mix665k.json}]
  max_sample_tokens: 2048
train: {batch_size: 128, lr: {connector: 2e-5, llm: 2e-5}}
