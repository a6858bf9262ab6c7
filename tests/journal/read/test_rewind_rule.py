"""The one rule of what a rewind abandons."""

import numpy as np
import pytest

from ranktrack._model.entries import HistogramEntry, RewindEntry, RowsEntry
from ranktrack._model.history import Cut, Rewind

OF_ALL_KEYS = Rewind.of(RewindEntry(5, 100.0))
OF_A_SOURCE = Rewind.of(RewindEntry(5, 100.0, "<1>/", ("<1>/a",), 50.0, ((3, 70.0),)))


@pytest.mark.parametrize(
    ("rewind", "key", "step", "time", "is_own_attempt", "rank", "is_abandoned"),
    [
        (OF_ALL_KEYS, "a", 6, 999.0, False, None, True),
        (OF_ALL_KEYS, "a", 5, 0.0, False, None, False),
        (OF_ALL_KEYS, "a", 6, 0.0, True, None, False),
        (OF_A_SOURCE, "a", 6, 0.0, False, None, False),
        (OF_A_SOURCE, "<1>/a", 6, 999.0, False, 3, True),
        (OF_A_SOURCE, "<1>/a", 6, 49.0, True, None, True),
        (OF_A_SOURCE, "<1>/a", 6, 50.0, True, None, False),
        (OF_A_SOURCE, "<1>/a", 6, 60.0, True, 2, False),
        (OF_A_SOURCE, "<1>/a", 6, 60.0, True, 3, True),
    ],
)
def test_a_rewind_goes_by_key_step_attempt_and_time(
    rewind, key, step, time, is_own_attempt, rank, is_abandoned
):
    if rank is None:
        assert rewind.abandons(key, step, time, is_own_attempt=is_own_attempt) is is_abandoned
    else:
        rows = RowsEntry(key, step, [], time, rank=rank)
        assert rewind.abandons_entry(rows, is_own_attempt=is_own_attempt) is is_abandoned


def test_a_cut_takes_arrays_too():
    found = Cut(5, 50.0).abandons(np.array([5, 6, 6]), np.array([0.0, 0.0, 50.0]))
    assert found.tolist() == [False, True, False]


def test_a_ranks_own_time_counts_for_its_rows_and_for_a_histogram_that_has_its_time():
    cut = OF_A_SOURCE.own_cut
    assert cut.abandons_entry(RowsEntry("<1>/a", 6, [], 60.0, rank=3))
    assert cut.abandons_entry(HistogramEntry("<1>/a", 6, b"", 60.0, timed_by=3))
    assert not cut.abandons_entry(HistogramEntry("<1>/a", 6, b"", 60.0, rank=3))
