# What `make demo` trains, on the clips that scripts/demo.py draws. Every choice here saves time on two CPU cores.
output_dir: runs/demo/run
model:
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  tower: google/siglip-base-patch16-224
  tower_layer: 1 # Colour needs no deeper layer.
  connector: {type: mlp, stride: 7} # 4 tokens a frame
  lora: {rank: 16, alpha: 32}
  chat_template: configs/demo.jinja
video: {fps: 1, max_frames: 5, chunk_frames: 4}
data:
  train: [{path: runs/demo/data/train.json}]
  workers: 1
train:
  steps: 100
  batch_size: 8
  lr: {connector: 1e-3, llm: 7e-4}
  warmup: 5
  betas: [0.9, 0.95]
  precision: fp32 # Most CPUs are slower in bf16.
zero: {stage: 3, offload_optimizer: cpu, offload_params: cpu}
