# DPO with LoRA on Qwen3-VL, on one card of 24 GiB. To train all of the LLM on 8 GPUs, take qwen3_vl_full.yaml as the
# base, and 5e-7 as the rates. The cache saves training from encoding what the reference's pass has encoded already.
base: qwen3_vl_lora.yaml
output_dir: runs/dpo
data:
  train: [{path: data/pairs.json}]
  cache: ${output_dir}/cache
train:
  objective: {type: dpo, beta: 0.1, sft_weight: 0.1}
  lr: {llm: 5e-6}
