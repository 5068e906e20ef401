"""Ask a trained model. It needs neither DeepSpeed nor a launcher."""
