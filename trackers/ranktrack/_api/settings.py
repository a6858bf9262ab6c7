"""Checks `make_tracker`'s arguments, and merges them with the RANKTRACK_ variables.

Arguments often come straight from a config library or from YAML, so lists, enums and numbers are accepted in
the forms that those give. Each check takes a `label`, by which its error names the argument or the variable.
The launcher reads its settings before its script may load NumPy, so this module must not import that.
"""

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
from typing import Any, cast, get_args

import msgspec

from ranktrack._capture import provenance
from ranktrack._delivery import registry
from ranktrack._journal.layout import runs_folder
from ranktrack._model import roles
from ranktrack._model.backend import Backend
from ranktrack._model.history import Fork
from ranktrack._model.params import fields, flatten, is_mapping
from ranktrack._model.records import BAD_VALUES, FindingKind, TrackerError
from ranktrack._model.run_config import RunConfig
from ranktrack._model.secrets import process_masker
from ranktrack._model.text import checked_key
from ranktrack._runtime import timeouts
from ranktrack._runtime.warnings import say
from ranktrack._worker.settings import Settings, masked_notes

MODES = ("online", "offline", "disabled")
"""Each mode is stricter than those before it."""
_CONSOLES = ("python", "native", "off")
_CODES = ("local", "upload", "off")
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
_ABORT_AFTER = 300.0
_ABORT_AFTER_BAD_VALUES = 10.0
"""A finding must last this many seconds to end the job, unless `abort_on` gives a number."""
_RUN_ID = re.compile(r"\w[\w.+=@:, -]*")
_MAX_RUN_ID_BYTES = 200  # A folder's name may have 255 bytes, and an id may get a suffix.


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
    attach: object = None,
    role: object = None,
    mode: object = None,
    dir: str | os.PathLike[str] | None = None,
    console: object = None,
    system_metrics: object = None,
    diagnose: object = None,
    code: object = None,
    abort_on: object = None,
    options: object = None,
) -> Settings:
    """Returns a tracker's settings. An argument that is None is read from its variable.

    It raises `TrackerError` for a bad value, and in online mode for a backend whose SDK is missing.
    """
    # YAML reads a bare `off` as False, and `on` as True.
    if backend is False:
        backend = "disabled"
    if isinstance(console, bool):
        console = "python" if console else "off"
    if isinstance(code, bool):
        code = "local" if code else "off"
    backend, _ = _given(backend, "BACKEND")
    backends = _checked_backends(backend)
    if not isinstance(dir, str | os.PathLike | None):
        raise TrackerError(f"dir={dir!r} must be the path of a folder")
    # For the mode, the variable counts even beside an argument, so a launch can always turn tracking off.
    modes = [_choice(*_given(argument, "MODE"), MODES) or "online" for argument in (mode, None)]
    if "disabled" in backends or _variable_disables():
        modes.append("disabled")
    backends = {key: value for key, value in backends.items() if key not in registry.NOT_BACKENDS}
    is_id_given = run_id is not None
    checked_id = _checked_run_id(*_given(run_id, "RUN_ID"))
    config = RunConfig(
        backends=list(backends),
        project=_checked_text(*_given(project, "PROJECT")),
        name=_checked_text(*_given(name, "NAME")),
        tags=checked_tags(*_given(tags, "TAGS")),
        group=_checked_text(*_given(group, "GROUP")),
        notes=checked_notes(*_given(notes, "NOTES")),
        run_id=checked_id if is_id_given else None,
        outer_id=None if is_id_given else checked_id,
        fork=_checked_fork(*_given(fork, "FORK")),
        attach=_checked_attach(*_given(attach, "ATTACH"), run_id=run_id, fork=fork),
        role=_checked_role(*_given(role, "ROLE")),
        options=_checked_options(options, backends),
    )
    if config.attach:  # It inherits the training's variables, which must not make it the training.
        config = msgspec.structs.replace(config, outer_id=None, fork=None)
    settings = Settings(
        config=config,
        instances={key: instance for key, instance in backends.items() if instance is not None},
        mode=max(modes, key=MODES.index),
        root=runs_folder(dir),
        console=_choice(*_given(console, "CONSOLE"), _CONSOLES) or "python",
        system_metrics=_is_on(*_given(system_metrics, "SYSTEM_METRICS")),
        diagnose=_is_on(*_given(diagnose, "DIAGNOSE")),
        abort_on=_checked_abort_on(*_given(abort_on, "ABORT_ON")),
        code=_choice(*_given(code, "CODE"), _CODES) or "local",
        finish_timeout=finish_timeout(),
        command=provenance.command(),
        cwd=Path.cwd(),
    )
    if settings.abort_on and not settings.diagnose:
        raise TrackerError(
            "abort_on needs the diagnosis: drop it, or diagnose=False and RANKTRACK_DIAGNOSE=0"
        )
    if settings.mode == "online" and not config.attach:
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
    attach: object = None,
    role: object = None,
    options: object = None,
    outer_id: object = None,
    params: object = None,
) -> RunConfig:
    """Returns what `start_run` asks of a run. No variable counts here, since the tracker has read those."""
    backends = _checked_backends(_plain(backend, "backend"))
    if "disabled" in backends or any(backends.values()):
        raise TrackerError(f"start_run takes only the names of backends: give {backend!r} to make_tracker")
    config = RunConfig(
        backends=None if backend is None else [key for key in backends if key not in registry.NOT_BACKENDS],
        project=_checked_text(_plain(project, "project"), "project"),
        name=_checked_text(_plain(name, "name"), "name"),
        tags=checked_tags(tags, "tags"),
        group=_checked_text(_plain(group, "group"), "group"),
        notes=checked_notes(notes, "notes"),
        run_id=_checked_run_id(run_id, "run_id"),
        outer_id=_checked_run_id(outer_id, "the run's id"),
        fork=_checked_fork(fork, "fork"),
        attach=_checked_attach(attach, "attach", run_id=run_id, fork=fork),
        role=_checked_role(_plain(role, "role"), "role"),
        options=_checked_options(options, backends),
    )
    try:
        # It makes the round trip now, so that what cannot travel raises in the user's call.
        return msgspec.msgpack.decode(msgspec.msgpack.encode(with_params(config, params)), type=RunConfig)
    except (TypeError, OverflowError, msgspec.ValidationError) as error:
        raise TrackerError(f"start_run's options travel to rank 0: use plain values ({error})") from None


