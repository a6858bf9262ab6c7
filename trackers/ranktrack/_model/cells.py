"""The cells of tables and annotations as they are stored: masked, bounded, and fit for strict JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from ranktrack._model.secret_names import is_secret
from ranktrack._model.secrets import MASK, Masker
from ranktrack._model.text import encodable

MAX_CELL_LENGTH = 1_000_000
"""Characters of a text, or items of a list."""
_LONGEST_WORD = 20


def stored(name: str, cell: Any, masker: Masker) -> Any:
    """`cell` is made of built-in types. JSON has no NaN or infinity, so they become {"float": "nan"}."""
    if isinstance(cell, dict) or (isinstance(cell, list) and any(isinstance(item, dict) for item in cell)):
        cell = json.dumps(_masked(name, cell, masker), ensure_ascii=False)
        return encodable(masker.text(cell, MAX_CELL_LENGTH) if len(cell) > MAX_CELL_LENGTH else cell)
    if _is_secret(name, cell):
        return MASK
    if isinstance(cell, str):
        return encodable(masker.text(cell, MAX_CELL_LENGTH))
    if isinstance(cell, list):
        return [_number(item) if isinstance(item, int | float) else stored("", item, masker) for item in cell]
    return _number(cell)


def restored(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of what `stored` does to numbers."""
    return {name: _restored(cell) for name, cell in cells.items()}


def size(cell: Any) -> int:
    """Roughly the bytes that it takes on its way."""
    if isinstance(cell, str):
        return 8 + len(cell) * (1 if cell.isascii() else 3)
    if isinstance(cell, list) and cell and isinstance(cell[0], int | float):
        return 8 + 8 * len(cell)
    if isinstance(cell, list | dict):
        return 8 + sum(map(size, cell.values() if isinstance(cell, dict) else cell))
    return 16


def _is_secret(name: str, cell: Any) -> bool:
    """In a table, unlike a config, a column named "token" holds the words of a text."""
    if isinstance(cell, str) and len(cell) < _LONGEST_WORD and name.lower() == "token":
        return False
    return is_secret(name, cell)


def _masked(name: str, value: Any, masker: Masker) -> Any:
    """Within a mapping, such as a chat message."""
    if isinstance(value, dict):
        return {masker.text(key): _masked(f"{name}.{key}", item, masker) for key, item in value.items()}
    if _is_secret(name, value):
        return MASK
    if isinstance(value, list):
        return [_masked(name, item, masker) for item in value]
    return masker.text(value, MAX_CELL_LENGTH) if isinstance(value, str) else value


def _number(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value


def _restored(cell: Any) -> Any:
    if isinstance(cell, dict):
        return float(cell["float"])
    return list(map(_restored, cell)) if isinstance(cell, list) else cell
