"""`ranktrack doctor`. It reads variables and files, and imports no SDK."""

from __future__ import annotations

import contextlib
import netrc
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

from rich.table import Column, Table
from rich.text import Text

from ranktrack._api import settings
from ranktrack._cli.render import terminal
from ranktrack._delivery import registry
from ranktrack._model.records import TrackerError
from ranktrack._transport.placement import Placement
from ranktrack._worker.settings import Settings

_Check = tuple[str, str, bool]
"""Its subject, what was found, and whether that would keep a run from being tracked."""

_DIAGNOSE = {
    True: "on: `ranktrack why` and `ranktrack ranks` will name a rank that hangs, lags or diverges",
    False: "off by RANKTRACK_DIAGNOSE: `ranktrack why` and `ranktrack ranks` will have nothing to show",
}
_MLFLOW_CREDENTIALS = ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")


def doctor(root: Path) -> int:
    """Returns the exit status."""
    versions = ", ".join(f"{name} {_version(name) or 'missing'}" for name in ("ranktrack", "torch"))
    checks = [
        ("versions", f"{versions}, Python {platform.python_version()}", False),
        _rank(),
        _folder(root),
    ]
    needed: list[str] = []
    try:
        chosen = settings.resolve_settings()
        needed = list(chosen.config.backends or []) if chosen.mode == "online" else []
        checks.append(
            (
                "settings",
                f"backend {','.join(chosen.config.backends or []) or 'local'}, mode {chosen.mode}",
                False,
            )
        )
        checks.append(("diagnose", _DIAGNOSE[chosen.diagnose], False))
        checks.append(_taps(chosen))
    except TrackerError as error:
        checks.append(("settings", str(error), True))
    checks += [(name, text, lacks and name in needed) for name, text, lacks in _backends()]

    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for subject, text, is_problem in checks:
        found = Text.assemble(("PROBLEM: " * is_problem, "red"), terminal.line(text))
        table.add_row(terminal.line(subject, "bold"), found)
    terminal.console().print(table)
    return int(any(is_problem for *_, is_problem in checks))


def _version(distribution: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def _taps(chosen: Settings) -> _Check:
    if chosen.mode != "online":
        return "run", f"`ranktrack run` sends a script's calls to no backend in {chosen.mode} mode", False
    others = ",".join(chosen.config.backends or []) or "the run folder"
    wandb = others if os.environ.get("RANKTRACK_BACKEND", "").strip() else "wandb"
    return (
        "run",
        f"`ranktrack run` sends a script's W&B calls to {wandb}, and TensorBoard's to {others}",
        False,
    )


def _rank() -> _Check:
    try:
        place = Placement(None)
    except TrackerError as error:
        return "rank", str(error), True
    if place.rank is None:
        return "rank", f"not known yet: {place.reason}", False
    role = "sends its values to rank 0" if place.rank else "writes the run"
    return (
        "rank",
        f"{place.rank} of {place.world_size or 'an unknown number'} ({place.reason}): {role}",
        False,
    )


def _folder(root: Path) -> _Check:
    try:
        tempfile.TemporaryFile(dir=next(path for path in (root, *root.parents) if path.exists())).close()
    except OSError as error:
        return "runs", f"cannot write to {root}: {error.strerror}. Set RANKTRACK_DIR to another folder", True
    return "runs", f"{root} {'is writable' if root.exists() else 'can be created'}", False


def _backends() -> Iterator[_Check]:
    for name, (_, distribution) in registry.SDKS.items():
        try:
            registry.require_sdk(name)
            sdk = f"{distribution} {_version(distribution) or 'installed'}"
        except TrackerError as error:
            sdk = f"not installed (pip install {distribution})" if "pip install" in str(error) else str(error)
        access, lacks = {"comet": _comet, "wandb": _wandb, "mlflow": _mlflow}.get(name, _no_account)()
        yield name, f"{sdk}; {access}", lacks
    has_url = bool(os.environ.get("RANKTRACK_WEBHOOK_URL"))
    yield (
        "webhook",
        "URL in RANKTRACK_WEBHOOK_URL" if has_url else "no URL (set RANKTRACK_WEBHOOK_URL)",
        not has_url,
    )
    for name, point in registry.installed().items():
        if name not in registry.OURS:
            yield name, f"a plugin, {point.value}", False


def _comet() -> tuple[str, bool]:
    if os.environ.get("COMET_START_ONLINE", "").lower() in ("0", "false"):
        return "offline by COMET_START_ONLINE", False
    if os.environ.get("COMET_API_KEY"):
        return "key in COMET_API_KEY", False
    for name in (os.environ.get("COMET_CONFIG") or "~/.comet.config", ".comet.config", ".env"):
        with contextlib.suppress(OSError, ValueError):
            if re.search(r"(?im)^(export +)?(comet_)?api_key *[=:] *\S", Path(name).expanduser().read_text()):
                return f"key in {name}", False
    return "no key (set COMET_API_KEY, or run `comet login`)", True


def _wandb() -> tuple[str, bool]:
    if os.environ.get("WANDB_MODE", "").lower() in ("offline", "dryrun", "disabled"):
        return "offline by WANDB_MODE", False
    for variable in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        if os.environ.get(variable):
            return f"key in {variable}", False
    name = os.environ.get("NETRC") or "~/.netrc"
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        server = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai")
        if {server.netloc, server.hostname} & netrc.netrc(Path(name).expanduser()).hosts.keys():
            return f"key in {name}", False
    return "no key (set WANDB_API_KEY, or run `wandb login`)", True


def _mlflow() -> tuple[str, bool]:
    names = [name for name in ("MLFLOW_TRACKING_URI", *_MLFLOW_CREDENTIALS) if os.environ.get(name)]
    return f"set: {', '.join(names)}" if names else "no MLFLOW_TRACKING_URI, so a local database", False


def _no_account() -> tuple[str, bool]:
    return "needs no key", False
