# What the recipes share: one epoch, a cosine schedule with 3% warm-up, no weight decay and bf16.
# No recipe has been trained to its end here, so none claims its paper's scores. The loss covers the answers alone,
# and for a composed model an image is a video of one frame, where the papers differ.
train: {schedule: cosine, warmup: 0.03, weight_decay: 0, precision: bf16}
