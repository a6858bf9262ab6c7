"""When a finding about a key counts as found, and when as begun."""

from ranktrack._diagnosis.findings import FindingRegistry
from ranktrack._model.records import Finding


def test_the_time_found_stays_through_corrections_and_is_new_when_the_trouble_returns():
    registry = FindingRegistry()

    def enter(began, now, resolved=False):
        finding = Finding(kind="nonfinite", ranks=(), key="loss", text="", resolved=resolved, time=began)
        entry, _ = registry.enter(registry.update_for(finding, now), now)
        return entry.began, entry.finding.time

    assert enter(began=1001, now=1003) == (1001, 1003)
    assert enter(began=1000, now=1005) == (1000, 1003)  # a rank that had it earlier was heard late
    assert enter(began=1000, now=1020, resolved=True) == (1000, 1003)
    assert enter(began=1500, now=1502) == (1500, 1502)
