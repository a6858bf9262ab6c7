"""Tells rank 0 what this rank has that should be equal on all ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ranktrack._worker.deferred import Later


class Claims:
    def attach(self, send_later: Callable[[Later], None]) -> None:
        """From now on claims are sent. Until then, as in disabled mode, they are only checked."""

    def check_same(self, key: str, value: Any, step: int) -> None:
        raise NotImplementedError

    def add_params(self, values: Mapping[str, Any]) -> None:
        """Flat and masked."""
