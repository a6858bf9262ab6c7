"""Rules without I/O that several stages share."""
