"""Turns the objects that a script logs into plain data, which any process can give to a tracker.

images, figures      images; their masks are the images KEY/masks/NAME, their boxes the table KEY/boxes/NAME
Video, Audio, Html   media
histograms           histograms, or rows of a table if they hold densities
tables, data frames  rows of a table; a column of images or media is stored as KEY/COLUMN
texts, lists         rows of a table
any other type       its file, as an artifact under media/
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import wandb

from ranktrack import Histogram, Tracker
from ranktrack_integrations._run.patching import report, reporting
from ranktrack_integrations._run.wandb import sdk
from ranktrack_integrations._run.wandb.history import NUMBERS, LoggedValues
from ranktrack_integrations._run.wandb.summary import OWN_KEYS, KeyPath, is_media, leaves


class LoggedObject(NamedTuple):
    """Anything logged that is not a number. It can be pickled."""

    kind: Literal["rows", "histogram", "images", "media", "file"]
    name: str
    content: Any
    caption: Any = None

    @property
    def has_files(self) -> bool:
        return self.kind not in ("rows", "histogram")

    def store(self, tracker: Tracker, key: str, step: int) -> None:
        """Logs the object under `key`, which is its name as the run's source spells it."""
        match self.kind:
            case "rows":
                tracker.log_table(key, self.content, step)
            case "histogram":
                tracker.log_histogram(key, self.content, step)
            case "images":
                tracker.log_image(key, self.content, step, caption=self.caption, any_rank=True)
            case "media":
                tracker.log_media(key, self.content, step, caption=self.caption, any_rank=True)
            case "file":
                name = f"media/{self.name}-{step}{''.join(Path(self.content).suffixes)}"
                tracker.log_artifact(self.content, name, any_rank=True)


def of_row(run: Any, data: dict[str, Any], step: int) -> tuple[LoggedValues, list[LoggedObject]]:
    """Returns the values of one call of `wandb.log` as W&B would encode them, and the objects among them.

    The SDK does the encoding, so this raises for whatever W&B would refuse under `python`.
    """
    if NUMBERS.issuperset(map(type, data.values())):  # Most calls have only plain numbers.
        return {(key,): value for key, value in data.items()}, []
    values: LoggedValues = {}
    items: list[LoggedObject] = []
    for path, given in leaves(data):
        if type(given) in NUMBERS:
            values[path] = given
            continue
        value = _as_wandb_object(given)
        first_row = sdk.rows_logged(value)
        encoded = sdk.encode_for_history(run, path[-1], value, step)
        values[path] = encoded
        if is_media(encoded):
            items += _items(path, value, encoded, first_row)
        elif isinstance(encoded, str | list) and path[0] not in OWN_KEYS:
            items.append(LoggedObject("rows", ".".join(path), [{"value": encoded}]))
    return values, items


def of_summary(run: Any, path: KeyPath, given: Any) -> tuple[Any, list[LoggedObject]]:
    """Returns the encoded value and the objects of `run.summary[key] = given`, as `of_row` does for a row."""
    if isinstance(given, dict):
        parts = {str(key): of_summary(run, (*path, str(key)), value) for key, value in given.items()}
        items = [item for _, found in parts.values() for item in found]
        return {key: encoded for key, (encoded, _) in parts.items()}, items
    value = _as_wandb_object(given)
    first_row = sdk.rows_logged(value)
    encoded = sdk.encode_for_summary(run, ".".join(path), value)
    if not is_media(encoded):
        return encoded, []
    return encoded, _items(path, value, encoded, first_row)


def _as_wandb_object(value: Any) -> Any:
    """Wraps a matplotlib figure or a data frame in W&B's type for it.

    W&B itself would turn a figure into a Plotly chart, which no other backend could show.
    """
    module = type(value).__module__
    if module.startswith("matplotlib.") or value is sys.modules.get("matplotlib.pyplot", ...):
        return wandb.Image(value)
    if module.startswith("pandas") and hasattr(value, "columns"):
        return wandb.Table(dataframe=value)
    return value


def _items(path: KeyPath, value: Any, encoded: Any, first_row: int) -> list[LoggedObject]:
    """Returns the objects in a value that W&B has encoded as media. A table's rows start at `first_row`."""
    name = ".".join(path)
    with reporting(f"the value of {name!r}"):
        if isinstance(value, wandb.Table):
            return list(_table(name, value, first_row))
        if isinstance(encoded, dict) and encoded["_type"] == "histogram":
            return [_histogram(name, encoded["values"], encoded["bins"])]
        return list(_objects(name, value))
    return []


