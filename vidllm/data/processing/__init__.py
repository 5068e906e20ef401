"""Turn a sample and its frames into token ids, labels and the positions of visual tokens."""
