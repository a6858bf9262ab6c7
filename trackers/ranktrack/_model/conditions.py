"""Conditions such as `lr<0.01`, and the order of mixed values. Nothing in them is ever evaluated."""

from __future__ import annotations

import json
import math
import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ranktrack._model.records import TrackerError

_FORM = re.compile(r"""\s*((?:\w+\.)?(["'`]).+?\2|[^<>=]+?)\s*(<=|>=|==|!=|<|>|=)\s*(.*?)\s*""", re.DOTALL)
_QUOTED = re.compile(r"""(["'`])((?:(?!\1).)*)\1""", re.DOTALL)
_JOINED = re.compile(r"(\s(and|or)\s|&|\|).*[<>=]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?((\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
_ORDERS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


class Condition(NamedTuple):
    name: str
    operator: str
    value: str
    is_quoted: bool

    @property
    def is_order(self) -> bool:
        return self.operator in _ORDERS

    def test(self, *, is_label: bool = False) -> Callable[[Any], bool]:
        """Whether a cell meets it. A missing one is None. A label, such as a run's name, is no number."""
        wanted = number(self.value)
        if self.is_order:
            if wanted is None:
                raise TrackerError(
                    f"{self.name}{self.operator} needs a number, such as 0.01 or 1e-2, not {self.value!r}"
                )
            holds = _ORDERS[self.operator]
            return lambda cell: (found := number(cell)) is not None and holds(found, wanted)
        word, items = _WORDS.get(self.value.lower(), ...), _items(self.value)

        def equals(cell: Any) -> bool:
            if isinstance(cell, str):
                if cell == self.value or self.is_quoted:
                    return cell == self.value
                if fnmatchcase(cell, self.value) and items is None:
                    return True
                # A config may hold numbers and booleans as text: YAML reads 1e-3 that way.
                return not is_label and (
                    _is_same(number(cell), wanted) or _WORDS.get(cell.lower(), 0) is word
                )
            if isinstance(cell, list):
                return cell == items or any(map(equals, cell))
            return cell is word or (cell is not None and _is_same(cell, wanted))

        return (lambda cell: not equals(cell)) if self.operator == "!=" else equals


def parse(text: str) -> Condition:
    if not (match := _FORM.fullmatch(text)) or not match[1].strip() or match[4].startswith(("<", ">", "=")):
        raise TrackerError(
            f"{text!r} is no condition: write NAME OP VALUE, with =, !=, <, <=, > or >=, as in 'lr<0.01'. "
            "In a shell it needs those quotes"
        )
    name, mark, sign, value = match.groups()
    if mark:
        name = name.replace(mark, "", 1)[:-1]
    if quoted := _QUOTED.fullmatch(value):
        return Condition(name, sign, quoted[2], True)
    if not value:
        raise TrackerError(f'{text!r} has no value: write "" for an empty text, or none for no value')
    if _JOINED.search(value) or (sign in _ORDERS and set(value) & set("<>")):
        raise TrackerError(
            f"{text!r} joins conditions: give each by itself, and a run must meet all. "
            f"If {value!r} is one value, put it in quotes"
        )
    return Condition(name, sign, value, False)


def number(cell: Any) -> float | None:
    """Also of a text that spells one. Integers stay exact."""
    if isinstance(cell, str) and _NUMBER.fullmatch(cell):
        try:
            return int(cell) if cell.lstrip("+-").replace("_", "").isdecimal() else float(cell)
        except ValueError:  # stray underscores, or thousands of digits
            return None
    return cell if isinstance(cell, int | float) and not isinstance(cell, bool) else None


def sort_key(cell: Any, descends: bool) -> tuple[int, Any]:
    """For a sort with `reverse=descends`. Either way numbers come first, then the rest, NaN, and None."""
    found, sign = number(cell), -1 if descends else 1
    if found is not None:
        return (0, found) if found == found else (2 * sign, 0)
    if cell is None:
        return 3 * sign, 0
    # Digits count as numbers, so that trial-9 comes before trial-10.
    return sign, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(cell))


def _is_same(found: float | None, wanted: float | None) -> bool:
    if found is None or wanted is None:
        return False
    return found == wanted or all(isinstance(each, float) and math.isnan(each) for each in (found, wanted))


def _items(value: str) -> list[Any] | None:
    """Of a list or tuple as JSON or Python prints it."""
    if value[:1] + value[-1:] not in ("[]", "()"):
        return None
    try:
        found: list[Any] = json.loads("[" + value[1:-1].rstrip(", ").replace("'", '"') + "]")
    except (ValueError, RecursionError):
        return None
    return found