def with_params(config: RunConfig, params: object) -> RunConfig:
    """Returns the config with the params added, and with the secrets in them and in its labels masked."""
    # The options and params are read first, since a name or a tag may quote one of their secrets.
    process_masker.learn({"options": config.options})
    flat = flatten({} if params is None else params, process_masker)
    return msgspec.structs.replace(
        config,
        params=flat,
        name=config.name and process_masker.text(config.name),
        group=config.group and process_masker.text(config.group),
        tags=list(dict.fromkeys(map(process_masker.text, config.tags))),
        notes=masked_notes(config.notes),
    )


def finish_timeout() -> float:
    """Returns the time limit of a shutdown, in seconds."""
    value, label = _given(None, "FINISH_TIMEOUT")
    with contextlib.suppress(ValueError):
        seconds = timeouts.SHUTDOWN_DEFAULT_LIMIT if value is None else float(value)
        if 0 <= seconds < math.inf:
            return seconds
    raise TrackerError(f"{label}={value!r} must be a number of seconds, such as 60")


def _given(argument: object, variable: str) -> tuple[Any, str]:
    """Returns the argument or else its variable, and the label for an error. An empty variable is unset."""
    if argument is not None:
        return _plain(argument, variable.lower()), variable.lower()
    return os.environ.get(f"RANKTRACK_{variable}", "").strip() or None, f"RANKTRACK_{variable}"


