"""Every rank's part: from a `log_metrics` call to messages for rank 0."""
