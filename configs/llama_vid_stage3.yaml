# LLaMA-VID, stage 3: films of up to three hours, in a context of 65,536 tokens.
# Departs from the paper: as stage 2 does; it reads videos, not pickled features, and no subtitles; the Q-Former's
# projections train; the context is extended with YaRN.
base: llama_vid_stage2.yaml
output_dir: runs/llama-vid-stage3
model:
  init_from: runs/llama-vid-stage2
  connector: {type: llama_vid, freeze_qformer: true}
  llm_config:
    max_position_embeddings: 65536
    rope_scaling: {rope_type: yarn, factor: 2.0, original_max_position_embeddings: 32768}
video: {max_frames: 10800, timeout: 3600}
data:
  train: [{path: data/long_videoqa.json}]
  max_sample_tokens: 65536
train: {batch_size: 8, timeout: 7200}
zero: {offload_optimizer: cpu}
