"""Files on disk and on the Hub: pretrained weights, manifests and checkpoints."""
