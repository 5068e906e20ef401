# LLaMA-VID, stage 1: train the projections around a frozen Q-Former. Two tokens a frame.
# Departs from the paper: Qwen2.5 stands in for Vicuna; the tower is open_clip's EVA-CLIP g/14; the Q-Former does not
# see the class token; images get two tokens too; a later turn's tokens always come before its text.
base: base.yaml
output_dir: runs/llama-vid-stage1
model:
  llm: Qwen/Qwen2.5-7B-Instruct
  tower: open_clip:EVA01-g-14/laion400m_s11b_b41k
  connector: {type: llama_vid, bert: Salesforce/instructblip-vicuna-7b, freeze_qformer: true}
video: {fps: 1, max_frames: 512}
data:
  train: [{path: data/llava_558k_with_webvid.json}]
  max_sample_tokens: 2048
train: {batch_size: 256, lr: {connector: 1e-3}}
