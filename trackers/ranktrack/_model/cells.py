"""Converts the cells of tables and summaries to the form that is stored: masked, bounded and strict JSON.

| Cell                                            | Stored as                           |
|-------------------------------------------------|-------------------------------------|
| text, a number, a boolean, None, or their list  | itself                              |
| NaN or an infinity, which JSON lacks            | {"float": "nan"}, and so on         |
| an integer beyond 64 bits                       | text                                |
| a mapping, or a list that has one               | JSON text, as for chat messages     |

Secrets are judged as in params, with two differences. Tables often hold the tokens of a text under names such
as "token", so there are exceptions for those. And a cell never teaches the masker a secret.
"""

from __future__ import annotations

import decimal
import itertools
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

from ranktrack._model.secret_names import is_piece_of_text, is_secret, may_name_a_piece_of_text
from ranktrack._model.secrets import (
    LABEL_KEYS,
    MASK,
    MAX_NAME_LENGTH,
    MIN_SECRET_LENGTH,
    MIN_TOKEN_LENGTH,
    VALUE_KEYS,
    Masker,
    assignment,
    is_pair,
)
from ranktrack._model.text import cut, encodable

MAX_CELL_LENGTH = 1_000_000
"""The most characters of a text, beyond which it is cut, and the most items of a list."""
_MAX_DECIMAL_BITS = 100_000  # Larger integers are written in hex, since decimal takes quadratic time.


def stored(name: str, cell: Any, masker: Masker) -> Any:
    """Convert a cell of the column `name`. The cell must be made of built-in types."""
    if isinstance(cell, dict) or (isinstance(cell, list) and dict in map(type, cell)):
        cell = json.dumps(_masked_within_mapping(name, cell, masker), ensure_ascii=False)
        return encodable(masker.text(cell, MAX_CELL_LENGTH) if len(cell) > MAX_CELL_LENGTH else cell)
    if _is_secret(name, cell):
        return MASK
    if isinstance(cell, str):
        return encodable(masker.text(cell, MAX_CELL_LENGTH))
    if isinstance(cell, list):
        if {int, float}.issuperset(map(type, cell)):
            return list(map(_stored_number, cell))
        return _converted_items(cell, lambda item: stored("", item, masker))
    return _stored_number(cell)


def restored(cells: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the stored forms of NaN and the infinities back into floats."""
    return {name: _restored(cell) for name, cell in cells.items()}


def size(cell: Any) -> int:
    """Estimate the bytes that a cell takes on its way, for the limits on what may wait."""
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
    """Write out an integer of any size, which `str` refuses to do beyond 4,300 digits."""
    is_huge = value.bit_length() > _MAX_DECIMAL_BITS
    return cut(hex(value), MAX_CELL_LENGTH) if is_huge else str(decimal.Decimal(value))


def _is_secret(name: str, cell: Any) -> bool:
    """Judge a cell by its name. In a table, unlike a config, "token" and "pred_token" hold pieces of text."""
    if isinstance(cell, str) and may_name_a_piece_of_text(name):
        shortest = MIN_TOKEN_LENGTH if name.lower() == "token" else MIN_SECRET_LENGTH
        if len(cell) < shortest or is_piece_of_text(cell):
            return False
    return is_secret(name, cell)


def _converted_items(items: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Apply `convert` to a list's items, and mask `name=value` and a value that follows a secret's name.

    A tokenized text is left alone, in which "password" may be followed by "Ġis".
    """

    def converted(text: str) -> Any:
        assigned = "=" in text and assignment(text)
        return convert(f"{assigned[0]}={MASK}" if assigned and _is_secret(*assigned) else text)

    # Each distinct text is masked once, since a tokenized text repeats most of them.
    texts = {text: converted(text) for text in {item for item in items if isinstance(item, str)}}
    found = [texts[item] if isinstance(item, str) else convert(item) for item in items]
    for index, (name, value) in enumerate(itertools.pairwise(items), 1):
        if is_pair("", name, value) and (name.startswith("--") or not is_piece_of_text(value)):
            found[index] = MASK
    return found


def _masked_within_mapping(name: str, value: Any, masker: Masker) -> Any:
    """Mask a value within a mapping, such as a chat message. `name` is its dotted path."""
    if isinstance(value, dict):
        return {
            masker.text(key): _masked_within_mapping(f"{name}.{_judged_name(key, value)}", item, masker)
            for key, item in value.items()
        }
    if _is_secret(name, value):
        return MASK
    if isinstance(value, list):
        return _converted_items(value, lambda item: _masked_within_mapping(name, item, masker))
    if isinstance(value, int):
        return _stored_number(value)
    return masker.text(value, MAX_CELL_LENGTH) if isinstance(value, str) else value


def _judged_name(key: str, mapping: Mapping[str, Any]) -> str:
    """Return the name to judge a value by. In {"name": "HF_TOKEN", "value": ...} a neighbour has it."""
    labels = map(mapping.get, LABEL_KEYS) if key in VALUE_KEYS else ()
    return next((label[-MAX_NAME_LENGTH:] for label in labels if isinstance(label, str)), key)


def _stored_number(value: Any) -> Any:
    """Return the stored form of a number, a boolean or None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    return integer_text(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value


def _restored(cell: Any) -> Any:
    if isinstance(cell, dict):
        return float(cell["float"])
    return list(map(_restored, cell)) if isinstance(cell, list) else cell
