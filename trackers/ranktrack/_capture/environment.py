"""Hands the secrets in the environment and the command line to `process_masker`, whenever they appear."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ranktrack._model.secrets import NewSecrets, process_masker


def watch_environment() -> None:
    """Learns the secrets that are in the environment now, and from now on each one that is put there."""
    _wrap_putenv()
    process_masker.learn(os.environ.copy())


class SecretWatch:
    """Gives each secret of the process once, to be passed on to rank 0. One thread at a time calls it."""

    def __init__(self) -> None:
        watch_environment()
        self._news = NewSecrets()
        self._command: list[str] = []

    def take(self) -> list[str]:
        if sys.argv != self._command:
            self._command = list(sys.argv)
            process_masker.command(self._command)
        return self._news.take()


@functools.cache
def _wrap_putenv() -> None:
    """`os.environ` calls `os.putenv` too, so even a variable that is deleted at once is seen.

    An audit hook would see the same, but would slow down every `id` and `open` in the process.
    """
    original = os.putenv

    @functools.wraps(original, assigned=["__name__", "__qualname__", "__doc__"])
    def putenv(name: Any, value: Any, /) -> None:
        original(name, value)
        process_masker.value(os.fsdecode(name), os.fsdecode(value))

    putenv.__module__ = "os"  # pickle finds it by this
    os.putenv = putenv
