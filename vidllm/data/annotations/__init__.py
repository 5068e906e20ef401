"""Read annotation files and shards, and turn their records into samples."""
