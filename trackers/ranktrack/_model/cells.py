"""The cells of tables and annotations as they are stored: masked, bounded, and fit for strict JSON."""

from __future__ import annotations

import decimal
import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from ranktrack._model.secret_names import is_piece_of_text, is_secret, may_name_a_piece_of_text
from ranktrack._model.secrets import LABELS, MASK, Masker, assignment, is_pair
from ranktrack._model.text import cut, encodable

MAX_CELL_LENGTH = 1_000_000
"""Characters of a text, or items of a list."""
_LONGEST_WORD = 20
_MAX_DECIMAL_BITS = 100_000  # the time to find decimal digits grows with the square of their number


def stored(name: str, cell: Any, masker: Masker) -> Any:
    """`cell` is made of built-in types. JSON has no NaN or infinity, so they become {"float": "nan"}."""
    if isinstance(cell, dict) or (isinstance(cell, list) and dict in map(type, cell)):
        cell = json.dumps(_masked(name, cell, masker), ensure_ascii=False)
        return encodable(masker.text(cell, MAX_CELL_LENGTH) if len(cell) > MAX_CELL_LENGTH else cell)
    if _is_secret(name, cell):
        return MASK
    if isinstance(cell, str):
        return encodable(masker.text(cell, MAX_CELL_LENGTH))
    if isinstance(cell, list):
        if {int, float}.issuperset(map(type, cell)):
            return list(map(_number, cell))
        return _items(cell, lambda item: stored("", item, masker))
    return _number(cell)


def restored(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of what `stored` does to numbers."""
    return {name: _restored(cell) for name, cell in cells.items()}


def size(cell: Any) -> int:
    """Roughly the bytes that it takes on its way."""
    if isinstance(cell, str):
        return 8 + len(cell) * (1 if cell.isascii() else 3)
    if isinstance(cell, dict):
        return 8 + 16 * len(cell) + sum(map(size, cell.values()))
    if not isinstance(cell, list):
        return 16
    types = set(map(type, cell))
    if types == {str}:
        return 8 * len(cell) + size("".join(cell))
    return 8 + (8 * len(cell) if types <= {int, float, bool} else sum(map(size, cell)))


def integer_text(value: int) -> str:
    """`str` refuses over 4,300 digits."""
    is_huge = value.bit_length() > _MAX_DECIMAL_BITS
    return cut(hex(value), MAX_CELL_LENGTH) if is_huge else str(decimal.Decimal(value))


def _is_secret(name: str, cell: Any) -> bool:
    """In a table, unlike a config, "token" and "pred_token" hold the pieces of a text."""
    if isinstance(cell, str) and may_name_a_piece_of_text(name):
        longest = _LONGEST_WORD if name.lower() == "token" else 8
        if len(cell) < longest or is_piece_of_text(cell):
            return False
    return is_secret(name, cell)


def _items(items: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Masks pairs as params do, except in a tokenized text, where "password" is followed by "Ġis"."""

    def converted(text: str) -> Any:
        assigned = "=" in text and assignment(text)
        return convert(f"{assigned[0]}={MASK}" if assigned and _is_secret(*assigned) else text)

    texts = {text: converted(text) for text in {item for item in items if isinstance(item, str)}}
    found = [texts[item] if isinstance(item, str) else convert(item) for item in items]
    for place, (name, value) in enumerate(itertools.pairwise(items), 1):
        if is_pair("", name, value) and (name.startswith("--") or not is_piece_of_text(value)):
            found[place] = MASK
    return found


def _masked(name: str, value: Any, masker: Masker) -> Any:
    """Within a mapping, such as a chat message."""
    if isinstance(value, dict):
        return {
            masker.text(key): _masked(f"{name}.{_meaning(key, value)}", item, masker)
            for key, item in value.items()
        }
    if _is_secret(name, value):
        return MASK
    if isinstance(value, list):
        return _items(value, lambda item: _masked(name, item, masker))
    if isinstance(value, int):
        return _number(value)
    return masker.text(value, MAX_CELL_LENGTH) if isinstance(value, str) else value


def _meaning(key: str, mapping: Mapping[str, Any]) -> str:
    labels = map(mapping.get, LABELS) if key in ("value", "Value") else ()
    return next((label[-200:] for label in labels if isinstance(label, str)), key)


def _number(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    return integer_text(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value


def _restored(cell: Any) -> Any:
    if isinstance(cell, dict):
        return float(cell["float"])
    return list(map(_restored, cell)) if isinstance(cell, list) else cell
