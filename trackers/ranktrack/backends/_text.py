"""Keeps users' text from being read as Markdown, a formula or a mention."""

from __future__ import annotations

import html
import json
import math
import textwrap
from typing import Any


def verbatim(text: str) -> str:
    """For Markdown, in which indented lines are shown as they are."""
    return textwrap.indent(text, "    ", lambda line: True)


def for_slack(text: str) -> str:
    """Services that imitate Slack obey a bare "@channel", so a space of no width follows each "@"."""
    return html.escape(text, quote=False).replace("@", "@\u200b")


def without_nul(text: str) -> str:
    """PostgreSQL refuses any text that has a NUL character, and so do readers of CSV."""
    return text.replace("\0", "\\x00")


def for_csv(cell: Any) -> str:
    """An apostrophe makes a cell text. A text that begins with one gets another, so that no two merge."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@", "'"))
    return "'" * is_formula + without_nul(as_text(cell))


def as_text(value: Any) -> str:
    if value is None:
        return ""
    value = for_json(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def for_json(value: Any) -> Any:
    """A browser cannot parse JSON that has NaN or infinity, so they become text."""
    if isinstance(value, list):
        return [for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
