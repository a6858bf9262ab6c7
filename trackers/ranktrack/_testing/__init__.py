"""What `ranktrack.testing` offers."""
