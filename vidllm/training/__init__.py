"""The training run, from the launcher down to one update."""
