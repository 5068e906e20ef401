# Stage 1 with a tower from open_clip. It exports to transformers' LlavaOnevision.
# Departs from LLaVA-1.5's paper: another tower and LLM, and patches pooled 2 x 2 as in OneVision.
base: llava_stage1.yaml
output_dir: runs/open-clip
model:
  llm: Qwen/Qwen2.5-1.5B-Instruct
  tower: open_clip:ViT-L-14/laion2b_s32b_b82k
  connector: {type: mlp, stride: 2}
