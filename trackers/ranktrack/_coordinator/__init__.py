"""Rank 0's part: reduces what all ranks send, stores it, and decides how the run ended."""
