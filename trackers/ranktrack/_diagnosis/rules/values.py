"""Runs the rules about logged values for one run, and puts their findings into the script's terms.

The reducer hands `ValueWatch` each batch of values. The rules know a key by its number, and its steps as they
were logged. The user knows it by its name, which can change when another source logs the same one, and may
have declared another key as its x axis. `_PresentNames` and `_DeclaredAxes` translate the one into the other.
"""

from __future__ import annotations

import bisect
import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from ranktrack._diagnosis.rules.base import FindingUpdate, Hosts, JobState, LoopFacts
from ranktrack._diagnosis.rules.batches import (
    KEY,
    RANK,
    STEP,
    VALUE,
    VISIT,
    ValueBatch,
    ValueRule,
    is_gradient_norm,
    samples_of,
)
from ranktrack._diagnosis.rules.nonfinite import NonfiniteRule
from ranktrack._diagnosis.rules.outliers import OutlierRule
from ranktrack._diagnosis.rules.spikes import SpikeRule
from ranktrack._diagnosis.rules.wording import quoted
from ranktrack._model.aggregations import Reduce
from ranktrack._model.entries import DefinitionEntry, TextEntry
from ranktrack._model.iterations import UNPAIRED_VISITS
from ranktrack._model.names import requoted
from ranktrack._model.records import Finding
from ranktrack._model.sources import TRACKER, is_own, source_of, stored_key, tag_of
from ranktrack._model.text import matches_pattern

VALUE_RULES: list[type[ValueRule]] = [
    NonfiniteRule,
    OutlierRule,
    SpikeRule,
]

_HEAD_START = 1.9
"""The evidence from the training loop may arrive so many seconds after the logged values."""
MAX_AXIS_STEPS = 100_000
"""An axis remembers its value at this many steps. Beyond that, the older half is forgotten."""
_STEP_IN_TEXT = re.compile(r"(?<=\bstep )(?<!optimizer step )-?\d+")
_STEP_IN_CSV = re.compile(r"^-?\d+(?=,)", re.MULTILINE)


