"""`ranktrack doctor`: checks what a run would find. It reads variables and files, and imports no SDK."""

from __future__ import annotations

import contextlib
import difflib
import netrc
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from rich.table import Column, Table
from rich.text import Text

from ranktrack._api import settings
from ranktrack._cli.render import terminal
from ranktrack._delivery import registry
from ranktrack._model.records import TrackerError
from ranktrack._transport.placement import Placement
from ranktrack._worker.settings import Settings

_VARIABLES = (
    *("BACKEND", "MODE", "PROJECT", "NAME", "TAGS", "GROUP", "NOTES", "RUN_ID", "FORK", "DIR", "CONSOLE"),
    *("SYSTEM_METRICS", "DIAGNOSE", "ABORT_ON", "CODE", "FINISH_TIMEOUT", "WEBHOOK_URL", "ATTACH", "ROLE"),
)
_MISSPELT_FROM = 0.75
"""A name this similar to one of ours is a typing error. Any other may be a plugin's or the user's."""
_ABOUT_DIAGNOSE = {
    True: "on: `ranktrack why` and `ranktrack ranks` will name a rank that hangs, lags or diverges",
    False: "off by RANKTRACK_DIAGNOSE: `ranktrack why` and `ranktrack ranks` will have nothing to show",
}
_MLFLOW_VARIABLES = (
    "MLFLOW_TRACKING_URI",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
)


class _SetupCheck(NamedTuple):
    """One line of the output."""

    subject: str
    text: str
    is_problem: bool = False
    """This is true if it would keep a run from being tracked."""


class _Credentials(NamedTuple):
    """Where a backend's key was found. The text never has the key itself."""

    text: str
    are_missing: bool = False


def check_setup(root: Path) -> int:
    """Prints all checks, and returns the exit status."""
    versions = ", ".join(f"{name} {_version(name) or 'missing'}" for name in ("ranktrack", "torch"))
    checks = [
        _SetupCheck("versions", f"{versions}, Python {platform.python_version()}"),
        _check_rank(),
        _check_folder(root),
    ]
    needed: list[str] = []
    try:
        chosen = settings.resolve_settings()
    except TrackerError as error:
        checks.append(_SetupCheck("settings", str(error), is_problem=True))
    else:
        backends = list(chosen.config.backends or [])
        if chosen.mode == "online":
            needed = backends
        checks += [
            _SetupCheck("settings", f"backend {','.join(backends) or 'local'}, mode {chosen.mode}"),
            _SetupCheck("diagnose", _ABOUT_DIAGNOSE[chosen.diagnose]),
            _SetupCheck("run", _describe_taps(chosen)),
        ]
    checks += _check_variables()
    checks += _check_backends(needed)

    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for subject, text, is_problem in checks:
        found = Text.assemble(("PROBLEM: " if is_problem else "", "red"), terminal.line(text))
        table.add_row(terminal.line(subject, "bold"), found)
    terminal.console().print(table)
    return 1 if any(check.is_problem for check in checks) else 0


def _check_variables() -> Iterator[_SetupCheck]:
    """Reports the variables that look like one of ours misspelt, which nothing would read."""
    for name in sorted(os.environ):
        suffix = name.removeprefix("RANKTRACK_")
        if suffix != name and suffix not in _VARIABLES:
            for similar in difflib.get_close_matches(suffix, _VARIABLES, n=1, cutoff=_MISSPELT_FROM):
                yield _SetupCheck(name, f"it is ignored: did you mean RANKTRACK_{similar}?", is_problem=True)


def _check_rank() -> _SetupCheck:
    try:
        placement = Placement(None)
    except TrackerError as error:
        return _SetupCheck("rank", str(error), is_problem=True)
    if placement.rank is None:
        return _SetupCheck("rank", f"not known yet: {placement.reason}")
    role = "sends its values to rank 0" if placement.rank else "writes the run"
    size = placement.world_size or "an unknown number"
    return _SetupCheck("rank", f"{placement.rank} of {size} ({placement.reason}): {role}")


