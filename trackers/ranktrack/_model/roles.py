"""The rules for *roles*, which are the names under which processes attach to a run.

All processes of one role add to the same series. Two roles never do, so `names` keeps their keys apart.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping

from ranktrack._model.sources import is_own

DEFAULT_ROLE = "attached"
LONGEST_ROLE = 64
ROLE = re.compile(rf"\w[\w.+=@:,-]{{0,{LONGEST_ROLE - 1}}}", re.ASCII)
"""A role names a folder, and may become the beginning of a key."""


def as_role(label: str) -> str:
    """Returns the valid role that is closest to any text."""
    return "-".join(ROLE.findall(label))[:LONGEST_ROLE] or DEFAULT_ROLE


def names(training: Collection[str], by_role: Mapping[str, Collection[str]]) -> dict[str, dict[str, str]]:
    """Returns for each role the names that its keys have in the run. The order of arrival plays no part.

    The training's keys keep their names, and so does a key that only one role has. Any other gets its role in
    front, as often as it takes to be unique. System metrics and phases always get it, after their own prefix.
    """
    owners = Counter(set(training))
    for keys in by_role.values():
        owners.update(set(keys))
    taken = set(owners)
    found: dict[str, dict[str, str]] = {}
    for role in sorted(by_role):
        found[role] = {key: key for key in by_role[role]}
        for key in sorted(key for key in found[role] if owners[key] > 1 or is_own(key)):
            name = key
            while name in taken:
                name = _with_role(name, role)
            taken.add(name)
            found[role][key] = name
    return found


def shared(names_by_role: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]]:
    """Returns the keys that `names` has found in several roles, each with the names that it gave them."""
    found: dict[str, list[str]] = {}
    for of_role in names_by_role.values():
        for key, name in of_role.items():
            if name != key and not is_own(key):
                found.setdefault(key, []).append(name)
    return found


def shared_notice(shared_keys: Mapping[str, list[str]]) -> str:
    """Tells the user of the keys that `shared` has given."""
    key = min(shared_keys)
    others = f" and {len(shared_keys) - 1:,} more" if len(shared_keys) > 1 else ""
    return (
        f"several roles log the key {key!r}{others}. All series are kept, and an attached role's has the "
        f"role in front, as in {shared_keys[key][0]!r}"
    )


def _with_role(key: str, role: str) -> str:
    return key.replace("/", f"/{role}/", 1) if is_own(key) else f"{role}/{key}"
