"""Keeps users' text from being read as Markdown, a formula or a mention."""

from __future__ import annotations

import html
import json
import math
import textwrap
from typing import Any


def verbatim(text: str) -> str:
    """Returns Markdown that shows the text as it is, by indenting every line."""
    return textwrap.indent(text, "    ", lambda line: True)


def for_slack(text: str) -> str:
    """Escapes Slack's markup and mentions.

    Services that imitate Slack obey a bare "@channel", so a space of no width follows each "@".
    """
    return html.escape(text, quote=False).replace("@", "@\u200b")


def without_nul(text: str) -> str:
    """Spells out NUL characters, which PostgreSQL and readers of CSV refuse."""
    return text.replace("\0", "\\x00")


def for_csv(cell: Any) -> str:
    """Returns a cell as text that a spreadsheet does not run as a formula.

    A leading apostrophe does that. A text that begins with one gets another, so that no two texts merge.
    """
    text = without_nul(as_text(cell))
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@", "'"))
    return f"'{text}" if is_formula else text


def as_text(value: Any) -> str:
    """Returns a string as it is, None as an empty string, and any other value as JSON."""
    if value is None:
        return ""
    value = for_json(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def for_json(value: Any) -> Any:
    """Turns NaN and infinity into text, since a browser cannot parse JSON that has them."""
    if isinstance(value, list):
        return [for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