def _check_folder(root: Path) -> _SetupCheck:
    """Tries to write into the folder of the runs, or into its nearest parent that exists."""
    try:
        nearest = next(path for path in (root, *root.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        text = f"cannot write to {root}: {error.strerror}. Set RANKTRACK_DIR to another folder"
        return _SetupCheck("runs", text, is_problem=True)
    return _SetupCheck("runs", f"{root} {'is writable' if root.exists() else 'can be created'}")


def _describe_taps(chosen: Settings) -> str:
    if chosen.mode != "online":
        return f"`ranktrack run` sends a script's calls to no backend in {chosen.mode} mode"
    of_writers = ",".join(chosen.config.backends or []) or "the run folder"
    of_wandb = of_writers if os.environ.get("RANKTRACK_BACKEND", "").strip() else "wandb"
    return f"`ranktrack run` sends a script's W&B calls to {of_wandb}, and TensorBoard's to {of_writers}"


def _check_backends(needed: list[str]) -> Iterator[_SetupCheck]:
    """Gives a check for every backend. Missing credentials are a problem only for a needed one."""
    finders = {"comet": _comet_credentials, "wandb": _wandb_credentials, "mlflow": _mlflow_credentials}
    for name, (_, distribution) in registry.SDKS.items():
        try:
            registry.require_sdk(name)
            sdk = f"{distribution} {_version(distribution) or 'installed'}"
        except TrackerError as error:
            sdk = f"not installed (pip install {distribution})" if "pip install" in str(error) else str(error)
        credentials = finders[name]() if name in finders else _Credentials("needs no key")
        yield _SetupCheck(name, f"{sdk}; {credentials.text}", credentials.are_missing and name in needed)

    if os.environ.get("RANKTRACK_WEBHOOK_URL"):
        yield _SetupCheck("webhook", "URL in RANKTRACK_WEBHOOK_URL")
    else:
        yield _SetupCheck("webhook", "no URL (set RANKTRACK_WEBHOOK_URL)", is_problem="webhook" in needed)
    for name, entry_point in registry.installed().items():
        if name not in registry.OURS:
            yield _SetupCheck(name, f"a plugin, {entry_point.value}")


def _comet_credentials() -> _Credentials:
    if os.environ.get("COMET_START_ONLINE", "").lower() in ("0", "false"):
        return _Credentials("offline by COMET_START_ONLINE")
    if os.environ.get("COMET_API_KEY"):
        return _Credentials("key in COMET_API_KEY")
    for name in (os.environ.get("COMET_CONFIG") or "~/.comet.config", ".comet.config", ".env"):
        with contextlib.suppress(OSError, ValueError):
            if re.search(r"(?im)^(export +)?(comet_)?api_key *[=:] *\S", Path(name).expanduser().read_text()):
                return _Credentials(f"key in {name}")
    return _Credentials("no key (set COMET_API_KEY, or run `comet login`)", are_missing=True)


def _wandb_credentials() -> _Credentials:
    if os.environ.get("WANDB_MODE", "").lower() in ("offline", "dryrun", "disabled"):
        return _Credentials("offline by WANDB_MODE")
    for variable in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        if os.environ.get(variable):
            return _Credentials(f"key in {variable}")
    name = os.environ.get("NETRC") or "~/.netrc"
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        server = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai")
        if {server.netloc, server.hostname} & netrc.netrc(Path(name).expanduser()).hosts.keys():
            return _Credentials(f"key in {name}")
    return _Credentials("no key (set WANDB_API_KEY, or run `wandb login`)", are_missing=True)


def _mlflow_credentials() -> _Credentials:
    names = [name for name in _MLFLOW_VARIABLES if os.environ.get(name)]
    return _Credentials(
        f"set: {', '.join(names)}" if names else "no MLFLOW_TRACKING_URI, so a local database"
    )


def _version(distribution: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None
