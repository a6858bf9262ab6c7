"""Defines the small language of `ranktrack ls` and `search_runs`. It does no I/O, and evaluates no code.

A search sees each run as a `RunRow`. `Columns` decides which of its cells a name such as "lr" means. A
`Condition`, such as "lr<0.01", tests a cell, and `sort_key` orders cells of mixed types.
"""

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

Section = Literal["fields", "params", "summary"]
RunRow = Mapping[Section, Mapping[str, Any]]
"""One run's own fields, its params and its summary values, each by name."""

FIELDS = (
    *("id", "name", "project", "group", "tags", "parent", "status"),
    *("started", "duration", "world_size", "last_step", "dir"),
)
_ALIASES = {"tag": "tags", "step": "last_step", "ranks": "world_size"}
_LOGGED_SECTIONS: tuple[Section, ...] = ("params", "summary")

# The error for an unknown name stays short, with at most this many suggestions, or else examples.
_MOST_SUGGESTIONS = 4
_MOST_EXAMPLES = 20


class Column(NamedTuple):
    """One cell of every `RunRow`."""

    source: Section
    key: str

    @property
    def full_name(self) -> str:
        return self.key if self.source == "fields" else f"{self.source}.{self.key}"

    def of(self, row: RunRow) -> Any:
        """Returns the run's cell, or None if the run lacks it."""
        return row[self.source].get(self.key)


class Columns:
    """Finds columns by name, among those that any of the rows has."""

    def __init__(self, rows: Sequence[RunRow], note: Callable[[str], None]) -> None:
        """`note` gets a message whenever a name has two meanings."""
        self._rows = rows
        self._note = note
        self._keys: dict[Section, set[str]] = {section: set() for section in _LOGGED_SECTIONS}
        for section, keys in self._keys.items():
            keys.update(*(row[section] for row in rows))

    def all(self) -> dict[str, Column]:
        """Returns all columns by their full names."""
        fields = [Column("fields", key) for key in FIELDS]
        return {column.full_name: column for column in (*fields, *self._logged())}

    def find(self, name: str, *, for_text: bool = False) -> Column:
        """Returns the column that a name means: a field, or else a param, or else a summary value.

        A param without numbers gives way to a summary value, as loss="mse" does to the metric loss, unless
        the column is wanted `for_text`.
        """
        meanings = self._meanings(name)
        if not meanings:
            raise TrackerError(self._unknown(name))
        if len(meanings) == 1:
            return meanings[0]
        if meanings[0].source == "params" and not for_text and not self._has_numbers(meanings[0]):
            meanings.reverse()
        chosen, other = meanings[:2]
        meant = "the run's own" if chosen.source == "fields" else chosen.full_name
        self._note(f"{name!r} is read as {meant}. For the other, write {other.full_name}")
        return chosen

    def split(self, texts: Iterable[str]) -> Iterator[str]:
        """Splits lists of names at their commas, unless the whole text is a name."""
        for text in texts:
            if self._meanings(text) or self._meanings(text.removeprefix("-")):
                yield text
            else:
                yield from filter(None, map(str.strip, text.split(",")))

    def chosen(self, texts: Iterable[str]) -> dict[str, Column]:
        """Returns the columns for some names and shell patterns, by their headings."""
        found: dict[str, Column] = {}
        for name in self.split(texts):
            matches = {} if self._meanings(name) else self._matching(name)
            found |= matches or {name: self.find(name)}
        return found

    def _logged(self) -> list[Column]:
        return [Column(section, key) for section in _LOGGED_SECTIONS for key in sorted(self._keys[section])]

    def _meanings(self, name: str) -> list[Column]:
        """Returns all columns that a name can mean. A full name, such as "params.lr", means only one."""
        prefix, _, rest = name.partition(".")
        for section in _LOGGED_SECTIONS:
            if section == prefix and rest in self._keys[section]:
                return [Column(section, rest)]
        found = [Column(section, name) for section in _LOGGED_SECTIONS if name in self._keys[section]]
        field = name if name in FIELDS else _ALIASES.get(name)
        return [Column("fields", field), *found] if field else found

    def _matching(self, pattern: str) -> dict[str, Column]:
        """Returns a shell pattern's matches, each under its key or, if that is ambiguous, its full name."""
        found = {}
        for column in self._logged():
            if fnmatchcase(column.key, pattern) or fnmatchcase(column.full_name, pattern):
                is_unique = self._meanings(column.key) == [column]
                found[column.key if is_unique else column.full_name] = column
        return found

    def _has_numbers(self, column: Column) -> bool:
        return any(as_number(column.of(row)) is not None for row in self._rows)

    def _unknown(self, name: str) -> str:
        """Returns the error message for a name that no run has."""
        problem = f"no run has a param, summary value or field {name!r}"
        metric = name.removeprefix("summary.").removesuffix(".best")
        if metric in self._keys["summary"]:
            return (
                f"{problem}: its name does not tell which way is better, so a run has it only if it called "
                f"define_metric({metric!r}, best='min') or 'max'. For the last value, write {metric}"
            )

        logged = sorted(self._keys["params"] | self._keys["summary"])
        by_lower_case = {key.lower(): key for key in (*FIELDS, *_ALIASES, *logged)}
        close = difflib.get_close_matches(name.lower(), by_lower_case)
        close += [key for key in by_lower_case if _last_part(key) == _last_part(name.lower())]
        if close:
            suggestions = [repr(by_lower_case[key]) for key in dict.fromkeys(close)]
            return f"{problem}. Did you mean {' or '.join(suggestions[:_MOST_SUGGESTIONS])}?"

        examples = [key for key in logged if not key.startswith("system/")]
        if len(examples) > _MOST_EXAMPLES:
            examples[_MOST_EXAMPLES:] = ["..."]
        return f"{problem}. There are {', '.join([*FIELDS, *examples])}"


