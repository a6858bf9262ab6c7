"""Captures what Python code writes to the standard streams, whatever wraps or replaces them."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ranktrack._capture.exits import ipython_shell
from ranktrack._model.entries import Stream
from ranktrack._runtime import output

_Publish = Callable[[Stream, str], None]
_NAMES: tuple[Stream, Stream] = "stdout", "stderr"


class _Thread(threading.local):
    writes = 0
    """To any patched stream. If it grows during a write, that stream has passed its text on."""


_thread = _Thread()


class PythonTap:
    """Patches the stream objects themselves: the interpreter's own, and those that stand in for them.

    So `logging` handlers that already hold a stream are caught, as is all that a later wrapper passes
    on, and `input` and pdb keep line editing. The user's threads write; a worker's follows and closes.
    """

    def __init__(self, publish: _Publish) -> None:
        self._publish: _Publish | None = publish
        self._patches: dict[int, _Patch] = {}
        self._patch_current()
        # IPython sets `write` for the length of each cell, and then puts back what it found.
        self._shell = ipython_shell()
        if self._shell:
            self._shell.events.register("pre_run_cell", self._patch_current)

    def follow_reopened_streams(self) -> None:
        """As after `sys.stdout = open(1, "w")`, which writes past every stream that was there before."""
        for name in _NAMES:
            stream = getattr(sys, name)
            with contextlib.suppress(OSError, ValueError):  # it is closed, or has no descriptor
                is_new = type(stream) is io.TextIOWrapper and id(stream) not in self._patches
                if is_new and any(os.path.sameopenfile(stream.fileno(), number) for number in (1, 2)):
                    self._patch(name, stream)

    def close(self) -> None:
        for patch in reversed(list(self._patches.values())):
            patch.remove()
        self._publish = None
        if self._shell:
            self._shell.events.unregister("pre_run_cell", self._patch_current)

    forget = close

    def _patch_current(self, cell: object = None) -> None:
        for name in _NAMES:
            self._patch(name, getattr(sys, f"__{name}__"))
        for name in _NAMES:
            current = getattr(sys, name)
            if cell and isinstance(current, io.StringIO):  # %%capture keeps this cell's output from view
                continue
            # Under a wrapper in a notebook lies the notebook's stream, which earlier handlers hold.
            for held in list(getattr(current, "__dict__", {}).values()):
                if isinstance(held, io.TextIOBase) and not isinstance(held, io.TextIOWrapper | io.StringIO):
                    self._patch(name, held)
            self._patch(name, current)

    def _patch(self, name: Stream, stream: Any) -> None:
        def publish(text: str) -> None:
            if receiver := self._publish:
                receiver(name, text)

        earlier = self._patches.get(id(stream))
        if self._publish and not (earlier and earlier.is_in_place):
            if earlier:
                earlier.remove()
            with contextlib.suppress(AttributeError, TypeError):  # no stream, or one that takes no attributes
                self._patches[id(stream)] = _Patch(stream, publish)


class _Patch:
    """Stands in for one stream's `write` and `flush`.

    Streams wrap each other, and a line must be published by just one. That is the innermost, which sees
    what the terminal will. So a stream publishes only once it has kept a line from the other streams.
    """

    def __init__(self, stream: Any, publish: Callable[[str], None]) -> None:
        self._stream, self._publish = stream, publish
        self._is_innermost = type(stream) is io.TextIOWrapper
        self._is_removed = False
        self._kept: list[str] = []  # a wrapper may yet pass this on, with the rest of its line
        self._before = dict(vars(stream))
        self._write, self._flush = stream.write, getattr(stream, "flush", lambda: None)
        self._methods = {"write": self.write, "flush": self.flush}
        for name, method in self._methods.items():
            setattr(stream, name, method)

    @property
    def is_in_place(self) -> bool:
        return vars(self._stream).get("write") is self._methods["write"]

    def write(self, text: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda: self._write(text, *args, **kwargs), text if isinstance(text, str) else "")

    def flush(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda: self._flush(*args, **kwargs), None)

    def remove(self) -> None:
        self._is_removed = True
        self._publish_kept()
        for name, method in self._methods.items():
            if vars(self._stream).get(name) is method:  # else someone has patched on top, and still calls it
                delattr(self._stream, name)
                if name in self._before:
                    setattr(self._stream, name, self._before[name])

    def _call(self, original: Callable[[], Any], text: str | None) -> Any:
        """`text` is None for a flush."""
        # A backend instance that prints its records would be fed its own output.
        if (
            self._is_removed
            or output.is_uncaptured
            or threading.current_thread().name == "ranktrack-uploader"
        ):
            return original()
        _thread.writes += bool(text)
        if self._is_innermost:
            if text:
                self._publish(text)
            try:
                output.is_uncaptured = True  # a wrapper that buffers passes on what is published already
                return original()
            finally:
                output.is_uncaptured = False
        writes = _thread.writes
        result = original()
        if _thread.writes > writes:
            self._kept.clear()
            return result
        if text:
            self._kept.append(text)
        if (text is None or "\n" in text) and "".join(self._kept).strip():
            self._is_innermost = True
            self._publish_kept()
        return result

    def _publish_kept(self) -> None:
        kept, self._kept = self._kept, []
        if kept:
            self._publish("".join(kept))
