"""Everything that touches DeepSpeed, and the collectives that keep ranks in step."""
