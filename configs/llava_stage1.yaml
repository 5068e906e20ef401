# LLaVA-1.5, stage 1: align the connector on captions.
# Departs from the paper: Qwen2.5 stands in for Vicuna, which has no chat template; captions are put in the chat
# template; a newline token follows each image.
base: base.yaml
output_dir: runs/llava-stage1
model:
  llm: Qwen/Qwen2.5-7B-Instruct
  tower: openai/clip-vit-large-patch14-336
  connector: {type: mlp, stride: 1} # 576 tokens an image
data:
  train: [{path: data/blip_laion_cc_sbu_558k.json, media_root: data/images}]
  max_sample_tokens: 2048
train: {batch_size: 256, lr: {connector: 1e-3}}