def _plain(value: Any, label: str) -> Any:
    """Turns a config library's list into a list, and a member of an enum into its text."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Backend) or is_mapping(value):
        return value
    with _reading(label):
        items = sorted(value, key=str) if isinstance(value, Set) else list(value)
    return [_plain(item, label) for item in items]


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    """Surrounds the reading of a config, which can fail, since that is when it resolves interpolations."""
    try:
        yield
    except Exception as error:
        raise TrackerError(f"{label} cannot be read: {error}") from error


def _choice(value: object, label: str, choices: Sequence[str]) -> str | None:
    """Returns the one of `choices` that `value` spells, or None if no value is given."""
    word = str(value).strip().lower()
    if value is not None and word not in choices:
        raise TrackerError(f"{label}={value!r} is not known: choose from {', '.join(choices)}")
    return None if value is None else word


def _is_on(value: object, label: str) -> bool:
    """Reads a switch that is on by default."""
    return _SWITCH[_choice(value, label, list(_SWITCH)) or "on"]


def _checked_abort_on(value: object, label: str) -> dict[FindingKind, float]:
    """Returns the seconds for each kind of finding that ends the job."""
    limits = {}
    kinds = get_args(FindingKind)
    with _reading(label):
        terms = _abort_terms(_builtin(value))
    if terms in (["none"], ["off"], ["false"], ["0"]):
        return {}
    for term in terms:
        kind, colon, number = (part.strip() for part in term.partition(":"))
        if kind not in kinds:
            raise TrackerError(f"{label} has {kind!r}, which is no kind of finding: use {', '.join(kinds)}")
        seconds = _ABORT_AFTER_BAD_VALUES if kind in BAD_VALUES else _ABORT_AFTER
        try:
            seconds = float(number) if colon else seconds
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            raise TrackerError(f"{label} has {term!r}: give a number of seconds, as in '{kind}:300'")
        limits[cast("FindingKind", kind)] = seconds
    return limits


def _abort_terms(value: object) -> list[str]:
    """Returns terms such as "stall:300". YAML reads `stall: 300` as a mapping, also inside a list."""
    if isinstance(value, dict):
        value = [kind if seconds is None else f"{kind}:{seconds}" for kind, seconds in value.items()]
    if isinstance(value, list):
        return [term for item in value for term in _abort_terms(item)]
    return [term.strip() for term in str(value).lower().split(",") if term.strip()]


def _checked_text(value: object, label: str) -> str | None:
    if isinstance(value, numbers.Real | os.PathLike | uuid.UUID) and not isinstance(value, bool):
        value = str(value)  # YAML reads `name: 2024` as a number.
    return None if value in (None, "") else checked_key(value, label)


def checked_notes(value: object, label: str) -> str | None:
    if not isinstance(value, str | None):
        raise TrackerError(f"{label} must be a string, not {type(value).__name__}")
    return value


def checked_tags(value: object, label: str) -> list[str]:
    """Returns the distinct tags in a list, or in a text with commas."""
    value = _plain(value, label)
    tags = value.split(",") if isinstance(value, str) else value or []
    if not isinstance(tags, list):
        raise TrackerError(f"{label}={value!r} must be a list of strings")
    texts = (str(tag).strip() for tag in tags if tag is not None)
    return list(dict.fromkeys(checked_key(text, "tag") for text in texts if text))


def _checked_run_id(value: object, label: str) -> str | None:
    if value in (None, ""):
        return None
    text = str(value)
    is_simple = isinstance(value, str | numbers.Integral | uuid.UUID)
    if not is_simple or not _RUN_ID.fullmatch(text) or len(text.encode()) > _MAX_RUN_ID_BYTES:
        raise TrackerError(
            f"{label}={value!r} cannot name a folder: use up to {_MAX_RUN_ID_BYTES} letters, digits, spaces "
            "and _.+=@:,- and begin with a letter or digit"
        )
    return text


def _checked_fork(value: object, label: str) -> Fork | None:
    return None if value in (None, "") else Fork.parse(value, label)


def _checked_attach(value: object, label: str, *, run_id: object, fork: object) -> str | None:
    """Returns the run to attach to. `run_id` and `fork` are the arguments beside it."""
    if value in (None, ""):
        return None
    if isinstance(value, bool) or not isinstance(value, str | os.PathLike | numbers.Integral | uuid.UUID):
        raise TrackerError(f"{label}={value!r} must be a run's id, name or folder")
    if run_id not in (None, "") or fork not in (None, ""):
        raise TrackerError(
            f"{label} adds to a run that exists, while run_id= and fork= start or resume one: give only one"
        )
    return str(value)


def _checked_role(value: object, label: str) -> str | None:
    role = _checked_text(value, label)
    if role and not roles.ROLE.fullmatch(role):
        raise TrackerError(
            f"{label}={value!r} cannot name a role: use up to {roles.LONGEST_ROLE} ASCII letters, digits "
            "and _.+=@:,- and begin with a letter or digit"
        )
    return role


def _checked_backends(given: object) -> dict[str, Backend | None]:
    """Returns the backends by name. The value is None for one that was given by its name."""
    items = given if isinstance(given, list) else [given]
    # The names come first, so that an instance of the same backend gets another name.
    names = registry.names(",".join(item for item in items if isinstance(item, str)))
    found: dict[str, Backend | None] = dict.fromkeys(names)
    for item in items:
        if isinstance(item, Backend) and not isinstance(item, type):
            name = type(item).__name__.lower().removesuffix("backend") or "backend"
            if name in found or name in registry.NOT_BACKENDS:
                name = f"{name}-{len(found) + 1}"
            found[name] = item
        elif not isinstance(item, str | None):
            raise TrackerError(
                f"the backend {item!r} must be a name, or an instance with open, write, flush and close"
            )
    return found


def _variable_disables() -> bool:
    """Returns whether RANKTRACK_BACKEND turns tracking off, which counts even beside an argument."""
    names = os.environ.get("RANKTRACK_BACKEND", "").split(",")
    return any(registry.spelling(name) == "disabled" for name in names)


def _checked_options(given: object, backends: Mapping[str, Backend | None]) -> dict[str, dict[str, Any]]:
    """Returns each backend's options as plain values. An unknown backend's get a warning."""
    with _reading("options"):
        sections = {} if given is None else _section(given)
        per_backend = {
            name: {} if section is None else _section(section) for name, section in (sections or {}).items()
        }
    if sections is None or None in per_backend.values():
        raise TrackerError('options must be given per backend, as in {"wandb": {"entity": "lab"}}')
    options = {}
    for name, values in per_backend.items():
        try:
            name = name if name in backends else registry.canonical(str(name))
        except TrackerError as error:
            say(f"some options are not used: {error}")
        options[name] = values or {}
        has_uploader_process = name in backends and backends[name] is None
        try:
            if has_uploader_process:
                pickle.dumps(options[name])
        except Exception as error:
            raise TrackerError(
                f"the options for {name} cannot be sent to its uploader process ({error}): "
                "use plain values, or pass a Backend instance"
            ) from error
    return options


def _section(value: object) -> dict[str, Any] | None:
    """Returns the fields of a mapping or a config object, or None for anything else."""
    found = fields(value)
    if found is None:
        return None
    names, get = found
    return {name: _builtin(get(name)) for name in names}


def _builtin(value: Any) -> Any:
    """Turns a config library's mappings and lists into the dicts and lists that SDKs take.

    What needs no change stays the very object that it is.
    """
    if is_mapping(value):
        copy = {key: _builtin(value[key]) for key in list(value.keys())}
        is_unchanged = type(value) is dict and all(copy[key] is value[key] for key in copy)
        return value if is_unchanged else copy
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | tuple):
        items = list(map(_builtin, value))
        is_unchanged = type(value) is list and all(map(operator.is_, items, value))
        return value if is_unchanged else items
    return value
