"""Takes a W&B run's `log` calls, metric definitions and summary to its tracker."""

from __future__ import annotations

import glob
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ranktrack_integrations._run.reports import report, reporting
from ranktrack_integrations._run.tracking import tracking
from ranktrack_integrations._run.wandb import values
from ranktrack_integrations._run.wandb.history import commits
from ranktrack_integrations._run.wandb.link import Link, log_in_parent

_MOST_COUNTED = 100


class Results:
    """Knows which of the summary's values the tracker has. Any thread may call it."""

    def __init__(self, link: Link) -> None:
        self._link, self._history = link, link.history
        self._annotated: dict[str, Any] = {}
        self._nested: dict[str, Any] = {}
        self._extremes: dict[str, dict[str, float]] = {}  # of the keys whose summary is defined so
        self._rows_with: Counter[str] = Counter()  # by their first key
        self._began = time.time()

    def log(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> None:
        if not self._link.connected:
            self._link.tracker()
            if self._link.is_foreign:
                tracking.ask_parent(log_in_parent, dict(data), step, commit)
                return
        numbers, others = values.split(data, is_held=not commits(step, commit))
        if (at := self._history.add(numbers, others, step, commit)) is None:
            text = f"as in W&B, what is logged for step {step} after step {self._history.step} is dropped"
            report(text, "an old step")
            return
        if step is None and numbers and tracking.has_group:
            self._compare_steps(next(iter(numbers)), at)
        if numbers.keys() != data.keys():
            self._nested |= {key: value for key, value in data.items() if isinstance(value, Mapping)}
        for key in self._extremes.keys() & numbers.keys() if self._extremes else ():
            found, number = self._extremes[key], float(numbers[key])
            found.update(min=min(found.get("min", number), number), max=max(found.get("max", number), number))
        for key, value in others.items():
            with reporting(f"the value of {key!r}"):
                tracker, name = self._link.tracker(), tracking.prefixed("wandb", key)
                if values.is_plain(value):
                    values.log_plain(tracker, name, value, at)
                    self._history.latest[key] = value
                    self._annotated.setdefault(key, None)
                else:
                    values.log(tracker, name, value, at)

    def define(self, name: str, axis: str | None, summary: str, goal: str, *, syncs: bool) -> None:
        wanted = summary.lower().split(",")
        best: Any = next((word[:3] for word in [*wanted, goal] if word.startswith(("min", "max"))), None)
        if rest := sorted(set(wanted) - {best, "", "best", "last", "copy", "none"}):
            report(f"of define_metric's summary={summary!r}, the run does not store {', '.join(rest)}")
        if {"min", "max"} & set(wanted):
            self._extremes.setdefault(name, {})
        self._history.sync(name, axis if syncs else None)
        pattern = tracking.prefixed("wandb", glob.escape(name.removesuffix("*")) + "*" * name.endswith("*"))
        self._link.tracker().define_metric(pattern, x=axis and tracking.prefixed("wandb", axis), best=best)

    def summary(self) -> dict[str, Any]:
        """As the script reads it back."""
        now, step = time.time(), max(min(self._history.last_logged_step, self._history.step - 1), 0)
        extremes = {
            key: found for key, found in self._extremes.items() if found and key not in self._annotated
        }
        own = {"_step": step, "_timestamp": now, "_runtime": now - self._began}
        return self._nested | self._history.latest | extremes | own

    def set_summary(self, changed: dict[str, Any]) -> None:
        self._history.latest.update(changed)
        self._annotated.update(changed)
        for key, value in values.flatten(changed, tracking.prefixed("wandb", "")):
            with reporting(f"the summary's {key!r}"):
                if values.is_plain(value):
                    self._link.tracker().annotate(summary={key: value})
                else:
                    values.log(self._link.tracker(), key, value, self._history.step)

    def store_the_rest(self) -> None:
        """In W&B's summary, whatever was logged last replaces what was set, and may be a text."""
        self._history.release()
        latest = self._history.latest
        self.set_summary({key: latest[key] for key, old in self._annotated.items() if old is not latest[key]})

    def _compare_steps(self, key: str, step: int) -> None:
        """If one rank logs more rows than another, their counters drift apart. That becomes a finding."""
        if key in self._rows_with or len(self._rows_with) < _MOST_COUNTED:
            count = self._rows_with[key] = self._rows_with[key] + 1
            if count.bit_count() == 1:
                self._link.tracker().check_same(f"W&B's step counter at {key}", step, count)
