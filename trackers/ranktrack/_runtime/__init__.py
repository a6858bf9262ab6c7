"""What every stage needs to run in the background: `threads`, `warnings` and the one table of `timeouts`."""
