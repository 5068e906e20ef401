"""Towers: whole on every rank, and never part of the sharded model."""
