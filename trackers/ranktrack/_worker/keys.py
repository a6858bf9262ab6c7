"""Numbers this rank's metric keys, and remembers the combinations in which they are logged."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import itemgetter

from ranktrack._model.aggregations import AGGREGATIONS, Reduce
from ranktrack._model.text import checked_key
from ranktrack._worker.calls import REDUCTIONS, ROW_START, key_code, pack_head_codes, packer, row_bytes
from ranktrack._worker.shapes import Shape, names

MAX_KEYS = 100_000
MAX_LAYOUT_BYTES = 16 << 20
"""When the remembered layouts take more, all are forgotten."""
PHASE_LAYOUTS = 1 << 30
"""Layouts with a number from here on are those of phases, which `all_reduce` leaves out."""
_ENTRY_BYTES, _KEY_BYTES = 300, 64  # what Python needs beside the codes, and beside a key's characters

Layout = tuple[bytes, Callable[..., bytes], int]
"""One combination of keys and reduction: a row's codes, the function that packs it, and its size."""
Layouts = tuple[Layout | None, Layout | None]
"""Those of a shape's numbers and of its Nones."""


class Keys:
    """Owns the keys' numbers and the layouts.

    Any thread that logs may call it. Each step is atomic, since a signal handler may log too.
    """

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.by_number: dict[int, tuple[str, Reduce]] = {}
        """A key that is logged with two reductions has two numbers."""
        self.layouts: dict[Reduce, dict[tuple[str, ...], Layout]] = {reduce: {} for reduce in AGGREGATIONS}
        """Those that were needed twice. Keeping the keys of one that never comes again would be wasted."""
        self.shapes: dict[Reduce, dict[Shape, Layouts]] = {reduce: {} for reduce in AGGREGATIONS}
        self._layouts_by_codes: dict[bytes, Layout] = {}
        self._layout_bytes = 0
        self._codes: dict[Reduce, dict[str, bytes]] = {reduce: {} for reduce in AGGREGATIONS}
        self._key_counter, self._layout_counter = itertools.count(), itertools.count()
        self._warn = warn

    def add(self, key: str, reduce: Reduce) -> bool:
        """Number a checked key if it is new. Returns whether there is room for it."""
        codes = self._codes[reduce]
        if key in codes:
            return True
        if len(self.by_number) >= MAX_KEYS:
            self._warn(f"over {MAX_KEYS} metric keys: {key!r} and all further new keys are dropped", "keys")
            return False
        number = next(self._key_counter)
        self.by_number[number] = key, reduce
        codes.setdefault(key, key_code(number))
        return True

    def layout(self, keys: tuple[str, ...], reduce: Reduce) -> Layout:
        """For a combination that is not in `layouts`. Raises for a new key that cannot be added as it is."""
        if self._layout_bytes > MAX_LAYOUT_BYTES:
            self._forget_layouts()
        width, known = len(keys), self._codes[reduce]
        try:
            found = itemgetter(*keys)(known)
        except KeyError:
            new = [key for key in keys if key not in known]
            if not all(type(key) is str and checked_key(key, "") == key for key in new):
                raise
            for key in new:
                self.add(key, reduce)
            found = itemgetter(*keys)(known)
        key_codes = b"".join(found) if width > 1 else found
        if layout := self._layouts_by_codes.get(key_codes):
            self.layouts[reduce][keys] = layout
            self._layout_bytes += _bytes_of(keys)
        else:
            number = next(self._layout_counter) % PHASE_LAYOUTS
            layout = self._layouts_by_codes[key_codes] = _new_layout(number, reduce, key_codes, width)
            self._layout_bytes += _ENTRY_BYTES + 8 * width
        return layout

    def layout_of_phase(self, key: str) -> Layout | None:
        """For a checked key. None if there is no room for it."""
        if not self.add(key, "mean"):
            return None
        code = self._codes["mean"][key]
        return _new_layout(PHASE_LAYOUTS + memoryview(code).cast("i")[0], "mean", code, 1)

    def layouts_of_shape(self, shape: Shape, reduce: Reduce) -> Layouts:
        """For a shape that is not in `shapes`. It raises as `layout` does."""
        if self._layout_bytes > MAX_LAYOUT_BYTES:
            self._forget_layouts()
        given, absent = (self.layout(keys, reduce) if keys else None for keys in names(shape))
        keys = [key for part in shape if type(part) is tuple for key in part]
        if {str}.issuperset(map(type, keys)):  # 1, 1.0 and True would find each other's layouts
            self.shapes[reduce][shape] = given, absent
            self._layout_bytes += _bytes_of(keys) + _KEY_BYTES * len(shape)
        return given, absent

    def _forget_layouts(self) -> None:
        self._layout_bytes = 0
        self._layouts_by_codes.clear()
        for reduce in AGGREGATIONS:
            self.layouts[reduce].clear()
            self.shapes[reduce].clear()


def _new_layout(number: int, reduce: Reduce, key_codes: bytes, width: int) -> Layout:
    codes = pack_head_codes(ROW_START, number, REDUCTIONS.index(reduce)) + key_codes
    return codes, packer(width), row_bytes(codes)


def _bytes_of(keys: Sequence[str]) -> int:
    """A caller may make its keys anew for each call, so that a remembered layout alone holds these."""
    return _ENTRY_BYTES + _KEY_BYTES * len(keys) + sum(map(len, keys))
