"""Tells rank 0 what this rank has that should be equal on all ranks."""

from __future__ import annotations

import json
import os
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from ranktrack._capture import provenance
from ranktrack._model import launchers
from ranktrack._model.claims import ParamValues, Position, Setting, Versions
from ranktrack._model.params import MAX_VALUES
from ranktrack._model.secrets import MASK
from ranktrack._model.sources import tag_of
from ranktrack._model.text import checked_key
from ranktrack._runtime import Warnings, start_thread
from ranktrack._worker import fingerprints
from ranktrack._worker.checks import checked_step
from ranktrack._worker.compiling import never_traced
from ranktrack._worker.device import Capturing
from ranktrack._worker.later import Later

MAX_KEYS = 10_000
_GIT_TIME = 10.0
_HALF_A_VALUE = 50  # of a longer param, this many characters of each end travel


class Place(Protocol):
    rank: int | None
    world_size: int | None


class Claims:
    """Owns where this rank is with each key and each param. The user's threads call it."""

    def __init__(self, place: Place, warn: Warnings) -> None:
        self._place, self._warn = place, warn
        self._send_later: Callable[[Later], None] | None = None
        self._positions: dict[str, Position] = {}
        self._params: dict[str, tuple[str, int]] = {}  # only the worker's thread touches it

    def attach(self, send_later: Callable[[Later], None]) -> None:
        """From now on claims are sent. Until then, as in disabled mode, they are only checked."""
        self._send_later = send_later
        if send := self._sender():
            send(self._begin_versions())

    def detach(self) -> None:
        self._send_later = None

    @never_traced
    def check_same(self, key: str, value: Any, step: int) -> None:
        key = checked_key(key, "check_same key")
        step = checked_step(step, repr(key))
        parts, left_out = fingerprints.comparable_parts(key, value)
        if not (send := self._sender()):
            return
        if left_out or not parts:
            self._warn(_why_left_out(key, left_out, len(parts)), f"check_same parts {key!r}")
        if not parts or not (position := self._advance(key, step)):
            return
        try:
            finish = fingerprints.begin(key, position, parts, with_names=not self._place.rank)
        except Capturing:
            why = "a CUDA graph is being captured: call it between replays"
            self._warn(f"check_same skipped {key!r}, since {why}", "check_same capture")
        except (RuntimeError, TypeError, KeyError) as error:  # a sparse tensor, say, or no memory left
            why = f"{type(error).__name__}: {str(error).partition('.')[0][:200]}"
            cure = "it needs dense tensors, and some free memory on their device"
            self._warn(f"check_same skipped {key!r} ({why}): {cure}", f"check_same failed {key!r}")
        else:
            called = time.time()
            send(lambda: [replace(claim, time=called)] if (claim := finish()) else None)

    def add_params(self, values: Mapping[str, Any]) -> None:
        """Flat and masked."""
        if values and (send := self._sender()):
            send(lambda: [ParamValues.of(changed)] if (changed := self._changed(values)) else [])

    def _sender(self) -> Callable[[Later], None] | None:
        """None if there is nobody to compare with."""
        return None if self._place.world_size == 1 else self._send_later

    def _advance(self, key: str, step: int) -> Position | None:
        position = 0, step, 0
        if before := self._positions.get(key):
            lap, last, repeat = before
            position = lap + (step < last), step, repeat + 1 if step == last else 0
        elif len(self._positions) >= MAX_KEYS:
            self._warn(f"over {MAX_KEYS} check_same keys: {key!r} and further ones are skipped", "same keys")
            return None
        self._positions[key] = position
        return position

    def _changed(self, values: Mapping[str, Any]) -> dict[Setting, str]:
        changed = {}
        for key, value in values.items():
            name = tag_of(key)
            text, (before, changes) = _param_text(value), self._params.get(name, (None, -1))
            if text != before and (before or len(self._params) < MAX_VALUES):
                self._params[name] = text, changes + 1
                changed[name, changes + 1] = text
        return changed

    def _begin_versions(self) -> Later:
        commit: dict[str, str] = {}
        git, cwd, end = None, Path.cwd(), time.monotonic() + _GIT_TIME
        if _may_lead_node(os.environ):
            git = start_thread("commit", lambda: commit.update(provenance.of_commit(cwd)), self._warn)

        def finish() -> list[Versions] | None:
            if git and git.is_alive() and time.monotonic() < end:
                return None
            return [Versions(provenance.versions() | commit)]

        return finish


def _may_lead_node(environ: Mapping[str, str]) -> bool:
    launcher = next(launchers.present(environ), None)
    return not environ.get((launcher and launcher.local_rank) or "LOCAL_RANK", "").strip("0 ").isdecimal()


def _param_text(value: Any) -> str:
    """One short line, equal for equal values."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    text = json.dumps(value, ensure_ascii=False)
    if MASK in text:
        return MASK
    if len(text) <= 2 * _HALF_A_VALUE:
        return text
    return f"{text[:_HALF_A_VALUE]}...{zlib.crc32(text.encode()):08x}...{text[-_HALF_A_VALUE:]}"


def _why_left_out(key: str, left_out: list[str], compared: int) -> str:
    if not left_out:
        return f"check_same cannot compare {key!r}, which has no parameters: pass its buffers one by one"
    why = "sharded over the ranks, or not yet initialised"
    if compared:
        return (
            f"check_same leaves out {len(left_out)} parameters of {key!r}, as {left_out[0]!r}: they are {why}"
        )
    return f"check_same cannot compare {key!r}, which is {why}: pass something that each rank holds whole"
