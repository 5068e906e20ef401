"""Measure each step, and write the figures down."""
