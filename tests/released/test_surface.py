"""Whatever a release offered is still there. Additions are free."""

import inspect
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

REMOVED = {", version=1": "call ranktrack.testing.check_backend("}
"""Parameters that were removed on purpose, each with its call. The changelog gives the upgrade steps."""


def parameters(line):
    return inspect.signature(eval(f"lambda {line.partition('(')[2][:-1]}: None")).parameters


def accepts_the_same_calls(old_line, new_line):
    old = parameters(old_line)
    new = parameters(new_line)
    for index, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if now is None or now.kind != was.kind or was.default not in (was.empty, now.default):
            return False
        if was.kind < was.KEYWORD_ONLY and list(new).index(name) != index:
            return False
    added = (now for name, now in new.items() if name not in old)
    return all(
        now.default is not now.empty or now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD) for now in added
    )


def without_removed(line):
    for parameter, call in REMOVED.items():
        if line.startswith(call):
            line = line.replace(parameter, "")
    return line


def lost(old_lines, new_lines):
    by_name = {line.partition("(")[0]: line for line in new_lines}

    def is_kept(line):
        now = by_name.get(line.partition("(")[0])
        return now == line or (now and accepts_the_same_calls(line, now))

    return [line for line in old_lines if not is_kept(line)]


@pytest.mark.slow
def test_no_released_name_signature_variable_flag_or_field_has_gone(jobs):
    jobs.run(sys.executable, HERE / "surface.py", "now.txt", env={"CUDA_VISIBLE_DEVICES": ""})
    released = [line for path in HERE.glob("surface-*.txt") for line in path.read_text().splitlines()]
    assert released
    released = [without_removed(line) for line in released]
    assert lost(released, Path("now.txt").read_text().splitlines()) == []


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("f(a, b=1, *, c=2)", True),
        ("f(a=0, b=1, new=0, *, other=3, c=2, **rest)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f(a, *, c=2)", False),
        ("f(renamed, b=1, *, c=2)", False),
        ("f(a, new=0, b=1, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, b=1, *, c=2, required)", False),
    ],
)
def test_a_signature_may_only_grow(now, is_kept):
    assert (not lost(["call f(a, b=1, *, c=2)"], [f"call {now}"])) == is_kept