class ValueWatch:
    """Owns one run's value rules. Only the coordinator's thread calls it.

    `add` only collects, and `take` does all the work, since the number of NumPy calls is what costs.
    """

    def __init__(
        self, keys: Sequence[str], reductions: Sequence[Reduce], name_of: Callable[[str], str]
    ) -> None:
        """`keys` and `reductions` are by the keys' numbers, and grow. `name_of` gives a key's name."""
        self._keys = keys
        self._name_of = name_of
        self._rules = [rule(_PresentNames(keys, name_of), reductions) for rule in VALUE_RULES]
        self._axes = _DeclaredAxes(keys)
        self._by_layout: dict[bytes, list[ValueBatch]] = defaultdict(list)
        self._latest: list[ValueBatch] = []
        self._world_size = 1
        self._finished: set[int] = set()
        self._key_of_text: dict[str, str] = {}
        self.loop: LoopFacts | None = None
        """This is what the ranks' own evidence has shown, once there is any."""
        self._is_nan_reported: dict[str | None, bool] = {}
        self._held: list[Finding | FindingUpdate | TextEntry] = []
        self._held_until = 0.0

    @property
    def has_moving_goal(self) -> bool:
        """Returns whether a key's name says that the job's losses rise by design."""
        return any(rule.has_moving_goal for rule in self._rules if isinstance(rule, SpikeRule))

    def set_world_size(self, size: int) -> None:
        self._world_size = size

    def define(self, definition: DefinitionEntry) -> None:
        self._axes.define(definition)

    def add(self, batch: ValueBatch) -> None:
        self._by_layout[batch.layout].append(batch)
        self._axes.add(batch)

    def finish(self, rank: int) -> None:
        """Notes that a rank has sent all of its values."""
        self._finished.add(rank)

    def take(self, hosts: Hosts, now: float, *, final: bool) -> list[Finding | FindingUpdate | TextEntry]:
        """Runs the rules. It returns new or changed findings, and the texts with the values behind them.

        A finding's text has the key's present name, but its `key` is the stored one, with its source.
        """
        batches = list(map(ValueBatch.joined, self._by_layout.values()))
        self._by_layout.clear()
        self._latest = batches
        job = JobState(
            world_size=self._world_size, hosts=hosts, finished=self._finished, now=now, is_final=final
        )
        found = [item for rule in self._rules for item in rule.check(batches, job)]

        text_names = [item.name for item in found if isinstance(item, TextEntry)]
        for item in found:
            if isinstance(item, Finding) and isinstance(item.key, _KeyName):
                self._key_of_text.update((name, item.key.key) for name in text_names if name in item.text)
        if not self._held and any(map(self._may_be_explained, found)):
            self._held_until = now + _HEAD_START
        self._held += map(self._translate, found)
        if now < self._held_until and not final:
            return []
        released = self._held
        self._held = []
        return self._without_explained_nans(released)

    def stays_bad(self, key: str) -> bool | None:
        """Returns whether a rank had only NaNs or infinities in the last `take`, or None without values."""
        samples = samples_of(self._latest, self._keys.index(key), len(self._keys))
        is_finite = np.isfinite(samples[VALUE])
        return bool(set(samples[RANK]) - set(samples[RANK, is_finite])) if samples.size else None

    def distances(self) -> dict[int, tuple[str, float]]:
        """Returns for each rank the key in which it is furthest from the median, and by what share of it.

        The share is negative below the median. Only keys that should be alike on all ranks count.
        """
        outliers = next(rule for rule in self._rules if isinstance(rule, OutlierRule))
        return {
            rank: (self._name_of(name.key) if isinstance(name, _KeyName) else name, share)
            for rank, (name, share) in outliers.distances().items()
        }

    def on_common_axis(self, finding: Finding) -> Finding:
        """Translates the step of a finding about no key, such as a stall, if all keys have the same axis."""
        if finding.key is not None or finding.step is None:
            return finding
        axis = self._axes.common()
        if not axis:
            return finding
        return dataclasses.replace(finding, step=axis.at(finding.step), text=axis.translate(finding.text))

    def _may_be_explained(self, item: Finding | FindingUpdate | TextEntry) -> bool:
        """Returns whether it is a NaN that should wait a moment for the ranks' own evidence."""
        if not (isinstance(item, Finding) and item.kind == "nonfinite"):
            return False
        # A scaler's first overflow comes before the first evidence.
        return _is_of_gradient(item) or (self.loop is not None and not item.ranks)

    def _without_explained_nans(
        self, found: list[Finding | FindingUpdate | TextEntry]
    ) -> list[Finding | FindingUpdate | TextEntry]:
        """Leaves out a scaler's overflows, and keys that only repeat a NaN whose rank is known."""
        loop = self.loop or LoopFacts()
        for item in found:
            if isinstance(item, Finding) and item.kind == "nonfinite":
                is_overflow = loop.is_scaled and _is_of_gradient(item)
                is_echo = loop.has_traced_nan and not item.ranks
                self._is_nan_reported.setdefault(item.key, not (is_overflow or is_echo))

        def is_reported(item: Finding | FindingUpdate | TextEntry) -> bool:
            if isinstance(item, TextEntry):
                return self._is_nan_reported.get(self._key_of_text.get(item.name), True)
            if isinstance(item, Finding) and item.kind == "nonfinite":
                return self._is_nan_reported[item.key]
            return True

        return list(filter(is_reported, found))

    def _translate(self, item: Finding | FindingUpdate | TextEntry) -> Finding | FindingUpdate | TextEntry:
        if isinstance(item, FindingUpdate):
            return item._replace(finding=self._translate_finding(item.finding))
        return self._translate_finding(item) if isinstance(item, Finding) else self._translate_text(item)

    def _translate_finding(self, finding: Finding) -> Finding:
        name = finding.key
        if not isinstance(name, _KeyName):
            return finding
        text = finding.text
        step = finding.step
        axis = self._axes.of(name.key)
        if step is not None and axis:
            step = axis.at(step)
            # The key's own name is left alone, even if it reads like "step 3".
            text = quoted(name).join(map(axis.translate, text.split(quoted(name))))
        text = requoted(text, name, self._name_of(name.key))
        return dataclasses.replace(finding, key=name.key, step=step, text=text)

    def _translate_text(self, entry: TextEntry) -> TextEntry:
        """Translates the steps in the first column of the values around a finding."""
        key = self._key_of_text.get(entry.name)
        axis = self._axes.of(key) if key else None
        return replace(entry, text=axis.translate(entry.text, _STEP_IN_CSV)) if axis else entry


