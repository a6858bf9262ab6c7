"""`make_tracker`'s arguments and the RANKTRACK_ variables, checked and merged."""

from __future__ import annotations

import contextlib
import enum
import math
import numbers
import operator
import os
import pickle
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import msgspec

from ranktrack._capture import provenance
from ranktrack._delivery import registry
from ranktrack._journal.layout import runs_folder
from ranktrack._model.backend import Backend
from ranktrack._model.history import Fork
from ranktrack._model.params import fields, flatten, is_mapping
from ranktrack._model.records import TrackerError
from ranktrack._model.run_config import RunConfig
from ranktrack._model.secrets import Masker, process_masker
from ranktrack._model.text import checked_key, encodable
from ranktrack._runtime.warnings import say
from ranktrack._worker.settings import Settings

MODES = ("online", "offline", "disabled")  # from the least strict
MAX_NOTES_LENGTH = 10_000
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


def resolve_settings(
    backend: object = None,
    *,
    project: object = None,
    name: object = None,
    tags: object = None,
    group: object = None,
    notes: object = None,
    run_id: object = None,
    fork: object = None,
    mode: object = None,
    dir: str | os.PathLike[str] | None = None,
    console: object = None,
    system_metrics: object = None,
    diagnose: object = None,
    options: object = None,
) -> Settings:
    # YAML reads a bare `off` as False, and `on` as True.
    backends = checked_backends(_given("disabled" if backend is False else backend, "BACKEND")[0])
    if isinstance(console, bool):
        console = "python" if console else "off"
    if not isinstance(dir, str | os.PathLike | None):
        raise TrackerError(f"dir={dir!r} must be the path of a folder")
    modes = [_choice(*_given(source, "MODE"), MODES) or "online" for source in (mode, None)]
    if "disabled" in backends or _variable_disables():
        modes.append("disabled")
    backends = {key: value for key, value in backends.items() if key not in registry.NOT_BACKENDS}
    is_id_given = run_id is not None
    checked_id = checked_run_id(*_given(run_id, "RUN_ID"))
    config = RunConfig(
        backends=list(backends),
        project=checked_text(*_given(project, "PROJECT")),
        name=checked_text(*_given(name, "NAME")),
        tags=checked_tags(*_given(tags, "TAGS")),
        group=checked_text(*_given(group, "GROUP")),
        notes=checked_notes(*_given(notes, "NOTES")),
        run_id=checked_id if is_id_given else None,
        outer_id=None if is_id_given else checked_id,
        fork=checked_fork(*_given(fork, "FORK")),
        options=checked_options(options, backends),
    )
    settings = Settings(
        config=config,
        instances={key: instance for key, instance in backends.items() if instance is not None},
        mode=max(modes, key=MODES.index),
        root=runs_folder(dir),
        console=_choice(*_given(console, "CONSOLE"), _CONSOLES) or "python",
        system_metrics=_is_on(*_given(system_metrics, "SYSTEM_METRICS")),
        diagnose=_is_on(*_given(diagnose, "DIAGNOSE")),
        finish_timeout=finish_timeout(),
        command=provenance.command(),
        cwd=Path.cwd(),
    )
    if settings.mode == "online":
        for key in backends.keys() - settings.instances.keys():
            registry.require_sdk(key)
    return settings


def start_run_config(
    backend: object = None,
    *,
    project: object = None,
    name: object = None,
    tags: object = None,
    group: object = None,
    notes: object = None,
    run_id: object = None,
    fork: object = None,
    options: object = None,
    outer_id: object = None,
    params: object = None,
) -> RunConfig:
    """What a run is asked for after its tracker was made. No variable counts, and it must reach rank 0."""
    backends = checked_backends(plain(backend, "backend"))
    if "disabled" in backends or any(backends.values()):
        raise TrackerError(f"start_run takes only the names of backends: give {backend!r} to make_tracker")
    config = RunConfig(
        backends=None if backend is None else [key for key in backends if key not in registry.NOT_BACKENDS],
        project=checked_text(plain(project, "project"), "project"),
        name=checked_text(plain(name, "name"), "name"),
        tags=checked_tags(tags, "tags"),
        group=checked_text(plain(group, "group"), "group"),
        notes=checked_notes(notes, "notes"),
        run_id=checked_run_id(run_id, "run_id"),
        outer_id=checked_run_id(outer_id, "the run's id"),
        fork=checked_fork(fork, "fork"),
        options=checked_options(options, backends),
    )
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(masked(config, params)), type=RunConfig)
    except (TypeError, OverflowError, msgspec.ValidationError) as error:
        raise TrackerError(f"start_run's options travel to rank 0: use plain values ({error})") from None


