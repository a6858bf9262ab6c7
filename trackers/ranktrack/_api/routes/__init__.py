"""How a worker reaches a coordinator: in its own process, or through the store."""
