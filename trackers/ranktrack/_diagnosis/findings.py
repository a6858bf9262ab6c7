"""What becomes of the rules' findings.

While a job runs, `FindingRegistry` gives them ids, and decides which are printed. When a run is read, the
functions after it say which finding is the likeliest cause, and which one explains how the run ended.
"""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Hashable, Iterable

from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._model.entries import FindingEntry
from ranktrack._model.records import Finding

ERROR_AFTER_FINISH = "error-after-finish.log"
"""A launched run has a text of this name if its process failed after the script had finished the run."""
_BURST_SECONDS = 60.0
"""Findings of one kind within this time count as one fault, since a fault often shows in many keys."""
_LONGEST_QUIET = 1800.0
"""After each alert for a spike, the next must wait twice as long as before, up to so many seconds."""
_RISES = "spike", "divergence"
_DELAYS = "straggler", "slowdown"


class FindingRegistry:
    """Remembers what has been reported in one attempt. One thread calls it, and its times are wall times."""

    def __init__(self) -> None:
        self._ids: dict[Hashable, str] = {}
        self._printed: set[Hashable] = set()
        self._latest: dict[Hashable, Finding] = {}
        self._burst_began: dict[str, float] = {}
        self._stories = _Stories()

    def update_for(self, finding: Finding, now: float) -> FindingUpdate:
        """Makes an update of a rule's plain finding. Only the first of a burst is printed, and alerts.

        The rule gives as the finding's `time` when the trouble began. In the update it is when it was found.
        """
        kind = finding.kind
        identity = kind, finding.key
        before = self._latest.get(identity)
        is_new_trouble = not before or (before.resolved and not finding.resolved)
        found_at = before.time if before and not is_new_trouble else now
        self._latest[identity] = dataclasses.replace(finding, time=found_at)

        begins_burst = not before and now >= self._burst_began.get(kind, 0) + _BURST_SECONDS
        if begins_burst:
            self._burst_began[kind] = now
        signature = kind, self._burst_began.get(kind)
        if kind == "nonfinite" and finding.key is None and finding.ranks and not before:
            self._printed.discard(signature)  # The rank is news, even if a logged key has told of the NaN.
        is_told = kind == "outlier" and self._has_told_of(finding)
        return FindingUpdate(
            self._latest[identity],
            identity,
            signature=signature,
            alerts=begins_burst and not (finding.resolved or is_told),
            began=finding.time,
        )

    def _has_told_of(self, outlier: Finding) -> bool:
        """Returns whether a rise, or the ranks' own losses, have already shown a logged key's suspects."""
        own = self._latest.get(("outlier", None))
        if outlier.key and own and not own.resolved and own.ranks == outlier.ranks:
            return True
        return self._stories.has_alerted_about(outlier.ranks)

    def enter(self, update: FindingUpdate, now: float) -> tuple[FindingEntry, bool]:
        """Returns the journal's entry for an update, and whether to print its text."""
        if update.finding.kind in _RISES:
            update = self._stories.merge(update, now)
            is_to_print = update.alerts
        else:
            is_to_print = update.alerts or not (update.signature in self._printed or update.finding.resolved)
            self._printed.add(update.signature)
        finding_id = self._ids.setdefault(update.identity, secrets.token_hex(6))
        entry = FindingEntry.of(update.finding, finding_id, now, alerts=update.alerts, began=update.began)
        return entry, is_to_print


@dataclasses.dataclass
class _Story:
    """One event, as each curve that shows it tells it."""

    identity: Hashable
    """This is that of the first update."""
    found: float
    changed: float
    tellings: dict[Hashable, FindingUpdate] = dataclasses.field(default_factory=dict)
    """This has the latest update from each curve, by its signature."""
    has_alerted: bool = False

    def is_open(self, now: float) -> bool:
        is_over = all(update.finding.resolved for update in self.tellings.values())
        return not is_over or now < self.changed + _BURST_SECONDS