def _is_of_gradient(finding: Finding) -> bool:
    return is_gradient_norm(finding.key or "")


class _KeyName(str):
    """A key's name at the time when a rule asked for it. The name may pass to another key later."""

    key: str


class _PresentNames(Sequence[str]):
    """The keys' present names, by their numbers."""

    def __init__(self, keys: Sequence[str], name_of: Callable[[str], str]) -> None:
        self._keys = keys
        self._name_of = name_of

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, number: Any) -> Any:
        name = _KeyName(self._name_of(self._keys[number]))
        name.key = self._keys[number]
        return name


class _AxisValues:
    """The latest values of one key that is declared as an x axis."""

    def __init__(self) -> None:
        self.is_integer = True
        """Only an axis of whole numbers can stand in for a finding's step."""
        self._steps: list[float] = []
        self._values: list[float] = []
        self._answers: dict[int, int] = {}
        """Earlier answers are kept, so that a finding keeps its step once the values are forgotten."""

    def add(self, steps: Sequence[float], values: Sequence[float]) -> None:
        for step, value in dict(zip(steps, values, strict=True)).items():
            self.is_integer = self.is_integer and value.is_integer()
            index = bisect.bisect_left(self._steps, step)
            if self._steps[index : index + 1] == [step]:
                self._values[index] = value
            else:
                self._steps.insert(index, step)
                self._values.insert(index, value)
        if len(self._steps) > MAX_AXIS_STEPS:
            del self._steps[: MAX_AXIS_STEPS // 2]
            del self._values[: MAX_AXIS_STEPS // 2]

    def at(self, step: int) -> int:
        """Returns the value at a step, or else the latest before it. Before the first, it is the step."""
        index = bisect.bisect_right(self._steps, step)
        if index:
            self._answers[step] = int(self._values[index - 1])
        return self._answers.get(step, step)

    def translate(self, text: str, steps: re.Pattern[str] = _STEP_IN_TEXT) -> str:
        """Replaces each step in a text by the axis's value."""
        return steps.sub(lambda step: str(self.at(int(step[0]))), text)


class _DeclaredAxes:
    """Knows which key is the x axis of which, by `define_metric`, and follows the axes' values."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self._axis_of_pattern: dict[str, str] = {}
        """The latest definition comes last, and wins."""
        self._values: defaultdict[str, _AxisValues] = defaultdict(_AxisValues)
        self._is_axis = np.empty(0, bool)

    def define(self, definition: DefinitionEntry) -> None:
        if definition.x:
            self._axis_of_pattern.pop(definition.pattern, None)
            self._axis_of_pattern[definition.pattern] = stored_key(definition.x)
            self._is_axis = np.empty(0, bool)

    def add(self, batch: ValueBatch) -> None:
        if not self._axis_of_pattern:
            return
        if len(self._is_axis) != len(self._keys):
            axes = set(self._axis_of_pattern.values())
            self._is_axis = np.array([key in axes for key in self._keys], bool)
        samples = batch.samples(self._is_axis)
        for number in np.unique(samples[KEY]).astype(int).tolist():
            own = samples[:, (samples[KEY] == number) & (samples[VISIT] < UNPAIRED_VISITS)]
            self._values[self._keys[number]].add(own[STEP].tolist(), own[VALUE].tolist())

    def of(self, key: str) -> _AxisValues | None:
        """Returns a key's axis. One counts only for its own source's keys, since no other has its steps."""
        if is_own(key):
            return None
        for pattern, axis_key in reversed(self._axis_of_pattern.items()):
            is_same_source = (source_of(pattern) or TRACKER) == (source_of(key) or TRACKER)
            if is_same_source and matches_pattern(tag_of(key), tag_of(pattern)):
                axis = self._values.get(axis_key)
                return axis if axis and axis.is_integer and axis_key != key else None
        return None

    def common(self) -> _AxisValues | None:
        """Returns the axis of all the script's keys, if they have the same one."""
        if not self._axis_of_pattern:
            return None
        axes = {self.of(key) for key in self._keys if not is_own(key) and key not in self._values}
        return axes.pop() if len(axes) == 1 else None
