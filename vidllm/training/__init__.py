"""The trainer. Start with trainer.py, then step.py."""
