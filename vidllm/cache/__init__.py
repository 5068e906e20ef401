"""`data.cache`: keep frames or a frozen tower's features on disk, so that they are made only once."""
