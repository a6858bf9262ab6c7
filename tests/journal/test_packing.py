"""How many bytes a point takes in the journal, and what a damaged line costs."""

import random
from pathlib import Path

import pytest

from ranktrack import read_run
from ranktrack._journal import lines
from tests.journal.storages import Journal, block

KEYS = [f"train/some_layer{index}/gradient_norm" for index in range(10_000)]


def slow_step(step, keys, *, together, changes):
    """Yields the step's blocks twice: as provisional, and then as complete."""
    for complete in (False, True):
        values = {key: [random.Random(f"{key}{step}{complete and changes}").random()] for key in keys}
        groups = [values] if together else [{key: value} for key, value in values.items()]
        blocks = [block(group, [step], complete=complete) for group in groups]
        yield [some._replace(times=some.times + 1.8e9 + n * 3e-5) for n, some in enumerate(blocks)]


@pytest.mark.parametrize(
    ("pick", "together", "changes"),
    [
        (lambda: KEYS[:10], True, False),
        (lambda: KEYS[:10], True, True),
        (lambda: KEYS[:10], False, False),
        (lambda: random.sample(KEYS, 100), True, False),
    ],
    ids=["ten keys", "a late rank", "a call for each key", "changing keys"],
)
def test_a_point_of_a_slow_step_takes_at_most_40_bytes(pick, together, changes):
    journal = Journal(Path("run"))
    expected = {}
    for step in range(200):
        for blocks in slow_step(step, pick(), together=together, changes=changes):
            journal.commit(*blocks)
        for some in blocks:
            for key, value in zip(some.keys, some.values[0], strict=True):
                expected.setdefault(key, []).append((step, value))
    assert read_run("run").metrics == expected
    assert journal.path.stat().st_size <= 40 * sum(map(len, expected.values()))


def test_a_damaged_line_costs_only_its_own_points_even_if_it_names_a_key():
    journal = Journal(Path("run"))
    for step in range(6):
        journal.commit(block({key: [step] for key in "abc"[: step // 2 + 1]}, [step]))
    whole = journal.path.read_bytes()
    expected = read_run("run").metrics
    for step, (_, begin, _) in enumerate(list(lines.read(journal.folder))[1:]):
        journal.path.write_bytes(whole[: begin + 50] + b"?" + whole[begin + 51 :])
        rest = {key: [pair for pair in pairs if pair[0] != step] for key, pairs in expected.items()}
        assert read_run("run").metrics == rest
