"""How our own backends say why they cannot take something. `Backend` says what other errors mean."""

from __future__ import annotations


class Throttled(Exception):
    """The service asks for a pause. Nothing of this call was stored, and it is made again after `seconds`."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class KindRefused(Exception):
    """Records of this call's kind cannot be stored for now, as with a quota. Other kinds still can.

    From `flush` or `close` it means that the console text since the last confirmation is not stored,
    and that the rest of the call has been done.
    """


class Incompatible(Exception):
    """No retry can help, as with an SDK of the wrong version. The message names the cure."""