def _objects(name: str, value: Any) -> Iterator[LoggedObject]:
    if isinstance(value, list | tuple):
        if all(isinstance(item, wandb.Image) for item in value):
            yield from _images(name, value)
        else:
            for item in value:
                yield from _objects(name, item)
    elif isinstance(value, wandb.Image):
        yield from _images(name, [value])
    elif isinstance(value, wandb.Table):
        yield from _table(name, value, 0)
    elif isinstance(value, wandb.Histogram):
        yield _histogram(name, list(value.histogram), list(value.bins))
    elif isinstance(value, wandb.Video | wandb.Audio | wandb.Html):
        yield LoggedObject("media", name, sdk.file_of(value), sdk.caption_of(value))
    elif type(value).__module__.startswith("plotly."):
        yield from _objects(name, wandb.Html(value.to_html(include_plotlyjs="cdn"), inject=False))
    else:
        file = sdk.file_of(value)
        report(f"a wandb.{type(value).__name__} is not drawn: its file is an artifact under media/")
        yield LoggedObject("file", name, file)


def _images(name: str, images: Sequence[Any]) -> Iterator[LoggedObject]:
    """Yields the images, each mask as an image of class ids, and the boxes as rows.

    Masks and boxes have the number of the image that they belong to.
    """
    yield LoggedObject("images", name, list(map(sdk.file_of, images)), list(map(sdk.caption_of, images)))
    for number, image in enumerate(images):
        for layer, (file, labels) in sdk.masks_of(image).items():
            caption = json.dumps({"image": number, "class_labels": labels})
            yield LoggedObject("images", f"{name}/masks/{layer}", [file], [caption])
        for layer, (boxes, labels) in sdk.boxes_of(image).items():
            rows = [{"image": number, "label": labels.get(box.get("class_id")), **box} for box in boxes]
            rows = [{".".join(path): _cell(value) for path, value in leaves(row)} for row in rows]
            yield LoggedObject("rows", f"{name}/boxes/{layer}", rows)


def _table(name: str, table: Any, first_row: int) -> Iterator[LoggedObject]:
    """Yields a table's rows.

    The images and other files in a column come first, as KEY/COLUMN, in row order.
    """
    rows = [dict(zip(table.columns, row, strict=True)) for row in table.data[first_row:]]
    for column in table.columns:
        files: list[Any] = []
        for row in rows:
            cell = row[column]
            parts = cell if isinstance(cell, list) else [cell]
            if parts and all(isinstance(part, sdk.WBValue) for part in parts):
                row[column] = f"{name}/{column} #{len(files)}"
                files += parts
        if files:
            with reporting(f"the column {column!r} of {name!r}"):
                yield from _objects(f"{name}/{column}", files)
    yield LoggedObject("rows", name, list(map(_cells, rows)))


def _cells(row: dict[Any, Any]) -> dict[str, Any]:
    return {str(column): _cell(value) for column, value in row.items()}


def _cell(value: Any) -> Any:
    """Returns a cell as plain data. An unknown object becomes its text, since W&B takes any object."""
    if value is None or type(value) in NUMBERS or type(value) is str:
        return value
    if isinstance(value, dict):
        return _cells(value)
    if isinstance(value, list | tuple):
        return list(map(_cell, value))
    if hasattr(value, "tolist"):
        return _cell(value.tolist())
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    return str(value)


def _histogram(name: str, counts: Sequence[float], edges: Sequence[float]) -> LoggedObject:
    """Converts W&B's bins. A tracker's histogram has counts, so densities and weights become a table."""
    bins = list(zip(counts, edges, edges[1:], strict=False))
    if not all(float(count).is_integer() and count >= 0 for count in counts):
        return LoggedObject(
            "rows", name, [{"low": low, "high": high, "value": value} for value, low, high in bins]
        )
    integer_counts = tuple(map(int, counts))
    total = sum(count * (low + high) / 2 for count, low, high in bins)
    histogram = Histogram(
        count=sum(integer_counts),
        sum=total,
        min=edges[0],
        max=edges[-1],
        edges=tuple(edges),
        counts=integer_counts,
    )
    return LoggedObject("histogram", name, histogram)
