"""What the folders of `SummaryWriter`s say about which of them are one source, and what to call each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

_PARTS_OUTSIDE = 3
_MONTH_OR_DAY = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
_DIFFERS_BY_ITSELF = "|".join(
    [
        r"(?<=run-)\d{8}_\d{6}-\w+",  # the folder of a W&B run
        r"(?<![^/])tmp\w{8}(?![^/])",
        r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
        r"(?<![a-z\d])(?=[a-f]*\d)[\da-f]{8,}(?![a-z\d])",
        rf"(?:(?:{_MONTH_OR_DAY})[-_ ]*)+\d+(?:[-_:. ]\d\d+)*",
        r"\d\d+(?:[-_:.T ]\d\d+)+",
        r"\d{5,}",
        r"(?<=version_)\d+",
    ]
)
_RANK = re.compile(r"(?:^|[-_./])(?:(?:local|global)[-_]?)?rank[-_]?\d+", re.IGNORECASE)


class Shape(NamedTuple):
    """A folder without what may differ between ranks and attempts."""

    text: str
    """It has "#" for each time, host, version, random id and number."""
    numbers: tuple[str, ...]
    """The plain numbers. Each may be a rank or a version, or else tell two writers apart, as in fold_3."""


def portable(folder: str, cwd: str) -> str:
    """The part of an absolute path that may be stored, and that stays the same when the project moves."""
    path = PurePath(folder)
    if path != PurePath(cwd) and path.is_relative_to(cwd):
        return path.relative_to(cwd).as_posix()
    return "/".join(path.parts[1:][-_PARTS_OUTSIDE:]) or "root"


def shape_of(folder: str, host: str) -> Shape:
    numbers: list[str] = []

    def blank(found: re.Match[str]) -> str:
        if found["number"]:
            numbers.append(found["number"])
        return "#"

    pattern = rf"{_host_pattern(host)}|{_DIFFERS_BY_ITSELF}|(?P<number>\d+)"
    text = re.sub(pattern, blank, _RANK.sub("", folder))
    return Shape(text.strip("/"), tuple(numbers))


def may_continue(new: Shape, earlier: Shape, others: Sequence[Shape]) -> bool:
    """Whether a writer may be the one that an earlier attempt had. `others` are the run's further writers.

    A number counts only where it tells `earlier` from another writer: after fold_0 and fold_1, fold_2 is new.
    """
    shorter, longer = sorted([new.text, earlier.text], key=len)
    if not f"/{longer}".endswith(f"/{shorter}"):  # a launch from another directory may see more of the path
        return False
    telling = set[int]().union(*(_differences(earlier, one) for one in others if one.text == earlier.text))
    return telling.isdisjoint(_differences(earlier, new))


def labels(folders: Sequence[str], hosts: Sequence[str]) -> list[str]:
    """A short name for each folder that tells it from the others, as `train` in runs/train/0."""
    paths = [folder.split("/") for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    parts = [[path[-min(depth, len(path))] for path in paths] for depth in depths]
    for names in parts:
        if _are_distinct([shape_of(name, host).text for name, host in zip(names, hosts, strict=True)]):
            return names
    endings = [["/".join(path[-depth:]) for path in paths] for depth in depths]
    return next(filter(_are_distinct, [*parts, *endings]), list(folders))


def _host_pattern(host: str) -> str:
    """It matches the other hosts of a cluster too, since one rank may choose the folder for all."""
    names = [re.sub(r"\d+", r"\\d+", re.escape(name)) for name in (host, host.partition(".")[0]) if name]
    either = "|".join(names) or "(?!)"
    # In a default folder the host follows the time, and the writer's comment follows it with no gap.
    return rf"(?<=\d\d_)(?:{either})|(?<![A-Za-z\d])(?:{either})(?![a-z])"


def _differences(first: Shape, second: Shape) -> set[int]:
    """Places are counted from the end."""
    pairs = zip(reversed(first.numbers), reversed(second.numbers), strict=False)
    return {place for place, (one, other) in enumerate(pairs) if one != other}


def _are_distinct(names: Sequence[str]) -> bool:
    return len(set(names)) == len(names)
