# LLaMA-VID, stage 2: tune the Q-Former and the LLM too.
# Departs from the paper: as stage 1 does; ZeRO-3 in place of ZeRO-2, which changes no loss.
base: base.yaml
output_dir: runs/llama-vid-stage2
model:
  init_from: runs/llama-vid-stage1
  connector: {type: llama_vid, freeze_qformer: false}
video: {fps: 1, max_frames: 512}
data:
  train: [{path: data/llava_v1_5_mix665k_with_video_chatgpt.json}]
  max_sample_tokens: 2048
train: {batch_size: 128, lr: {connector: 2e-5, llm: 2e-5}}
