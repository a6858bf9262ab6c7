"""The run folder: an append-only journal, a summary and the logged files."""
