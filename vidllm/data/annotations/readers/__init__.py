"""Read the records of each kind of file."""
