"""Find a sample's conversation, options and media in a record."""
