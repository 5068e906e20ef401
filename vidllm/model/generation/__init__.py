"""Generating answers: how tokens are drawn, and the loop that draws them."""
