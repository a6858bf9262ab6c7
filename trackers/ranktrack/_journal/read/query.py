"""Conditions such as `lr<0.01`, and the order of mixed values. Nothing in them is ever evaluated."""

from __future__ import annotations

import difflib
import json
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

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
        wanted = as_number(self.value)
        if self.is_order:
            if wanted is None:
                raise TrackerError(
                    f"{self.name}{self.operator} needs a number, such as 0.01 or 1e-2, not {self.value!r}"
                )
            holds = _ORDERS[self.operator]
            return lambda cell: (found := as_number(cell)) is not None and holds(found, wanted)
        word = _WORDS.get(self.value.lower(), ...)
        items = _items(self.value)

        def equals(cell: Any) -> bool:
            if isinstance(cell, str):
                if cell == self.value or self.is_quoted:
                    return cell == self.value
                if fnmatchcase(cell, self.value) and items is None:
                    return True
                # A config may hold numbers and booleans as text: YAML reads 1e-3 that way.
                return not is_label and (
                    _is_same(as_number(cell), wanted) or _WORDS.get(cell.lower(), 0) is word
                )
            if isinstance(cell, list):
                return cell == items or any(map(equals, cell))
            return cell is word or (cell is not None and _is_same(cell, wanted))

        return (lambda cell: not equals(cell)) if self.operator == "!=" else equals


def parse_condition(text: str) -> Condition:
    match = _FORM.fullmatch(text)
    if not match or not match[1].strip() or match[4].startswith(("<", ">", "=")):
        raise TrackerError(
            f"{text!r} is no condition: write NAME OP VALUE, with =, !=, <, <=, > or >=, as in 'lr<0.01'. "
            "In a shell it needs those quotes"
        )
    name, mark, sign, value = match.groups()
    if mark:
        name = name.replace(mark, "", 1)[:-1]
    quoted = _QUOTED.fullmatch(value)
    if quoted:
        return Condition(name, sign, quoted[2], True)
    if not value:
        raise TrackerError(f'{text!r} has no value: write "" for an empty text, or none for no value')
    if _JOINED.search(value) or (sign in _ORDERS and set(value) & set("<>")):
        raise TrackerError(
            f"{text!r} joins conditions: give each by itself, and a run must meet all. "
            f"If {value!r} is one value, put it in quotes"
        )
    return Condition(name, sign, value, False)


def as_number(cell: Any) -> float | None:
    """Also of a text that spells one. Integers stay exact."""
    if isinstance(cell, str) and _NUMBER.fullmatch(cell):
        try:
            return int(cell) if cell.lstrip("+-").replace("_", "").isdecimal() else float(cell)
        except ValueError:  # stray underscores, or thousands of digits
            return None
    return cell if isinstance(cell, int | float) and not isinstance(cell, bool) else None


def sort_key(cell: Any, descends: bool) -> tuple[int, Any]:
    """For a sort with `reverse=descends`. Either way numbers come first, then the rest, NaN, and None."""
    found = as_number(cell)
    sign = -1 if descends else 1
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


# MERGED from columns: What a name in a search means: a field of the run, a param or a summary value.


FIELDS = (
    *("id", "name", "project", "group", "tags", "parent", "status"),
    *("started", "duration", "world_size", "last_step", "dir"),
)
_ALIASES = {"tag": "tags", "step": "last_step", "ranks": "world_size"}
Section = Literal["fields", "params", "summary"]
_LOGGED: tuple[Section, ...] = ("params", "summary")
RunRow = Mapping[Section, Mapping[str, Any]]


class Column(NamedTuple):
    source: Section
    key: str

    @property
    def full_name(self) -> str:
        return self.key if self.source == "fields" else f"{self.source}.{self.key}"

    def of(self, row: RunRow) -> Any:
        """None if the run lacks it."""
        return row[self.source].get(self.key)


class Columns:
    """The names that any of the rows has. `note` is told how a name with two meanings was read."""

    def __init__(self, rows: Sequence[RunRow], note: Callable[[str], None]) -> None:
        self._rows = rows
        self._note = note
        self._keys = {source: set[str]().union(*(row[source] for row in rows)) for source in _LOGGED}

    def all(self) -> dict[str, Column]:
        fields = [Column("fields", key) for key in FIELDS]
        return {column.full_name: column for column in (*fields, *self._logged())}

    def find(self, name: str, *, for_text: bool = False) -> Column:
        """A field comes before a param, and a param before a summary value."""
        found = self._meanings(name)
        if not found:
            raise TrackerError(self._unknown(name))
        first, *others = found
        if first.source == "params" and others and not for_text and not self._has_numbers(first):
            first, others = others[0], [first]  # as with the param loss="mse" and the metric loss
        if others:
            meant = "the run's own" if first.source == "fields" else first.full_name
            self._note(f"{name!r} is read as {meant}. For the other, write {others[0].full_name}")
        return first

    def split(self, texts: Iterable[str]) -> Iterator[str]:
        """Commas part names, unless a key has them."""
        for text in texts:
            is_one = self._meanings(text) or self._meanings(text.removeprefix("-"))
            yield from [text] if is_one else filter(None, map(str.strip, text.split(",")))

    def chosen(self, texts: Iterable[str]) -> dict[str, Column]:
        """By their headings: a name as it was given, and a shell pattern's matches as briefly as is clear."""
        found: dict[str, Column] = {}
        for name in self.split(texts):
            matches = {} if self._meanings(name) else self._matching(name)
            found |= matches or {name: self.find(name)}
        return found

    def _logged(self) -> list[Column]:
        return [Column(source, key) for source in _LOGGED for key in sorted(self._keys[source])]

    def _meanings(self, name: str) -> list[Column]:
        prefix, _, rest = name.partition(".")
        named = [Column(s, rest) for s in _LOGGED if s == prefix and rest in self._keys[s]]
        if named:
            return named
        found = [Column(source, name) for source in _LOGGED if name in self._keys[source]]
        field = name if name in FIELDS else _ALIASES.get(name)
        return [Column("fields", field), *found] if field else found

    def _matching(self, pattern: str) -> dict[str, Column]:
        return {
            column.key if self._meanings(column.key) == [column] else column.full_name: column
            for column in self._logged()
            if fnmatchcase(column.key, pattern) or fnmatchcase(column.full_name, pattern)
        }

    def _has_numbers(self, column: Column) -> bool:
        return any(as_number(column.of(row)) is not None for row in self._rows)

    def _unknown(self, name: str) -> str:
        problem = f"no run has a param, summary value or field {name!r}"
        key = name.removeprefix("summary.").removesuffix(".best")
        if key in self._keys["summary"]:
            return (
                f"{problem}: a run has it if it called define_metric({key!r}, best='min') or 'max'. "
                f"For the last value, write {key}"
            )
        logged = sorted(set[str]().union(*self._keys.values()))
        known = {key.lower(): key for key in (*FIELDS, *_ALIASES, *logged)}
        word = name.lower()
        ends = [key for key in known if _last_part(key) == _last_part(word)]
        close = dict.fromkeys([*difflib.get_close_matches(word, known), *ends])
        if close:
            return f"{problem}. Did you mean {' or '.join(repr(known[key]) for key in list(close)[:4])}?"
        some = [key for key in logged if not key.startswith("system/")]
        return f"{problem}. There are {', '.join([*FIELDS, *some[:20]])}{', ...' * (len(some) > 20)}"


def _last_part(name: str) -> str:
    return name.replace("/", ".").rpartition(".")[2]
