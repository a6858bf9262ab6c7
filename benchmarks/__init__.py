"""Measurements, kept out of the tests because they depend on the machine."""
