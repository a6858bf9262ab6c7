"""Records, messages and rules that several stages share. Nothing here does I/O or reads a clock."""
