import numpy as np

from ranktrack._journal import rank_history
from ranktrack._journal.rank_history import SILENT, RankHistory, read_history, sample_of
from tests.cli.incidents import READING, state


def waiting(sample):
    reading = sample.readings[0]
    return dict(zip(np.frombuffer(reading.ranks, "<u4"), np.frombuffer(reading.values, "<f4"), strict=True))


def test_a_long_run_stays_small_and_keeps_its_odd_moments(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_history, "_KEPT", 10)
    history = RankHistory()
    usual = [state(rank, busy=0.5) for rank in range(3)]
    for second in range(1000):
        stored = history.add([*usual, state(3, READING, busy=1.0 if second == 123 else 0.5)], float(second))
    (tmp_path / history.name).parent.mkdir()
    (tmp_path / history.name).write_bytes(stored)
    (tmp_path / history.name).with_stem("1").write_bytes(stored[:-1])
    samples = read_history(tmp_path)
    assert len(samples) <= 30
    assert [sample.time for sample in samples[-10:]] == list(range(990, 1000))
    (odd,) = [sample for sample in samples if waiting(sample)[3] == 0]
    assert 123 <= odd.time < 400


def test_a_large_job_keeps_the_median_and_the_odd_ranks():
    states = [state(rank, busy=0.5) for rank in range(500)]
    states[77].is_silent = True
    states[300] = state(300, READING, busy=1.0)
    sample = sample_of(states, 0.0)
    kept = waiting(sample)
    assert (len(kept), kept[77], kept[300], sample.readings[0].median) == (16, SILENT, 0, 0.5)
