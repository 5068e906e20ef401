"""Vision encoders, or towers: replicated on every rank, and never part of the sharded model."""
