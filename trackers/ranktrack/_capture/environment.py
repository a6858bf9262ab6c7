"""Finds the secrets in the environment and in the command line, and gives them to `process_masker`.

The environment itself is never stored. Its secrets are learnt so that they can be masked where the program
prints them. That includes one that is set only briefly, or later, as by `load_dotenv()`.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ranktrack._model.secrets import NewSecrets, process_masker


def watch_environment() -> None:
    """Learn the secrets that are in the environment now, and from now on each one that is put there."""
    _wrap_putenv()
    process_masker.learn(os.environ.copy())


class SecretWatch:
    """Collects this process's secrets for the worker to send to rank 0. One thread at a time calls it."""

    def __init__(self) -> None:
        watch_environment()
        self._new_secrets = NewSecrets()
        self._command: list[str] = []

    def take(self) -> list[str]:
        """Return the secrets that are new since the last call, from whatever source."""
        if sys.argv != self._command:  # A launcher or a script may replace the arguments at any time.
            self._command = list(sys.argv)
            process_masker.command(self._command)
        return self._new_secrets.take()


@functools.cache
def _wrap_putenv() -> None:
    """Wrap `os.putenv`, which `os.environ` calls too, so that even a short-lived variable is seen.

    An audit hook would see the same, but would slow down every `id` and `open` in the process.
    """
    original = os.putenv

    @functools.wraps(original, assigned=["__name__", "__qualname__", "__doc__"])
    def putenv(name: Any, value: Any, /) -> None:
        original(name, value)
        process_masker.value(os.fsdecode(name), os.fsdecode(value))

    putenv.__module__ = "os"  # Pickle looks for it there.
    os.putenv = putenv
