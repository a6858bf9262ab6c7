"""Rank 0: reduces what all ranks send, and journals it."""
