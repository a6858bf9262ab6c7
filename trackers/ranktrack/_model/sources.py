"""The sources of a run's keys: the tracker, W&B, and each TensorBoard `SummaryWriter`, or *writer*.

A key says which source logged it, so that the values of two sources are never averaged. A tap's keys begin
with the id of its source, as in "<1>/loss", from the call to the journal. What follows the id is the *tag*.
Only readers and backends see names, which `_coordinator/writer/keys.py` gives. An id has no letters, so a
rule that judges a key by its words sees only the script's.

ranktrack's own series are stored as "system/NAME" and "time/NAME", with no id. The tracker's keys have none
either, except in the journal if they begin with one of these prefixes. On the way to rank 0 it is the other
way round: the tracker's keys travel as they are, and the phases have an id.

The second half of the module is about writers' folders, which are all that identifies a writer. They tell
which writer continues one of an earlier attempt, and what to call each.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

TRACKER = "<0>/"
WANDB = "<1>/"
PHASES = "<2>/"
COUNTED = "<3>/"
"""On its way to rank 0, a W&B histogram that the script gave no step has this id in place of `WANDB`."""
OWN_PREFIXES = "system/", "time/"
"""The beginnings of ranktrack's own series."""

_ID = re.compile(r"<\d+>/")
_FIRST_WRITER_ID = 10
"""Lower numbers are kept for the sources that a run has only one of."""

_PARTS_OUTSIDE = 3
"""Of a folder outside the working directory, only this many last parts are stored."""
_MONTH_OR_DAY = "Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
_DIFFERS_BY_ITSELF = "|".join(
    [
        r"(?<=run-)\d{8}_\d{6}-\w+",  # the folder of a W&B run
        r"(?<![^/])tmp\w{8}(?![^/])",  # a temporary folder
        r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",  # a UUID
        r"(?<![a-z\d])(?=[a-f]*\d)[\da-f]{8,}(?![a-z\d])",  # a hash
        rf"(?:(?:{_MONTH_OR_DAY})[-_ ]*)+\d+(?:[-_:. ]\d\d+)*",  # a date in words
        r"\d\d+(?:[-_:.T ]\d\d+)+",  # a date or a time in digits
        r"\d{5,}",  # a Unix time, or the id of a job or process
        r"(?<=version_)\d+",  # Lightning's version
    ]
)
"""It matches the parts of a folder's name that change at each start of the same script."""
_RANK = re.compile(r"(?:^|[-_./])(?:(?:local|global)[-_]?)?rank[-_]?\d+", re.IGNORECASE)


def writer_id(number: int) -> str:
    """Returns the id of the writer with this number, counted from 0."""
    return f"<{number + _FIRST_WRITER_ID}>/"


def source_of(key: str) -> str:
    """Returns the id that the key begins with, or "" if it has none."""
    found = _ID.match(key)
    return found[0] if found else ""


def is_of_writer(key: str) -> bool:
    return source_of(key) not in ("", TRACKER, WANDB, PHASES, COUNTED)


def tag_of(key: str) -> str:
    """Returns the key without its id, which is what the script called it."""
    return key[len(source_of(key)) :] if key.startswith("<") else key


def without_sources(text: str) -> str:
    """Removes the ids from the keys that a message for the user quotes."""
    return _ID.sub("", text)


def is_own(stored: str) -> bool:
    """Returns whether a stored metric is a system metric or a phase."""
    return stored.startswith(OWN_PREFIXES)


def stored_key(sent: str) -> str:
    """Returns what the journal calls a metric that a rank has sent."""
    return TRACKER + sent if sent.startswith(OWN_PREFIXES) else sent.removeprefix(PHASES)


def sent_key(stored: str) -> str:
    """Returns the key under which a rank sends a stored metric. It is the inverse of `stored_key`."""
    return PHASES + stored if is_own(stored) else stored.removeprefix(TRACKER)


class FolderShape(NamedTuple):
    """A folder without what may differ between ranks and attempts."""

    text: str
    """It has "#" for each time, host, version, random id and number."""
    numbers: tuple[str, ...]
    """The plain numbers. Each may be a rank or a version, or else tell two writers apart, as in fold_3."""


def portable_folder(folder: str, cwd: str) -> str:
    """Returns the part of an absolute path that may be stored, and that stays when the project moves."""
    path = PurePath(folder)
    if path != PurePath(cwd) and path.is_relative_to(cwd):
        return path.relative_to(cwd).as_posix()
    return "/".join(path.parts[1:][-_PARTS_OUTSIDE:]) or "root"


def folder_shape(folder: str, host: str) -> FolderShape:
    """Returns the shape of a writer's folder. `host` is where the writer ran, which may be in the name."""
    numbers: list[str] = []

    def blank(found: re.Match[str]) -> str:
        if found["number"]:
            numbers.append(found["number"])
        return "#"

    pattern = rf"{_host_pattern(host)}|{_DIFFERS_BY_ITSELF}|(?P<number>\d+)"
    text = re.sub(pattern, blank, _RANK.sub("", folder))
    return FolderShape(text.strip("/"), tuple(numbers))


def may_continue_writer(new: FolderShape, earlier: FolderShape, others: Sequence[FolderShape]) -> bool:
    """Returns whether a new writer may be an earlier attempt's. `others` are all of the run's writers.

    A number counts only where it tells `earlier` from another writer: after fold_0 and fold_1, fold_2 is new.
    """
    shorter, longer = sorted([new.text, earlier.text], key=len)
    if not f"/{longer}".endswith(f"/{shorter}"):  # A launch from elsewhere may see more of the path.
        return False
    telling = set[int]().union(*(_differences(earlier, one) for one in others if one.text == earlier.text))
    return telling.isdisjoint(_differences(earlier, new))


def folder_labels(folders: Sequence[str], hosts: Sequence[str]) -> list[str]:
    """Returns a short name for each folder that tells it from the others, as `train` in runs/train/0."""
    paths = [folder.split("/") for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    parts = [[path[-min(depth, len(path))] for path in paths] for depth in depths]
    # The best label is one part of the path that differs by more than times, hosts and numbers.
    for names in parts:
        if _are_distinct([folder_shape(name, host).text for name, host in zip(names, hosts, strict=True)]):
            return names
    endings = [["/".join(path[-depth:]) for path in paths] for depth in depths]
    return next(filter(_are_distinct, [*parts, *endings]), list(folders))


def _host_pattern(host: str) -> str:
    """Returns a pattern for this host and its cluster's others, since one rank may name all folders."""
    names = [re.sub(r"\d+", r"\\d+", re.escape(name)) for name in (host, host.partition(".")[0]) if name]
    either = "|".join(names) or "(?!)"
    # In a default folder the host follows the time, and the writer's comment follows it with no gap.
    return rf"(?<=\d\d_)(?:{either})|(?<![A-Za-z\d])(?:{either})(?![a-z])"


def _differences(first: FolderShape, second: FolderShape) -> set[int]:
    """Returns the indexes, counted from the end, at which the two shapes' numbers differ."""
    pairs = zip(reversed(first.numbers), reversed(second.numbers), strict=False)
    return {index for index, (one, other) in enumerate(pairs) if one != other}


def _are_distinct(names: Sequence[str]) -> bool:
    return len(set(names)) == len(names)
