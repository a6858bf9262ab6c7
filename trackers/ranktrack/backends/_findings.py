"""What a finding becomes where there are only tags and texts."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ranktrack._model.records import Finding, Notice, Text
from ranktrack.backends._names import digest

TAG_PREFIX = "finding:"


def describe(finding: Finding) -> str:
    return "Resolved: " * finding.resolved + finding.text


def alert_id(record: Notice | Text) -> str:
    """The same when a record is delivered again. The time tells apart two with one id or name."""
    if isinstance(record, Text):
        return f"text {digest(record.name)} {record.time}"
    return f"{record.id} {record.finding.time}"


class Findings:
    """The run has the tag `finding:<kind>` for as long as a finding of that kind is unresolved."""

    def __init__(self) -> None:
        self._unresolved: dict[str, set[str]] = {}
        self._names: dict[str, str] = {}

    def tag(self, notice: Notice) -> tuple[str, bool]:
        """The tag of this finding's kind, and whether the run should have it now."""
        ids = self._unresolved.setdefault(notice.finding.kind, set())
        (ids.discard if notice.finding.resolved else ids.add)(notice.id)
        return TAG_PREFIX + notice.finding.kind, bool(ids)

    def text(self, notice: Notice) -> Text:
        """Named after the place and the suspect, so that a pause in each epoch stays one text."""
        finding = notice.finding
        parts = finding.kind, finding.key or finding.where, finding.ranks and f"rank{finding.ranks[0]}"
        name = "-".join(re.sub(r"[^A-Za-z0-9]+", "_", part)[:60] for part in parts if part)
        name = self._names.setdefault(notice.id, name)
        return Text(name=f"findings/{name}", text=describe(finding), time=notice.time)


def retagged(tags: Iterable[str], tag: str, is_wanted: bool) -> list[str]:
    return list(dict.fromkeys([*tags, tag])) if is_wanted else [each for each in tags if each != tag]
