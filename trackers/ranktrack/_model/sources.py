"""How a key says which source logged it, so that the values of two sources are never averaged.

A tap's keys begin with the id of its source, as in "<1>/loss", from the call to the journal. Only readers and
backends see names. An id has no letters, so a rule that judges a key by its words sees only the script's.

ranktrack's own series are stored as "system/NAME" and "time/NAME", as in every format. So it is the tracker's
keys with these prefixes that get an id in the journal. On their way to rank 0, the phases have one instead.
"""

from __future__ import annotations

import re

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
