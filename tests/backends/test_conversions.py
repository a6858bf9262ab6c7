"""What the backends share, without an SDK."""

import csv
import io
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ranktrack import Distribution, Finding, Histogram, Notice, Rows, TrackerError
from ranktrack._model.backend import Incompatible, KindRefused
from ranktrack.backends import _tables
from ranktrack.backends._conversions import MOST_BINS, FindingTracker, coarsened, histogram_scalars
from ranktrack.backends._tables import RowSpan, TableBuffer, TablePart, spans_in
from ranktrack.backends.mlflow._artifacts import _fitted_into_tag
from ranktrack.backends.wandb import WandbBackend


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=300, unique=True))
def test_a_coarse_histogram_counts_exactly_what_lies_between_its_edges(edges):
    edges = tuple(sorted(edges))
    counts = tuple(range(1, len(edges)))
    whole = Histogram(count=sum(counts), sum=0, min=edges[0], max=edges[-1], edges=edges, counts=counts)
    coarse_edges, coarse = coarsened(whole)
    assert len(coarse) <= MOST_BINS and (coarse_edges[0], coarse_edges[-1]) == (whole.min, whole.max)
    assert np.cumsum(coarse).tolist() == [sum(counts[: edges.index(edge)]) for edge in coarse_edges[1:]]


def test_a_histogram_of_nothing_but_nan_still_shows():
    empty = Histogram(count=0, sum=0, min=math.nan, max=math.nan, edges=(), counts=(), nans=2, infinities=1)
    for is_drawn in (True, False):
        points = histogram_scalars(Distribution(key="g", step=1, histogram=empty, time=0), is_drawn=is_drawn)
        assert {p.key: p.value for p in points} == {"g/histogram.count": 0, "g/histogram.nonfinite": 3}


class Folder(dict):
    """A `Store` that fails once for each error in `errors`."""

    errors = ()

    def spans(self, key):
        return spans_in(self)

    def put(self, part):
        if self.errors:
            raise self.errors.pop()
        self[f"{part.span.name}.csv"] = [row["n"] for row in part.rows]

    @property
    def numbers(self):
        return sorted(number for part in self.values() for number in part)


def rows(offset, count, time):
    return Rows(key="t", rows=[{"n": n} for n in range(offset, offset + count)], offset=offset, time=time)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.data())
def test_rows_are_stored_once_however_writes_fail_and_uploaders_die(sizes, data):
    records = [rows(sum(sizes[:n]), size, time=n // 2) for n, size in enumerate(sizes)]
    folder, confirmed = Folder(), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tables, "PART_ROWS", 4)
        for end in (data.draw(st.integers(0, len(records))), len(records)):
            tables = TableBuffer(folder, print)
            for number, record in list(enumerate(records))[confirmed:end]:
                folder.errors = [ConnectionError()] * data.draw(st.integers(0, 1))
                try:
                    tables.add(record)
                except ConnectionError:
                    tables.add(record)
                folder.errors = ()
                if data.draw(st.booleans()):
                    tables.flush()
                    confirmed = number + 1 if data.draw(st.booleans()) else confirmed
        tables.flush()
    assert folder.numbers == list(range(sum(sizes)))
    assert max(map(len, folder.values())) <= 4


def test_later_rows_with_offsets_that_were_used_are_not_taken_for_a_repeat():
    folder = Folder()
    for time in (1, 2):
        tables = TableBuffer(folder, print)
        tables.add(rows(0, 2, time))
        tables.flush()
    assert folder.numbers == [0, 0, 1, 1]


def test_rows_that_are_refused_at_a_flush_stay_unconfirmed():
    folder, warnings = Folder(), []
    tables, folder.errors = TableBuffer(folder, warnings.append), [KindRefused("quota")]
    tables.add(rows(0, 2, 0))
    with tables.kept_if_refused():
        tables.flush()
    assert not tables.is_empty and "quota" in warnings[0]
    with pytest.raises(Incompatible, match="ranktrack sync"):
        tables.require_stored()
    tables.flush()
    assert tables.is_empty and folder.numbers == [0, 1]


def test_no_cell_or_column_of_a_csv_file_is_a_formula():
    part = TablePart(
        "t", [{"=a": " =1", "b": -1}, {"=a": "@x\r\n\0", "b": "'", "c": [math.inf]}], RowSpan(0, 1, 0)
    )
    assert list(csv.reader(io.StringIO(part.csv().decode(), newline=""))) == [
        ["'=a", "b", "c"],
        ["' =1", "-1", ""],
        ["'@x\r\n\\x00", "''", '["inf"]'],
    ]


def test_a_long_table_does_not_push_a_short_one_off_mlflows_list():
    listed = [{"path": path} for path in ("short/0.json", *(f"long/{n}.json" for n in range(300)))]
    kept = [entry["path"] for entry in _fitted_into_tag(listed)]
    assert (kept[0], kept[-1]) == ("short/0.json", "long/299.json") and "long/0.json" not in kept


def test_a_kinds_tag_stays_until_all_its_findings_are_resolved_and_a_place_has_one_text():
    findings, stall = (
        FindingTracker(),
        Finding(kind="stall", ranks=(0,), where="a.py:1 in f", text="t", time=0),
    )
    notices = [
        Notice(id=id, finding=replace(stall, resolved=resolved), alerts=False, time=0)
        for resolved in (False, True)
        for id in "ab"
    ]
    assert [findings.tag(notice) for notice in notices] == [("finding:stall", n < 3) for n in range(4)]
    assert {findings.text(notice).name for notice in notices} == {"findings/stall-a_py_1_in_f-rank0"}


def test_waiting_for_a_backend_that_never_opens_says_why():
    backend = pickle.loads(pickle.dumps(WandbBackend()))
    with pytest.raises(TrackerError, match=r"WandbBackend has not opened.*is_writer"):
        backend.wait_until_open(0)
