# Let a large model teach a small one, with LoRA, on clips that need no label.
base: clips.yaml
output_dir: runs/distill
data:
  train: [{path: data/clips, question: Describe the video.}]
  holdout: null  # An evaluation needs answers. Name labelled clips under `eval`.
train:
  objective:
    type: distill
    teacher: Qwen/Qwen3-VL-8B-Instruct
    teacher_video: {num_frames: 16, max_tokens: 4096}
    on_policy: 1
