"""Says who is in the minority, and words what each side has."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ranktrack._diagnosis.wording import Hosts, ranks_on_hosts, some_ranks
from ranktrack._model.records import Finding
from ranktrack._model.text import printable

T = TypeVar("T")

_MOST_SIDES = 3


class Difference(NamedTuple):
    """In one version or param."""

    name: str
    sides: Mapping[str, Sequence[int]]
    """The ranks that have each value."""
    suspects: tuple[int, ...]


def minority(sides: Mapping[T, Sequence[int]], voters: int) -> tuple[int, ...]:
    """Nobody unless over half of the `voters` agree, so that those still to come cannot overturn it."""
    largest = max(sides.values(), key=len)
    if 2 * len(largest) <= voters:
        return ()
    return tuple(sorted(rank for ranks in sides.values() if ranks is not largest for rank in ranks))


def largest_first(sides: Mapping[T, Sequence[int]]) -> list[T]:
    return sorted(sides, key=lambda side: (-len(sides[side]), min(sides[side])))


def where_it_differs(suspects: Sequence[int], hosts: Hosts) -> str:
    return f"on {ranks_on_hosts(suspects, hosts)}" if suspects else "between the ranks"


def who_has_what(sides: Mapping[T, Sequence[int]], label: Callable[[T], str] = str) -> str:
    """As in "0.1 on ranks 0-2; 0.5 on rank 3"."""
    largest = largest_first(sides)[:_MOST_SIDES]
    shown = [f"{one_line(label(side), 120)} on {some_ranks(sides[side])}" for side in largest]
    if len(sides) > _MOST_SIDES:
        shown.append(f"and {len(sides) - _MOST_SIDES:,} more")
    return "; ".join(shown)


def mismatch(key: str, what: str, differences: Sequence[Difference], cure: str, hosts: Hosts) -> Finding:
    """It shows the first difference, and only names the others."""
    (name, sides, suspects), *others = differences
    lines = [f"{what} {one_line(name)} differs {where_it_differs(suspects, hosts)}", who_has_what(sides)]
    if others:
        names = ", ".join(one_line(other.name) for other in others[:4])
        lines.append(f"also different: {names}" + f" and {len(others) - 4:,} more" * (len(others) > 4))
    text = "\n  ".join([*lines, cure])
    return Finding(kind="mismatch", ranks=suspects, key=key, text=text, time=time.time())


def one_line(text: str, limit: int = 80) -> str:
    text = printable(text).replace("\n", "\\n")
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"
