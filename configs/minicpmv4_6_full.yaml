# All of MiniCPM-V 4.6 but its tower, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/minicpmv4-6-full
model: {init_from: openbmb/MiniCPM-V-4.6}
