"""Hooks, a reference DDP trainer and adapters for training frameworks."""
