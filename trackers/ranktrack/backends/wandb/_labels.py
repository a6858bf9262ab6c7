"""What describes a W&B run: its tags, notes, alerts and x axes.

W&B does not give all of these back when a run is resumed, so `ResumeState` keeps them too.
"""

from __future__ import annotations

import fnmatch
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ranktrack._model.records import Annotation, MetricDefinition, Notice, Point, Text
from ranktrack.backends import _files
from ranktrack.backends._conversions import PointRow, alert_id, finding_text, group_into_rows, retagged
from ranktrack.backends._names import AdaptedNames, shorten
from ranktrack.backends._text import for_slack
from ranktrack.backends.wandb._settings import KEY, TAG

_STATE_KEY = "_ranktrack_state"
_ALERTS_KEPT = 100
"""How many ids of alerts are remembered. Only those since the last confirmation can come again."""
_LONGEST_TITLE = 63
"""W&B refuses an alert with a longer title."""
_LONGEST_ALERT = 4000
"""W&B refuses an alert whose text has more than 4,096 characters."""
_ALERT_GAP = 0.001
"""The seconds within which W&B drops an alert that repeats a title. The SDK would take 0 for a minute."""
_NO_TAGS = "findings-resolved"
"""The SDK does not send an empty list, so a finding's tag that was the only one is replaced by this."""


class ResumeState:
    """Keeps what a resume must know and W&B does not give back: in the summary, or offline in a file."""

    def __init__(self, run: Any, *, online: bool) -> None:
        self._run = run
        self._file = None if online else Path(run.settings.sync_dir).with_name(f"ranktrack-{run.id}.json")
        if self._file:
            self.values = _files.load_json(self._file)
        elif run.resumed:
            self.values = json.loads(run.summary.get(_STATE_KEY) or "{}")
        else:
            self.values = {}

    def update(self, **values: object) -> None:
        self.values |= values
        if self._file:
            _files.save_json(self._file, self.values)
        else:
            self._run.summary[_STATE_KEY] = json.dumps(self.values)


class WandbLabels:
    """Sets a run's tags and notes, and sends its alerts."""

    def __init__(self, run: Any, state: ResumeState, warn: Callable[[str], None]) -> None:
        self._run = run
        self._state = state
        self._tags = AdaptedNames(TAG, warn)
        # `wandb.init` replaces a resumed run's tags, so those that were added later are set again.
        self._retag([*run.tags, *state.values.get("tags", ())])

    def annotate(self, record: Annotation) -> None:
        for tag in record.tags:
            self.set_tag(self._tags[tag], True)
        if record.notes is not None:
            self._run.notes = record.notes

    def remove_tag(self, tag: str) -> None:
        self.set_tag(TAG.adapt(tag), False)

    def set_tag(self, tag: str, is_wanted: bool) -> None:
        self._state.update(tags=retagged(self._state.values.get("tags", ()), tag, is_wanted))
        self._retag(retagged(self._run.tags, tag, is_wanted))

    def alert(self, record: Notice | Text) -> None:
        """Sends an alert if the record asks for one, and is no repeat of one of the latest that did."""
        if isinstance(record, Text) and record.alert:
            self._alert_once(alert_id(record), record.name, record.text, record.alert)
        elif isinstance(record, Notice) and record.alerts:
            text = finding_text(record.finding)
            self._alert_once(alert_id(record), text.partition("\n")[0], text, "warn")

    def _alert_once(self, id: str, title: str, text: str, level: str) -> None:
        alerted = self._state.values.get("alerts", [])
        if id not in alerted:
            # W&B passes both on to Slack.
            title = shorten(for_slack(title), _LONGEST_TITLE)
            self._run.alert(title, shorten(for_slack(text), _LONGEST_ALERT), level.upper(), _ALERT_GAP)
            self._state.update(alerts=[*alerted, id][-_ALERTS_KEPT:])

    def _retag(self, tags: list[str]) -> None:
        if set(tags) != set(self._run.tags):
            self._run.tags = retagged(dict.fromkeys(tags), _NO_TAGS, False) or [_NO_TAGS]


class WandbAxes:
    """Declares each key's x axis, and adds the axis's value to the key's rows.

    W&B's own patterns can only end in `*`, so each key is defined by its name when it is first seen.
    """

    def __init__(self, run: Any, state: ResumeState, keys: Mapping[str, str]) -> None:
        self._run = run
        self._state = state
        self._keys = keys
        self._patterns: dict[str, str] = dict(state.values.get("axes", ()))
        """The axis of each pattern, in the order of their definitions."""
        self._axis_of: dict[str, str | None] = {}
        """The axis that W&B has been told for each key. Both have their names at W&B, as in `_latest`."""
        self._seen_keys: set[str] = set()
        self._latest: dict[str, float] = {}
        """The latest value of each key, for a row whose axis has no value at its step."""
        summary = dict(run.summary) if run.resumed else {}
        self._earlier_metrics = {key for key, value in summary.items() if isinstance(value, int | float)}
        if run.resumed:
            for axis in self._patterns.values():
                value = run.summary.get(keys[axis])
                if isinstance(value, int | float):
                    self._latest[keys[axis]] = value

    def is_metric(self, key: str) -> bool:
        """Returns whether the key has had a number, from this uploader or in the resumed run's summary."""
        return key in self._seen_keys or KEY.adapt(key) in self._earlier_metrics

    def define(self, record: MetricDefinition) -> None:
        if record.x:
            self._patterns.pop(record.pattern, None)  # The later definition must come last.
            self._patterns[record.pattern] = record.x
            self._state.update(axes=list(self._patterns.items()))
            for key in self._seen_keys:
                self._define_key(key)

    def rows(self, points: Sequence[Point]) -> list[PointRow]:
        """Groups points into rows, each with its keys' axes.

        W&B draws a value only if its row has the axis.
        """
        for key in {point.key for point in points} - self._seen_keys:
            self._seen_keys.add(key)
            self._define_key(key)
        found = group_into_rows(points, self._keys)
        axes = {self._keys[x] for x in self._patterns.values()}
        at_step = {(x, row.step): row.values[x] for x in axes for row in found if x in row.values}
        for row in found:
            self._latest |= row.values
            if not axes:
                continue
            for axis in filter(None, {self._axis_of.get(key) for key in row.values}):
                value = at_step.get((axis, row.step), self._latest.get(axis))
                if value is not None:
                    row.values.setdefault(axis, value)
        return found

    def _define_key(self, key: str) -> None:
        """Tells W&B the key's axis, which is that of the last pattern that matches."""
        matches = [
            x for pattern, x in self._patterns.items() if key == pattern or fnmatch.fnmatchcase(key, pattern)
        ]
        name = self._keys[key]
        # W&B would take a name with a `*` for a pattern.
        if matches and matches[-1] != key and "*" not in name:
            axis = self._keys[matches[-1]]
            if axis != self._axis_of.get(name):
                self._run.define_metric(name, step_metric=axis, step_sync=False, overwrite=True)
                self._axis_of[name] = axis
