"""`make_tracker`'s arguments and the RANKTRACK_ variables, checked and merged."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranktrack._delivery import registry
from ranktrack._journal.summary import runs_folder
from ranktrack._model.records import Backend, TrackerError
from ranktrack._model.text import checked_key
from ranktrack._runtime import say

MODES = ("online", "offline", "disabled")  # from the least strict
_CONSOLES = ("python", "native", "off")
_SWITCH = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}
_RUN_ID = re.compile(r"\w[\w.+=@:, -]*")


@dataclass(frozen=True)
class Settings:
    backends: Mapping[str, Backend | None]
    """By name; None for one that runs in an uploader process."""
    mode: str
    project: str | None
    name: str | None
    tags: Sequence[str]
    run_id: str | None
    root: Path
    console: str
    system_metrics: bool
    options: Mapping[str, Mapping[str, Any]]
    finish_timeout: float


def resolve(
    backend: object,
    *,
    project: object,
    name: object,
    tags: object,
    run_id: object,
    mode: object,
    dir: str | os.PathLike[str] | None,
    console: object,
    system_metrics: object,
    options: object,
) -> Settings:
    backends = _backends(_given(backend, "BACKEND")[0])
    modes = [_choice(*_given(source, "MODE"), MODES) or "online" for source in (mode, None)]
    if "disabled" in backends or _variable_disables():
        modes.append("disabled")
    backends = {key: value for key, value in backends.items() if key not in registry.NOT_BACKENDS}
    settings = Settings(
        backends=backends,
        mode=max(modes, key=MODES.index),
        project=_text(*_given(project, "PROJECT")),
        name=_text(*_given(name, "NAME")),
        tags=_tags(*_given(tags, "TAGS")),
        run_id=_run_id(*_given(run_id, "RUN_ID")),
        root=runs_folder(dir),
        console=_choice(*_given("off" if console is False else console, "CONSOLE"), _CONSOLES) or "python",
        system_metrics=_SWITCH[_choice(*_given(system_metrics, "SYSTEM_METRICS"), list(_SWITCH)) or "on"],
        options=_options(options, backends),
        finish_timeout=finish_timeout(),
    )
    if settings.mode == "online":
        for key, instance in backends.items():
            if instance is None:
                registry.require_sdk(key)
    return settings


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def finish_timeout() -> float:
    value, source = _given(None, "FINISH_TIMEOUT")
    with contextlib.suppress(ValueError):
        seconds = 60.0 if value is None else float(value)
        if 0 <= seconds < math.inf:
            return seconds
    raise TrackerError(f"{source}={value!r} must be a number of seconds, such as 60")


def _given(argument: object, variable: str) -> tuple[Any, str]:
    """The value, and what to call it in an error. An empty variable is an unset one."""
    if argument is not None:
        return argument, variable.lower()
    return os.environ.get(f"RANKTRACK_{variable}", "").strip() or None, f"RANKTRACK_{variable}"


def _choice(value: object, source: str, choices: Sequence[str]) -> str | None:
    word = str(value).strip().lower()
    if value is not None and word not in choices:
        raise TrackerError(f"{source}={value!r} is not known: choose from {', '.join(choices)}")
    return None if value is None else word


def _text(value: object, source: str) -> str | None:
    return None if value in (None, "") else checked_key(value, source)


def _tags(value: object, source: str) -> list[str]:
    tags = value.split(",") if isinstance(value, str) else value or ()
    if not isinstance(tags, Iterable) or isinstance(tags, Mapping):
        raise TrackerError(f"{source}={value!r} must be a list of strings")
    return list(dict.fromkeys(checked_key(text, "tag") for tag in tags if (text := str(tag).strip())))


def _run_id(value: object, source: str) -> str | None:
    if value in (None, ""):
        return None
    text = str(value)
    if not isinstance(value, str | int) or not _RUN_ID.fullmatch(text) or len(text.encode()) > 200:
        raise TrackerError(
            f"{source}={value!r} cannot name a folder: use up to 200 letters, digits, spaces and _.+=@:,- "
            "and begin with a letter or digit"
        )
    return text


def _backends(given: object) -> dict[str, Backend | None]:
    items = given if isinstance(given, list | tuple) else [given]
    # Names first, so that an instance of the same backend gets another name.
    names = registry.names(",".join(item for item in items if isinstance(item, str)))
    found: dict[str, Backend | None] = dict.fromkeys(names)
    for item in items:
        if isinstance(item, Backend) and not isinstance(item, type):
            name = type(item).__name__.lower().removesuffix("backend") or "backend"
            found[f"{name}-{len(found) + 1}" if name in (*found, *registry.NOT_BACKENDS) else name] = item
        elif not isinstance(item, str | None):
            raise TrackerError(
                f"the backend {item!r} must be a name, or an instance with open, write, flush and close"
            )
    return found


def _variable_disables() -> bool:
    names = os.environ.get("RANKTRACK_BACKEND", "").split(",")
    return any(registry.spelling(name) == "disabled" for name in names)


def _options(given: object, backends: Mapping[str, Backend | None]) -> dict[str, dict[str, Any]]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(isinstance(value, Mapping) for value in given.values()):
        raise TrackerError('options must be given per backend, as in {"wandb": {"entity": "lab"}}')
    options = {}
    for name, values in given.items():
        try:
            name = name if name in backends else registry.canonical(str(name))
        except TrackerError as error:
            say(f"some options are not used: {error}")
        options[name] = dict(values)
        try:
            pickle.dumps(options[name] if name in backends and backends[name] is None else None)
        except Exception as error:
            raise TrackerError(
                f"the options for {name} cannot be sent to its uploader process ({error}): "
                "use plain values, or pass a Backend instance"
            ) from error
    return options
