"""When a finding counts as found and as begun, which ones are merged, and which ones alert."""

from ranktrack._diagnosis.findings import FindingRegistry, behind_ending, likeliest_first
from ranktrack._diagnosis.rules.base import FindingUpdate
from ranktrack._model.entries import FindingEntry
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


def enter_rise(registry, now, key=None, kind="spike", ranks=(), began=None, resolved=True, alerts=True):
    began = began or now
    finding = Finding(kind=kind, ranks=ranks, key=key, text="", resolved=resolved, time=began)
    return registry.enter(FindingUpdate(finding, (key, began), key, alerts, began), now)


def test_one_spike_in_several_curves_is_one_finding_that_names_the_rank():
    registry = FindingRegistry()
    first, _ = enter_rise(registry, 1000, ranks=(1,))
    assert first.alerts
    for key in ("loss", "grad_norm"):
        entry, is_printed = enter_rise(registry, 1005, key)
        assert (entry.id, entry.ranks, entry.alerts, is_printed) == (first.id, (1,), False, False)


def test_a_key_does_not_alert_about_what_the_ranks_own_losses_show_to_be_a_change_of_data():
    registry = FindingRegistry()
    enter_rise(registry, 1000, alerts=False)
    assert not enter_rise(registry, 1005, "loss")[0].alerts


def test_a_spike_that_becomes_a_divergence_is_printed_once_with_its_alert():
    registry = FindingRegistry()
    assert not enter_rise(registry, 1000, ranks=(1,), resolved=False, alerts=False)[1]
    spike, was_printed = enter_rise(registry, 1001, ranks=(1,), began=1000, resolved=False)
    entry, is_printed = enter_rise(registry, 2000, kind="divergence", ranks=(1,), began=1000, resolved=False)
    assert (entry.id, entry.what, entry.found, entry.alerts) == (spike.id, "divergence", 1000, False)
    assert spike.alerts and was_printed and not is_printed
    outlier = Finding(kind="outlier", ranks=(1,), key="loss", text="", time=1000)
    assert not registry.update_for(outlier, 2001).alerts


def test_later_spikes_are_findings_of_their_own_and_alert_ever_less_often():
    registry = FindingRegistry()
    entries = [enter_rise(registry, now)[0] for now in [*range(1000, 2000, 10), 5600]]
    assert len({entry.id for entry in entries}) == len(entries)
    assert [entry.found for entry in entries if entry.alerts] == [1000, 1060, 1180, 1420, 1900, 5600]
    assert enter_rise(registry, 5601, kind="divergence")[0].alerts


def test_the_nan_that_names_a_rank_is_printed_and_leads_and_a_slowdown_ends_no_job():
    registry = FindingRegistry()
    nameless = Finding(kind="nonfinite", ranks=(), key="loss", text="", time=1000)
    named = Finding(kind="nonfinite", ranks=(1,), text="", time=1000.1)
    first, _ = registry.enter(registry.update_for(nameless, 1001), 1001)
    second, is_printed = registry.enter(registry.update_for(named, 1002), 1002)
    slowdown = FindingEntry.of(Finding(kind="slowdown", ranks=(), text="", time=900), "id", 900, alerts=True)
    assert is_printed and likeliest_first([slowdown, first, second], 0) == [second, first, slowdown]
    assert behind_ending([slowdown], 0) is None
