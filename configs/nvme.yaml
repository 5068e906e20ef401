# Tune all of a 7B model when its optimizer fits neither the GPUs nor the host. Needs libaio-dev and a fast disk.
# Departs from OneVision's paper as finetune_onevision.yaml does. It resumes only on the same number of ranks.
base: finetune_onevision.yaml
output_dir: runs/nvme
model: {init_from: llava-hf/llava-onevision-qwen2-7b-ov-hf}
zero: {offload_optimizer: nvme, offload_params: nvme, nvme_path: null} # null is `swap` in output_dir
