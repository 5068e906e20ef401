# Qwen3-VL on a data set with many questions on each video, such as LLaVA-Video-178K, on 8 GPUs of 80 GB.
# A sample is a video with up to 8 of its records, so a step has up to 256 questions.
base: qwen3_vl_full.yaml
output_dir: runs/shared-questions
data: {questions_per_video: 8}
train: {batch_size: 32}
