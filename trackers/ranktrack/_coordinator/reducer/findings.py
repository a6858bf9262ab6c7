"""Puts findings about values in the script's terms: each key's present name, and its declared axis."""

from __future__ import annotations

import bisect
import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from msgspec.structs import replace

from ranktrack._diagnosis.rules.batches import KEY, STEP, VALUE, VISIT, ValueBatch
from ranktrack._diagnosis.rules.values import ValueWatch
from ranktrack._diagnosis.rules.wording import Hosts, quoted
from ranktrack._model.aggregations import Reduce
from ranktrack._model.entries import DefinitionEntry, TextEntry
from ranktrack._model.iterations import UNPAIRED_VISITS
from ranktrack._model.names import requoted
from ranktrack._model.records import Finding
from ranktrack._model.sources import TRACKER, is_own, source_of, stored_key, tag_of

MAX_AXIS_STEPS = 100_000
_STEP_IN_TEXT = re.compile(r"(?<=\bstep )-?\d+")
_STEP_IN_CSV = re.compile(r"^-?\d+(?=,)", re.MULTILINE)


class _KeyName(str):
    """A key's name at the time when a rule asked for it. A name may pass to another key later."""

    key: str


class _KeyNames(Sequence[str]):
    def __init__(self, keys: Sequence[str], name_of: Callable[[str], str]) -> None:
        self._keys = keys
        self._name_of = name_of

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, number: Any) -> Any:
        name = _KeyName(self._name_of(self._keys[number]))
        name.key = self._keys[number]
        return name


class _DeclaredAxis:
    """The latest values of a key that is declared as an x axis."""

    def __init__(self) -> None:
        self.is_whole = True
        self._steps: list[float] = []
        self._values: list[float] = []
        self._given: dict[int, int] = {}  # so that a finding keeps its step once the values are forgotten

    def add(self, steps: Sequence[float], values: Sequence[float]) -> None:
        for step, value in dict(zip(steps, values, strict=True)).items():
            self.is_whole = self.is_whole and value.is_integer()
            place = bisect.bisect_left(self._steps, step)
            if self._steps[place : place + 1] == [step]:
                self._values[place] = value
            else:
                self._steps.insert(place, step)
                self._values.insert(place, value)
        if len(self._steps) > MAX_AXIS_STEPS:
            del self._steps[: MAX_AXIS_STEPS // 2]
            del self._values[: MAX_AXIS_STEPS // 2]

    def at(self, step: int) -> int:
        """Its value at that step, or else its latest before. Before its first, the step stands for itself."""
        place = bisect.bisect_right(self._steps, step)
        if place:
            self._given[step] = int(self._values[place - 1])
        return self._given.get(step, step)


class NamedValues(ValueWatch):
    """A `ValueWatch` whose texts have names and the axes' steps. A finding's `key` keeps its source."""

    def __init__(
        self, keys: Sequence[str], reductions: Sequence[Reduce], name_of: Callable[[str], str]
    ) -> None:
        super().__init__(_KeyNames(keys, name_of), reductions)
        self._keys = keys
        self._name_of = name_of
        self._definitions: dict[str, str] = {}  # the axis of each pattern; the latest is last
        self._axes: defaultdict[str, _DeclaredAxis] = defaultdict(_DeclaredAxis)
        self._is_axis = np.empty(0, bool)
        self._key_of_text: dict[str, str] = {}

    def define(self, definition: DefinitionEntry) -> None:
        if definition.x:
            self._definitions.pop(definition.pattern, None)
            self._definitions[definition.pattern] = stored_key(definition.x)
            self._is_axis = np.empty(0, bool)

    def add(self, batch: ValueBatch) -> None:
        super().add(batch)
        if not self._definitions:
            return
        if len(self._is_axis) != len(self._keys):
            axes = set(self._definitions.values())
            self._is_axis = np.array([key in axes for key in self._keys], bool)
        samples = batch.samples(self._is_axis)
        for number in np.unique(samples[KEY]).astype(int).tolist():
            own = samples[:, (samples[KEY] == number) & (samples[VISIT] < UNPAIRED_VISITS)]
            self._axes[self._keys[number]].add(own[STEP].tolist(), own[VALUE].tolist())

    def take(self, hosts: Hosts, now: float, *, final: bool) -> list[Finding | TextEntry]:
        found = super().take(hosts, now, final=final)
        texts = [item.name for item in found if isinstance(item, TextEntry)]
        for item in found:
            if isinstance(item, Finding) and isinstance(item.key, _KeyName):
                self._key_of_text.update((name, item.key.key) for name in texts if name in item.text)
        return [self._finding(item) if isinstance(item, Finding) else self._text(item) for item in found]

    def distances(self) -> dict[int, tuple[str, float]]:
        return {
            rank: (self._name_of(name.key) if isinstance(name, _KeyName) else name, share)
            for rank, (name, share) in super().distances().items()
        }

    def on_common_axis(self, finding: Finding) -> Finding:
        """For a finding about no key, such as a stall. Its step is a key's, so all must have one axis."""
        if finding.key is not None or finding.step is None or not self._definitions:
            return finding
        axes = {self._axis_of(key) for key in self._keys if not is_own(key) and key not in self._axes}
        if len(axes) != 1 or not (axis := axes.pop()):
            return finding
        return dataclasses.replace(finding, step=axis.at(finding.step), text=_on_axis(finding.text, axis))

    def _finding(self, finding: Finding) -> Finding:
        asked = finding.key
        if not isinstance(asked, _KeyName):
            return finding
        text = finding.text
        step = finding.step
        if step is not None and (axis := self._axis_of(asked.key)):
            step = axis.at(step)
            text = quoted(asked).join(_on_axis(part, axis) for part in text.split(quoted(asked)))
        text = requoted(text, asked, self._name_of(asked.key))
        return dataclasses.replace(finding, key=asked.key, step=step, text=text)

    def _text(self, entry: TextEntry) -> TextEntry:
        """The values around a finding, with the steps in the first column."""
        key = self._key_of_text.get(entry.name)
        if not (key and (axis := self._axis_of(key))):
            return entry
        return replace(entry, text=_STEP_IN_CSV.sub(lambda step: str(axis.at(int(step[0]))), entry.text))

    def _axis_of(self, key: str) -> _DeclaredAxis | None:
        """An axis counts only for its own source's keys, since no other source has the same steps."""
        for pattern, x in reversed(self._definitions.items()):
            if (
                not is_own(key)
                and _source(pattern) == _source(key)
                and _matches(tag_of(key), tag_of(pattern))
            ):
                axis = self._axes.get(x)
                return axis if axis and axis.is_whole and x != key else None
        return None


def _source(key: str) -> str:
    return source_of(key) or TRACKER


def _matches(tag: str, pattern: str) -> bool:
    return tag == pattern or fnmatchcase(tag, pattern)


def _on_axis(text: str, axis: _DeclaredAxis) -> str:
    return _STEP_IN_TEXT.sub(lambda step: str(axis.at(int(step[0]))), text)
