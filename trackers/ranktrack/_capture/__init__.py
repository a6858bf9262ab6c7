"""What is recorded without being logged: console, endings, hardware and provenance."""
