"""Measure each step, and write the metrics down."""
