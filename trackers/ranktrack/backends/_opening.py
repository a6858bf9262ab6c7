"""Lets a user wait for a backend object, which the tracker opens in the background."""

from __future__ import annotations

import time

from ranktrack._model.records import TrackerError


class Opening:
    """It polls a flag, since an object that holds an `Event` could not be pickled for a spawned rank."""

    _has_opened = False

    def wait_until_open(self, timeout: float = 60.0) -> None:
        """Return once the SDK's own object can be used. Call it only where `tracker.is_writer`."""
        deadline = time.monotonic() + timeout
        while not self._has_opened:
            if time.monotonic() > deadline:
                raise TrackerError(
                    f"{type(self).__name__} has not opened within {timeout:g} s. It opens only where "
                    "`tracker.is_writer`, and in online mode; there, a warning says what holds it up"
                )
            time.sleep(0.02)
