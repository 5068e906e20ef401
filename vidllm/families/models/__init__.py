"""One file for each family that transformers has a class for. Every module here is found by itself."""