class _Stories:
    """Makes one finding, with one alert, of the spikes and divergences that several curves show together.

    An update's `signature` stands for its curve, and `alerts` says that it is worth an alert. The finding
    is printed only with that alert, since it may change its kind and its worth while it lasts.
    """

    def __init__(self) -> None:
        self._latest: _Story | None = None
        self._unresolved: dict[Hashable, _Story] = {}
        self._next_alert: dict[str, tuple[float, float]] = {}
        """For each kind, this has when it may alert again, and how long it will be quiet after that."""

    def merge(self, update: FindingUpdate, now: float) -> FindingUpdate:
        story = self._unresolved.pop(update.identity, None) or self._story_for(update, now)
        if not update.finding.resolved:
            self._unresolved[update.identity] = story
        story.tellings[update.signature] = update
        story.changed = now

        lead = min(story.tellings.values(), key=_least_telling)
        kind = lead.finding.kind
        allowed_at, quiet = self._next_alert.get(kind, (0.0, _BURST_SECONDS))
        alerts = lead.alerts and not story.has_alerted and now >= allowed_at
        if alerts:
            story.has_alerted = True
            self._next_alert[kind] = now + quiet, min(2 * quiet, _LONGEST_QUIET)
        finding = dataclasses.replace(lead.finding, time=story.found)
        return lead._replace(finding=finding, identity=story.identity, alerts=alerts)

    def has_alerted_about(self, ranks: tuple[int, ...]) -> bool:
        """Returns whether an unresolved story has alerted, with suspects that include these ranks."""
        stories = (story for story in self._unresolved.values() if story.has_alerted)
        named = {rank for story in stories for each in story.tellings.values() for rank in each.finding.ranks}
        return bool(named) and named.issuperset(ranks)

    def _story_for(self, update: FindingUpdate, now: float) -> _Story:
        story = self._latest
        if not story or update.signature in story.tellings or not story.is_open(now):
            story = _Story(update.identity, found=now, changed=now)
            self._latest = story
        return story


def _least_telling(update: FindingUpdate) -> tuple[bool, ...]:
    """Puts first the ranks' own evidence, which has no key, since it has every step and rank."""
    finding = update.finding
    return finding.key is not None, not update.alerts, finding.kind != "divergence", not finding.ranks


def likeliest_first(entries: Iterable[FindingEntry], attempt_began: float) -> list[FindingEntry]:
    """Sorts unresolved before resolved, the last attempt before earlier ones, and causes before effects."""
    entries = list(entries)
    named = [
        entry for entry in unresolved(entries, attempt_began) if entry.what == "nonfinite" and entry.ranks
    ]
    named_began = min((entry.began for entry in named), default=0.0)

    def order(entry: FindingEntry) -> tuple[float, ...]:
        # A key may be logged before the step that spoilt it has ended, so its time says nothing then.
        is_echo = entry.what == "nonfinite" and not entry.ranks
        began = max(entry.began, named_began) if is_echo else entry.began
        return entry.resolved, entry.found < attempt_began, _causal_order(entry), began, is_echo

    return sorted(entries, key=order)


def unresolved(entries: Iterable[FindingEntry], attempt_began: float) -> list[FindingEntry]:
    """Returns what is still wrong in the last attempt."""
    return [entry for entry in entries if not entry.resolved and entry.found >= attempt_began]


def behind_ending(entries: Iterable[FindingEntry], attempt_began: float) -> FindingEntry | None:
    """Returns the finding that explains a failed or killed run, preferably one that names ranks.

    A stall comes first, since it is what times out. A straggler or a slowdown ends no job.
    """
    found = unresolved(likeliest_first(entries, attempt_began), attempt_began)
    stalls = [entry for entry in found if entry.what == "stall"]
    with_suspects = [entry for entry in [*stalls, *found] if entry.ranks and entry.what not in _DELAYS]
    return next(iter(with_suspects or stalls), None)


def _causal_order(entry: FindingEntry) -> int:
    """Returns a number that is lower for the kinds of trouble that can bring about the others.

    All findings about values share one number, since any of them can cause another.
    """
    # Versions and params differ from the start.
    if entry.what == "mismatch" and entry.step is None and entry.key != "replicas":
        return 0
    return {"stall": 2, "straggler": 3, "slowdown": 4}.get(entry.what, 1)
