"""How a key says which source logged it, so that the values of two sources are never averaged.

A tap's keys begin with the id of its source, as in "<1>/loss", from the call to the journal. Only readers and
backends see names. An id has no letters, so a rule that judges a key by its words sees only the script's.

ranktrack's own series are stored as "system/NAME" and "time/NAME", as in every format. So it is the tracker's
keys with these prefixes that get an id in the journal. On their way to rank 0, the phases have one instead.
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

_ID = re.compile(r"<\d+>/")


def writer_id(number: int) -> str:
    return f"<{number + 10}>/"


def source_of(key: str) -> str:
    """The id that the key begins with, or "" if it has none."""
    found = _ID.match(key)
    return found[0] if found else ""


def is_of_writer(key: str) -> bool:
    return source_of(key) not in ("", TRACKER, WANDB, PHASES, COUNTED)


def tag_of(key: str) -> str:
    """What the script called it."""
    return key[len(source_of(key)) :] if key.startswith("<") else key


def without_sources(text: str) -> str:
    """For a message that quotes keys."""
    return _ID.sub("", text)


def is_own(stored: str) -> bool:
    """Whether a stored metric is a system metric or a phase."""
    return stored.startswith(OWN_PREFIXES)


def stored_key(sent: str) -> str:
    """What the journal calls a metric that a rank has sent."""
    return TRACKER + sent if sent.startswith(OWN_PREFIXES) else sent.removeprefix(PHASES)


def sent_key(stored: str) -> str:
    """The inverse of `stored_key`."""
    return PHASES + stored if is_own(stored) else stored.removeprefix(TRACKER)


# MERGED from writer_folders: What the folders of `SummaryWriter`s say about which of them are one source,
# and what to call each.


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


class FolderShape(NamedTuple):
    """A folder without what may differ between ranks and attempts."""

    text: str
    """It has "#" for each time, host, version, random id and number."""
    numbers: tuple[str, ...]
    """The plain numbers. Each may be a rank or a version, or else tell two writers apart, as in fold_3."""


def portable_folder(folder: str, cwd: str) -> str:
    """The part of an absolute path that may be stored, and that stays the same when the project moves."""
    path = PurePath(folder)
    if path != PurePath(cwd) and path.is_relative_to(cwd):
        return path.relative_to(cwd).as_posix()
    return "/".join(path.parts[1:][-_PARTS_OUTSIDE:]) or "root"


def folder_shape(folder: str, host: str) -> FolderShape:
    numbers: list[str] = []

    def blank(found: re.Match[str]) -> str:
        if found["number"]:
            numbers.append(found["number"])
        return "#"

    pattern = rf"{_host_pattern(host)}|{_DIFFERS_BY_ITSELF}|(?P<number>\d+)"
    text = re.sub(pattern, blank, _RANK.sub("", folder))
    return FolderShape(text.strip("/"), tuple(numbers))


def may_continue_writer(new: FolderShape, earlier: FolderShape, others: Sequence[FolderShape]) -> bool:
    """Whether a writer may be the one that an earlier attempt had. `others` are the run's further writers.

    A number counts only where it tells `earlier` from another writer: after fold_0 and fold_1, fold_2 is new.
    """
    shorter, longer = sorted([new.text, earlier.text], key=len)
    if not f"/{longer}".endswith(f"/{shorter}"):  # a launch from another directory may see more of the path
        return False
    telling = set[int]().union(*(_differences(earlier, one) for one in others if one.text == earlier.text))
    return telling.isdisjoint(_differences(earlier, new))


def folder_labels(folders: Sequence[str], hosts: Sequence[str]) -> list[str]:
    """A short name for each folder that tells it from the others, as `train` in runs/train/0."""
    paths = [folder.split("/") for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    parts = [[path[-min(depth, len(path))] for path in paths] for depth in depths]
    for names in parts:
        if _are_distinct([folder_shape(name, host).text for name, host in zip(names, hosts, strict=True)]):
            return names
    endings = [["/".join(path[-depth:]) for path in paths] for depth in depths]
    return next(filter(_are_distinct, [*parts, *endings]), list(folders))


def _host_pattern(host: str) -> str:
    """It matches the other hosts of a cluster too, since one rank may choose the folder for all."""
    names = [re.sub(r"\d+", r"\\d+", re.escape(name)) for name in (host, host.partition(".")[0]) if name]
    either = "|".join(names) or "(?!)"
    # In a default folder the host follows the time, and the writer's comment follows it with no gap.
    return rf"(?<=\d\d_)(?:{either})|(?<![A-Za-z\d])(?:{either})(?![a-z])"


def _differences(first: FolderShape, second: FolderShape) -> set[int]:
    """Places are counted from the end."""
    pairs = zip(reversed(first.numbers), reversed(second.numbers), strict=False)
    return {place for place, (one, other) in enumerate(pairs) if one != other}


def _are_distinct(names: Sequence[str]) -> bool:
    return len(set(names)) == len(names)
