# Teach a pretrained model from rewards alone, with LoRA, on some hundreds of short clips that each have a right answer.
# The model must be right now and then from the start, so let the question name the possible answers.
base: clips.yaml
output_dir: runs/grpo
train:
  objective: {type: grpo, rewards: {accuracy: 1}, max_new_tokens: 16}
  lr: {llm: 1e-4}
