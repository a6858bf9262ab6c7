"""How a worker reaches a coordinator: in its own process, through the store, or tentatively."""
