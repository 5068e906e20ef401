"""Everything that involves other ranks: process groups, collectives, heartbeats and DeepSpeed."""
