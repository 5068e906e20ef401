"""What training minimises. `base.py` has the interface, and each other objective is a folder."""
