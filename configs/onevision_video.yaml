# LLaVA-OneVision's last stage, which adds video to the single-image model. All three parts train.
# Departs from the paper: images are not cut into AnyRes tiles; frames are the middles of equal parts of the video.
base: base.yaml
output_dir: runs/onevision-video
model: {init_from: llava-hf/llava-onevision-qwen2-7b-si-hf}
video: {fps: 1, max_frames: 32}
data:
  train: [{path: data/onevision.yaml}] # a LLaVA-NeXT mixture
  max_sample_tokens: 32768
train: {batch_size: 256, lr: {connector: 1e-5, llm: 1e-5, tower: 2e-6}}
