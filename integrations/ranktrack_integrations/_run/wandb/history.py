"""W&B's rules for which values make a row, and which step that row has."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from ranktrack_integrations._run.wandb.summary import OWN_KEYS, KeyPath, WandbSummary

LoggedValues = dict[KeyPath, Any]
"""What one call of `wandb.log` holds, as JSON would."""
NUMBERS = frozenset((float, int, bool))


class WandbRow(NamedTuple):
    numbers: dict[str, Any]
    step: int
    is_counted: bool
    """Whether its step comes from W&B's counter, because no call behind it gave one."""


class WandbDefinition(NamedTuple):
    """What `define_metric` has said about a name or a pattern."""

    axis: str | None = None
    syncs: bool = False
    """Whether a row that has the key gets the axis's latest value too."""
    summaries: frozenset[str] = frozenset()


class WandbHistory:
    """Owns the step counter, the row that is not committed yet, the definitions and the summary.

    A row waits here because a later value for its key and step replaces the earlier one. There is no I/O and
    no lock, so the whole state can be pickled for a rank that takes the run over.
    """

    def __init__(self) -> None:
        self.step = 0
        self.summary = WandbSummary()
        self.definitions: dict[str, WandbDefinition] = {}
        """By the name or pattern that the script gave."""
        self._of_key: dict[str, WandbDefinition] = {}
        self._axes: dict[str, Any] = {}
        """The latest value of each, since it was first named as an axis."""
        self._held: LoggedValues = {}
        self._is_counted = True
        self._inherited_steps = 0
        self._began = time.time()

    def continue_at(self, step: int) -> None:
        """Counts on from an earlier attempt. A step that the script gives may go back to its own count."""
        if step > self.step:
            self._inherited_steps += step - self.step
            self.step = step

    def has_passed(self, step: int | None) -> bool:
        """Whether W&B drops what is logged for this step."""
        return step is not None and step < self.step - self._inherited_steps

    def add(self, values: LoggedValues, step: int | None, commit: bool | None) -> list[WandbRow]:
        """One call, whose step has not passed. Returns the rows that it finishes."""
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
        """The waiting row. Its axes are left out, since a definition may yet change which it gets."""
        return self._row(self._held)

    def release(self) -> list[WandbRow]:
        """Finishes the waiting row, if there is one."""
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
        """A second definition adds to the first.

        Returns the result, and after a pattern's the definitions of the keys that it comes too late for.
        """
        is_pattern = name.endswith("*")
        old = (self.definitions if is_pattern else self._of_key).get(name)
        if old and not overwrite:
            new = WandbDefinition(new.axis or old.axis, new.syncs or old.syncs, new.summaries | old.summaries)
        self.definitions[name] = new
        if not is_pattern:
            self._apply(name, new)
        if new.axis:
            self._axes.setdefault(new.axis, 0)
        known = self._of_key.items() if is_pattern else ()
        return {name: new} | {key: kept for key, kept in known if key.startswith(name[:-1])}

    def _apply(self, key: str, definition: WandbDefinition) -> None:
        self._of_key[key] = definition
        self.summary.show_as(key, definition.summaries)

    def _definition(self, key: str) -> WandbDefinition | None:
        """A key keeps what a pattern said when they first met."""
        if key not in self._of_key and key not in OWN_KEYS:
            patterns = [name for name in self.definitions if name.endswith("*") and key.startswith(name[:-1])]
            if patterns:
                self._apply(key, self.definitions[max(patterns, key=len)])
        return self._of_key.get(key)

    def _with_axes(self, values: LoggedValues) -> LoggedValues:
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
