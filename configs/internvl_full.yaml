# All of InternVL3 but its tower, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/internvl-full
model: {init_from: OpenGVLab/InternVL3-8B-hf}