def masked(config: RunConfig, params: object) -> RunConfig:
    """Adds the params. They and the options come first, since a label may quote one of their secrets."""
    process_masker.learn({"options": config.options})
    flat = flatten({} if params is None else params, process_masker)
    return msgspec.structs.replace(
        config,
        params=flat,
        name=config.name and process_masker.text(config.name),
        group=config.group and process_masker.text(config.group),
        tags=list(dict.fromkeys(map(process_masker.text, config.tags))),
        notes=masked_notes(config.notes, process_masker),
    )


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
        return plain(argument, variable.lower()), variable.lower()
    return os.environ.get(f"RANKTRACK_{variable}", "").strip() or None, f"RANKTRACK_{variable}"


def plain(value: Any, source: str) -> Any:
    """A config library's list as a list, and a member of an enum as its text."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Backend) or is_mapping(value):
        return value
    with _reading(source):
        items = sorted(value, key=str) if isinstance(value, Set) else list(value)
    return [plain(item, source) for item in items]


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    """A config's interpolations are resolved only when they are read."""
    try:
        yield
    except Exception as error:
        raise TrackerError(f"{source} cannot be read: {error}") from error


def _choice(value: object, source: str, choices: Sequence[str]) -> str | None:
    word = str(value).strip().lower()
    if value is not None and word not in choices:
        raise TrackerError(f"{source}={value!r} is not known: choose from {', '.join(choices)}")
    return None if value is None else word


def _is_on(value: object, source: str) -> bool:
    return _SWITCH[_choice(value, source, list(_SWITCH)) or "on"]


def checked_text(value: object, source: str) -> str | None:
    if isinstance(value, numbers.Real | os.PathLike | uuid.UUID) and not isinstance(value, bool):
        value = str(value)  # YAML reads `name: 2024` as a number
    return None if value in (None, "") else checked_key(value, source)


def checked_notes(value: object, source: str) -> str | None:
    if not isinstance(value, str | None):
        raise TrackerError(f"{source} must be a string, not {type(value).__name__}")
    return value


def masked_notes(notes: str | None, masker: Masker) -> str | None:
    return notes and encodable(masker.text(notes, MAX_NOTES_LENGTH))


def checked_tags(value: object, source: str) -> list[str]:
    value = plain(value, source)
    tags = value.split(",") if isinstance(value, str) else value or []
    if not isinstance(tags, list):
        raise TrackerError(f"{source}={value!r} must be a list of strings")
    texts = (str(tag).strip() for tag in tags if tag is not None)
    return list(dict.fromkeys(checked_key(text, "tag") for text in texts if text))


def checked_run_id(value: object, source: str) -> str | None:
    if value in (None, ""):
        return None
    text = str(value)
    is_simple = isinstance(value, str | numbers.Integral | uuid.UUID)
    if not is_simple or not _RUN_ID.fullmatch(text) or len(text.encode()) > 200:
        raise TrackerError(
            f"{source}={value!r} cannot name a folder: use up to 200 letters, digits, spaces and _.+=@:,- "
            "and begin with a letter or digit"
        )
    return text


def checked_fork(value: object, source: str) -> Fork | None:
    return None if value in (None, "") else Fork.parse(value, source)


def checked_backends(given: object) -> dict[str, Backend | None]:
    items = given if isinstance(given, list) else [given]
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


def checked_options(given: object, backends: Mapping[str, Backend | None]) -> dict[str, dict[str, Any]]:
    with _reading("options"):
        sections = {} if given is None else _section(given)
        per_backend = {name: {} if v is None else _section(v) for name, v in (sections or {}).items()}
    if sections is None or None in per_backend.values():
        raise TrackerError('options must be given per backend, as in {"wandb": {"entity": "lab"}}')
    options = {}
    for name, values in per_backend.items():
        try:
            name = name if name in backends else registry.canonical(str(name))
        except TrackerError as error:
            say(f"some options are not used: {error}")
        options[name] = values or {}
        try:
            pickle.dumps(options[name] if name in backends and backends[name] is None else None)
        except Exception as error:
            raise TrackerError(
                f"the options for {name} cannot be sent to its uploader process ({error}): "
                "use plain values, or pass a Backend instance"
            ) from error
    return options


def _section(value: object) -> dict[str, Any] | None:
    found = fields(value)
    if found is None:
        return None
    names, get = found
    return {name: _builtin(get(name)) for name in names}


def _builtin(value: Any) -> Any:
    """SDKs take dicts and lists, not a config library's own. Anything else stays the object that it is."""
    if is_mapping(value):
        copy = {key: _builtin(value[key]) for key in list(value.keys())}
        return value if type(value) is dict and all(copy[key] is value[key] for key in copy) else copy
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | tuple):
        items = list(map(_builtin, value))
        return value if type(value) is list and all(map(operator.is_, items, value)) else items
    return value
