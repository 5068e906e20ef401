"""Commands that work on the data, and load no weights."""
