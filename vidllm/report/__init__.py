"""Self-contained pages: the report about runs, and the preview of samples."""
