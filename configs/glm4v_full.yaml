# All of GLM-4.1V but its tower, on 8 GPUs of 80 GB.
base: released_full.yaml
output_dir: runs/glm4v-full
model: {init_from: zai-org/GLM-4.1V-9B-Thinking}
