"""`make_tracker`, which wires the stages together."""
