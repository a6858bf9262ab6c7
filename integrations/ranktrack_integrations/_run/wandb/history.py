"""W&B's rules for which values make a row, and which step that row has.

A run has one step counter. Calls add to one uncommitted row, in which the last value of a key wins. A call
without a step commits the row unless it says `commit=False`, a higher step commits the row before it, and a
step that has passed is dropped. Nested keys become `a.b`.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from ranktrack_integrations._run.wandb.summary import OWN_KEYS, KeyPath, WandbSummary

LoggedValues = dict[KeyPath, Any]
"""The values of one call of `wandb.log`, as JSON would hold them."""
NUMBERS = frozenset((float, int, bool))


class WandbRow(NamedTuple):
    """The numbers of one row, by the names that they get in the run."""

    numbers: dict[str, Any]
    step: int
    has_automatic_step: bool
    """Whether its step comes from W&B's counter, because no call behind it gave one."""


class WandbDefinition(NamedTuple):
    """What `define_metric` has set for a name or a pattern."""

    axis: str | None = None
    syncs: bool = False
    """Whether a row that has the key gets the axis's latest value too."""
    summaries: frozenset[str] = frozenset()
    """The statistics that the summary shows for the key, such as "min"."""


class WandbHistory:
    """Owns the step counter, the row that is not committed yet, the definitions and the summary.

    A row waits here because a later value for its key and step replaces the earlier one. There is no I/O and
    no lock, so the whole state can be pickled for a rank that takes the run over.
    """

    def __init__(self) -> None:
        self.step = 0
        self.summary = WandbSummary()
        self.definitions: dict[str, WandbDefinition] = {}
        """The definitions, by the name or pattern that the script gave."""
        self._definition_of_key: dict[str, WandbDefinition] = {}
        self._axes: dict[str, Any] = {}
        """The latest value of each axis, since it was first named as one."""
        self._held: LoggedValues = {}
        self._is_counted = True
        self._inherited_steps = 0
        """How much of `step` comes from earlier attempts, until the script gives a step of its own."""
        self._began = time.time()

    def continue_at(self, step: int) -> None:
        """Makes the counter go on from an earlier attempt.

        The script's own steps may still start lower, as after it has loaded a checkpoint, and are then not
        dropped.
        """
        if step > self.step:
            self._inherited_steps += step - self.step
            self.step = step

    def last_step(self) -> int | None:
        """Returns the step of the last row that has values, to which a checkpoint then belongs."""
        if self._held:
            return self.step
        return self.step - 1 if self.step else None

    def has_passed(self, step: int | None) -> bool:
        """Whether W&B drops what is logged for this step."""
        return step is not None and step < self.step - self._inherited_steps

    def add(self, values: LoggedValues, step: int | None, commit: bool | None) -> list[WandbRow]:
        """Takes one call, whose step has not passed. Returns the rows that it commits."""
        rows = []
        if step is not None:
            if step > self.step - self._inherited_steps:
                rows += self.release()
            self.step = step
            self._inherited_steps = 0
            self._is_counted = False
        self._held.update(values)
        if commit or (commit is None and step is None):
            rows += self.release()
            self.step += 1
        return rows

    def held_row(self) -> WandbRow:
        """Returns the uncommitted row.

        Its axes are left out, since a definition may yet change which it gets.
        """
        return self._row(self._held)

    def release(self) -> list[WandbRow]:
        """Commits the uncommitted row and returns it, if there is one."""
        if not self._held:
            return []
        values = self._with_axes(self._held)
        row = self._row(values)
        self._held = {}
        self._is_counted = True
        self._axes.update({axis: row.numbers[axis] for axis in self._axes.keys() & row.numbers.keys()})
        runtime = time.time() - self._began
        values.update({("_step",): self.step, ("_runtime",): runtime, ("_wandb", "runtime"): int(runtime)})
        for path, value in values.items():
            self.summary.add(path, value)
        return [row]

    def define(self, name: str, new: WandbDefinition, *, overwrite: bool) -> dict[str, WandbDefinition]:
        """Takes a call of `define_metric`. A second definition of a name adds to the first.

        Returns the definitions for the tracker, in order: this one, and for a pattern then those of the
        matching keys that have a definition of their own, which they keep.
        """
        is_pattern = name.endswith("*")
        old = (self.definitions if is_pattern else self._definition_of_key).get(name)
        if old and not overwrite:
            new = WandbDefinition(new.axis or old.axis, new.syncs or old.syncs, new.summaries | old.summaries)
        self.definitions[name] = new
        if not is_pattern:
            self._apply(name, new)
        if new.axis:
            self._axes.setdefault(new.axis, 0)
        known = self._definition_of_key.items() if is_pattern else ()
        return {name: new} | {key: kept for key, kept in known if key.startswith(name[:-1])}

    def _apply(self, key: str, definition: WandbDefinition) -> None:
        self._definition_of_key[key] = definition
        self.summary.show_as(key, definition.summaries)

    def _definition(self, key: str) -> WandbDefinition | None:
        """Returns a key's definition. A key keeps that of the longest pattern that first matched it."""
        if key not in self._definition_of_key and key not in OWN_KEYS:
            patterns = [name for name in self.definitions if name.endswith("*") and key.startswith(name[:-1])]
            if patterns:
                self._apply(key, self.definitions[max(patterns, key=len)])
        return self._definition_of_key.get(key)

    def _with_axes(self, values: LoggedValues) -> LoggedValues:
        """Returns the values, with the latest value of each axis that one of their keys syncs with."""
        values = dict(values)
        if self.definitions:
            keys = list(map(".".join, values))
            for definition in map(self._definition, keys):
                if definition and definition.syncs and definition.axis and definition.axis not in keys:
                    values[tuple(definition.axis.split("."))] = self._axes[definition.axis]
        return values

    def _row(self, values: LoggedValues) -> WandbRow:
        numbers = {
            ".".join(path): value
            for path, value in values.items()
            if type(value) in NUMBERS and path[0] not in OWN_KEYS
        }
        return WandbRow(numbers, self.step, self._is_counted)
