# Apollo's model: a perceiver over clips of four frames, each preceded by its times.
# Departs from the paper: V-JEPA 2 as the video tower, in place of InternVideo2; its last stage's rates, in a single
# stage; no header before the clips; the perceiver's depth and heads are vidllm's defaults.
base: base.yaml
output_dir: runs/apollo
model:
  llm: Qwen/Qwen2.5-1.5B-Instruct
  tower: [google/siglip-so400m-patch14-384, facebook/vjepa2-vitl-fpc64-256]
  connector: {type: perceiver, tokens: 32, clip_frames: 4}
video: {fps: 2, max_frames: 512, timestamps: true}
data:
  train: [{path: data/train.json}]
train: {batch_size: 256, lr: {connector: 1e-4, llm: 5e-5}}
