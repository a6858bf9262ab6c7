"""Numbers this rank's metric keys, and remembers the combinations in which they are logged."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable

from ranktrack._model.aggregations import AGGREGATIONS, Reduce
from ranktrack._worker.calls import HEAD, row_codes

MAX_KEYS = 100_000
_MAX_KEYS_IN_LAYOUTS = 500_000
_LAYOUT_COST = 30  # in keys


class Layout:
    """One combination of keys and reduction, checked once."""

    def __init__(self, keys: tuple[str, ...], codes: bytes) -> None:
        self.keys, self.codes = keys, codes
        self.pack = struct.Struct(f"<{HEAD + len(keys)}d").pack


class Keys:
    """Any thread that logs may call `layout`. Each step is atomic, since a signal handler may log too."""

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self.by_number: dict[int, tuple[str, Reduce]] = {}
        """A key that is logged with two reductions has two numbers."""
        self.layouts: dict[Reduce, dict[tuple[str, ...], Layout]] = {reduce: {} for reduce in AGGREGATIONS}
        self._numbers: dict[Reduce, dict[str, int]] = {reduce: {} for reduce in AGGREGATIONS}
        self._key_counter, self._layout_counter = itertools.count(), itertools.count()
        self._keys_in_layouts = 0
        self._warn = warn

    def layout(self, wanted: Iterable[str], reduce: Reduce) -> Layout | None:
        """For those of the keys that there is room for; None if that leaves none."""
        numbers, layouts = self._numbers[reduce], self.layouts[reduce]
        keys = tuple(key for key in wanted if key in numbers or self._add(key, reduce))
        if not keys or (layout := layouts.get(keys)):
            return layout if keys else None
        self._keys_in_layouts += len(keys) + _LAYOUT_COST
        if self._keys_in_layouts > _MAX_KEYS_IN_LAYOUTS:
            self._keys_in_layouts = len(keys)
            for known in self.layouts.values():
                known.clear()
        codes = row_codes(next(self._layout_counter) % 2**31, reduce, [numbers[key] for key in keys])
        return layouts.setdefault(keys, Layout(keys, codes))

    def _add(self, key: str, reduce: Reduce) -> bool:
        if len(self.by_number) >= MAX_KEYS:
            self._warn(f"over {MAX_KEYS} metric keys: {key!r} and all further new keys are dropped", "keys")
            return False
        number = next(self._key_counter)
        self.by_number[number] = key, reduce
        self._numbers[reduce].setdefault(key, number)
        return True
