# All of Gemma 4 but its two towers, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/gemma4-full
model: {init_from: google/gemma-4-E4B-it}
