"""Sound encoders. Like towers, they are whole on every rank, and take their input a window at a time."""
