"""Says who is in the minority, and words what each side has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeVar

from ranktrack._diagnosis.wording import some_ranks
from ranktrack._model.text import printable

T = TypeVar("T")

_MOST_SIDES = 3


def minority(sides: Mapping[T, Sequence[int]], voters: int) -> tuple[int, ...]:
    """Nobody unless over half of the `voters` agree, so that those still to come cannot overturn it."""
    largest = max(sides.values(), key=len)
    if 2 * len(largest) <= voters:
        return ()
    return tuple(sorted(rank for ranks in sides.values() if ranks is not largest for rank in ranks))


def largest_first(sides: Mapping[T, Sequence[int]]) -> list[T]:
    return sorted(sides, key=lambda side: (-len(sides[side]), min(sides[side])))


def who_has_what(sides: Sequence[tuple[str, Sequence[int]]]) -> str:
    """As in "0.1 on ranks 0-2; 0.5 on rank 3"."""
    shown = [f"{one_line(value, 120)} on {some_ranks(ranks)}" for value, ranks in sides[:_MOST_SIDES]]
    if len(sides) > _MOST_SIDES:
        shown.append(f"and {len(sides) - _MOST_SIDES:,} more")
    return "; ".join(shown)


def one_line(text: str, limit: int = 80) -> str:
    text = printable(text).replace("\n", "\\n")
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"
