"""What each kind of value that W&B takes becomes in a tracker."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from ranktrack import Histogram, Tracker, TrackerError
from ranktrack_integrations._run.reports import report
from ranktrack_integrations._run.wandb import sdk

_NUMBERS = frozenset((float, int, bool))
_OWN_KEYS = frozenset(("_step", "_runtime", "_timestamp"))
_LONGEST_LIST = 32  # of a larger array, W&B makes a histogram


def flatten(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With the names that W&B shows."""
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None and (name := f"{prefix}{key}") not in _OWN_KEYS:
            yield name, value


def split(data: Mapping[str, Any], *, is_held: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The numbers, and the rest."""
    if _NUMBERS.issuperset(map(type, data.values())) and _OWN_KEYS.isdisjoint(data):
        return dict(data), {}
    flat = dict(flatten(data))
    found = {key: _kept(value, is_held=is_held) for key, value in flat.items() if _is_number(value)}
    return found, {key: value for key, value in flat.items() if key not in found}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (_is_array(value) and math.prod(value.shape) == 1)


def _kept(number: Any, *, is_held: bool) -> Any:
    """The script may change a tensor while its row waits. A GPU's is copied there, so as not to wait."""
    if getattr(number, "is_cuda", False) or type(number).__name__ == "DTensor":
        return number.detach().clone() if is_held else number.detach()
    return number.item() if _is_array(number) else number


def is_plain(value: Any) -> bool:
    """Whether it can stand in the summary."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if _is_array(value):
        return math.prod(value.shape) <= _LONGEST_LIST
    return not (isinstance(value, sdk.WBValue | sdk.CustomChart) or _is_figure(value) or _is_frame(value))


def log_plain(tracker: Tracker, key: str, value: Any, step: int) -> None:
    _log_rows(tracker, key, [{"value": value}], step)


def log(tracker: Tracker, key: str, value: Any, step: int) -> None:
    """Any value but a number."""
    if is_plain(value):
        log_plain(tracker, key, value, step)
    elif isinstance(value, list | tuple):
        if all(isinstance(item, wandb.Image) for item in value):
            _log_images(tracker, key, value, step)
        else:
            for item in value:
                log(tracker, key, item, step)
    elif isinstance(value, wandb.Image):
        _log_images(tracker, key, [value], step)
    elif isinstance(value, wandb.Table):
        _log_table(tracker, key, value, step)
    elif isinstance(value, wandb.Histogram):
        tracker.log_histogram(key, _counted(value.histogram, value.bins), step)
    elif isinstance(value, wandb.Video | wandb.Audio | wandb.Html):
        tracker.log_media(key, sdk.file_of(value), step, caption=sdk.caption_of(value), any_rank=True)
    elif isinstance(value, sdk.CustomChart):
        report("wandb.plot's charts are not drawn: each one's data is in the table KEY_table")
        _log_table(tracker, f"{key}_table", value.table, step)
    elif _is_array(value):
        tracker.log_histogram(key, value, step)
    elif _is_frame(value):
        _log_table(tracker, key, wandb.Table(dataframe=value, allow_mixed_types=True), step)
    elif type(value).__module__.startswith("plotly."):
        log(tracker, key, wandb.Html(value.to_html(include_plotlyjs="cdn"), inject=False), step)
    elif _is_figure(value):
        figure = value.gcf() if hasattr(value, "gcf") else getattr(value, "figure", None) or value
        tracker.log_image(key, figure, step, any_rank=True)
    else:
        file = Path(sdk.file_of(value))
        report(f"a wandb.{type(value).__name__} is not drawn: its file is an artifact under media/")
        tracker.log_artifact(file, f"media/{key}-{step}{''.join(file.suffixes)}", any_rank=True)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, str | bytes)


def _is_frame(value: Any) -> bool:
    return type(value).__module__.startswith("pandas") and hasattr(value, "columns")


def _is_figure(value: Any) -> bool:
    is_pyplot = value is sys.modules.get("matplotlib.pyplot", ...)
    return is_pyplot or type(value).__module__.startswith(("matplotlib.", "plotly."))


def _log_images(tracker: Tracker, key: str, images: Sequence[Any], step: int) -> None:
    if any(map(sdk.has_overlays, images)):
        report("the masks and boxes of a wandb.Image are not carried over, only its picture")
    files, captions = list(map(sdk.file_of, images)), list(map(sdk.caption_of, images))
    tracker.log_image(key, files, step, caption=captions, any_rank=True)


def _log_table(tracker: Tracker, key: str, table: Any, step: int) -> None:
    """The pictures and other files in a column are logged as KEY/COLUMN, in the order of the rows."""
    first = getattr(table, "ranktrack_rows", 0) if getattr(table, "log_mode", None) == "INCREMENTAL" else 0
    rows = [dict(zip(table.columns, row, strict=True)) for row in table.data[first:]]
    table.ranktrack_rows = len(table.data)
    for column in table.columns:
        files: list[Any] = []
        for row in rows:
            cell = row[column]
            items = cell if isinstance(cell, list) else [cell]
            if items and all(isinstance(item, sdk.WBValue) for item in items):
                row[column] = f"{key}/{column} #{len(files)}"
                files += items
        if files:
            log(tracker, f"{key}/{column}", files, step)
    _log_rows(tracker, key, rows, step)


def _log_rows(tracker: Tracker, key: str, rows: list[dict[Any, Any]], step: int) -> None:
    try:
        tracker.log_table(key, rows, step)
    except TrackerError:  # W&B takes any object, as its text
        texts = [
            {name: cell if _is_number(cell) else str(cell) for name, cell in row.items()} for row in rows
        ]
        tracker.log_table(key, texts, step)


def _counted(counts: Any, edges: Any) -> Histogram:
    if not all(float(count).is_integer() for count in counts):
        raise TrackerError("its bins hold densities or weights, and not counts")
    total = sum(count * (low + high) / 2 for count, low, high in zip(counts, edges, edges[1:], strict=False))
    whole = tuple(map(int, counts))
    return Histogram(
        count=sum(whole), sum=total, min=edges[0], max=edges[-1], edges=tuple(edges), counts=whole
    )