def _last_part(name: str) -> str:
    return name.replace("/", ".").rpartition(".")[2]


_CONDITION = re.compile(
    r"""
    \s* (?P<name> (?:\w+\.)? (?P<quote>["'`]) .+? (?P=quote) | [^<>=]+? )
    \s* (?P<operator> <= | >= | == | != | < | > | = )
    \s* (?P<value> .*? ) \s*
    """,
    re.DOTALL | re.VERBOSE,
)
_QUOTED = re.compile(r"""(["'`])((?:(?!\1).)*)\1""", re.DOTALL)
_SECOND_CONDITION = re.compile(r"(\s(and|or)\s|&|\|).*[<>=]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?((\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
_ORDERS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_KEYWORDS = {"true": True, "false": False, "none": None, "null": None}
_NO_KEYWORD = object()
_PADDED_DIGITS = 20
"""For sorting, numbers in a text are padded to this length, which is that of any 64-bit integer."""


class Condition(NamedTuple):
    """A parsed "NAME OP VALUE". A value that was in quotes matches only that exact text."""

    name: str
    operator: str
    value: str
    is_quoted: bool

    @property
    def is_order(self) -> bool:
        return self.operator in _ORDERS

    def test(self, *, is_label: bool = False) -> Callable[[Any], bool]:
        """Returns a function that says whether a cell meets the condition. A missing cell is None.

        A label, such as a run's name, equals only text, even if it spells a number.
        """
        if self.is_order:
            return self._order_test()
        equals = self._equality_test(is_label)
        if self.operator == "!=":
            return lambda cell: not equals(cell)
        return equals

    def _order_test(self) -> Callable[[Any], bool]:
        wanted = as_number(self.value)
        if wanted is None:
            raise TrackerError(
                f"{self.name}{self.operator} needs a number, such as 0.01 or 1e-2, not {self.value!r}"
            )
        compare = _ORDERS[self.operator]

        def holds(cell: Any) -> bool:
            found = as_number(cell)
            return found is not None and compare(found, wanted)

        return holds

    def _equality_test(self, is_label: bool) -> Callable[[Any], bool]:
        # The value may be meant as a number, a keyword, a list, a text or a shell pattern. The cell decides.
        number = as_number(self.value)
        keyword = _KEYWORDS.get(self.value.lower(), _NO_KEYWORD)
        items = _as_list(self.value)

        def equals_text(cell: str) -> bool:
            if cell == self.value:
                return True
            if self.is_quoted:
                return False
            if items is None and fnmatchcase(cell, self.value):
                return True
            if is_label:
                return False
            # A config may hold numbers and booleans as text. YAML reads 1e-3 that way.
            if cell.lower() in _KEYWORDS:
                return _KEYWORDS[cell.lower()] is keyword
            return _is_same(as_number(cell), number)

        def equals(cell: Any) -> bool:
            if isinstance(cell, str):
                return equals_text(cell)
            if isinstance(cell, list):
                return cell == items or any(map(equals, cell))
            return cell is keyword or _is_same(cell, number)

        return equals


def parse_condition(text: str) -> Condition:
    """Parses "NAME OP VALUE". Raises `TrackerError`, with advice, for anything else."""
    match = _CONDITION.fullmatch(text)
    if not match or not match["name"].strip() or match["value"].startswith(("<", ">", "=")):
        raise TrackerError(
            f"{text!r} is no condition: write NAME OP VALUE, with =, !=, <, <=, > or >=, as in 'lr<0.01'. "
            "In a shell it needs those quotes"
        )
    name, quote, sign, value = match.groups()
    if quote:
        name = name.replace(quote, "", 1).removesuffix(quote)
    quoted = _QUOTED.fullmatch(value)
    if quoted:
        return Condition(name, sign, quoted[2], is_quoted=True)
    if not value:
        raise TrackerError(f'{text!r} has no value: write "" for an empty text, or none for no value')
    if _SECOND_CONDITION.search(value) or (sign in _ORDERS and set(value) & set("<>")):
        raise TrackerError(
            f"{text!r} joins conditions: give each by itself, and a run must meet all. "
            f"If {value!r} is one value, put it in quotes"
        )
    return Condition(name, sign, value, is_quoted=False)


def as_number(cell: Any) -> float | None:
    """Returns the number that a cell is or spells, or else None. Integers stay exact."""
    if isinstance(cell, str) and _NUMBER.fullmatch(cell):
        is_integer = cell.lstrip("+-").replace("_", "").isdecimal()
        try:
            return int(cell) if is_integer else float(cell)
        except ValueError:  # The text has stray underscores, or thousands of digits.
            return None
    return cell if isinstance(cell, int | float) and not isinstance(cell, bool) else None


def sort_key(cell: Any, descends: bool) -> tuple[int, Any]:
    """Returns the key for a sort with `reverse=descends`.

    In either direction numbers come first, then other values, then NaN, and then None.
    """
    direction = -1 if descends else 1
    number = as_number(cell)
    if cell is None:
        return 3 * direction, 0
    if _is_nan(number):
        return 2 * direction, 0
    if number is None:
        # The padding puts trial-9 before trial-10.
        return direction, re.sub(r"\d+", lambda digits: digits[0].zfill(_PADDED_DIGITS), str(cell))
    return 0, number


def _is_same(found: float | None, wanted: float | None) -> bool:
    """Compares two numbers, and takes NaN to equal itself."""
    if found is None or wanted is None:
        return False
    return found == wanted or (_is_nan(found) and _is_nan(wanted))


def _is_nan(number: object) -> bool:
    return isinstance(number, float) and math.isnan(number)


def _as_list(value: str) -> list[Any] | None:
    """Returns the items of a list or tuple as JSON or Python prints it, or None for any other text."""
    if value[:1] + value[-1:] not in ("[]", "()"):
        return None
    inside = value[1:-1].rstrip(", ").replace("'", '"')
    try:
        found: list[Any] = json.loads(f"[{inside}]")
    except (ValueError, RecursionError):
        return None
    return found
