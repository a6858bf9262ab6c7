"""Keeps the tests of the frameworks off any GPU."""

import pytest


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    """The expected numbers are a CPU's, and two ranks cannot share one GPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
