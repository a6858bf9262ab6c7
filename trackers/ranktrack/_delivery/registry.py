"""Finds a backend by its name, among our own and the plugins in the entry point group `ranktrack.backends`.

Only `create` imports a backend, so a name can be checked in the training process without loading an SDK.
"""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

from ranktrack._model.backend import Backend
from ranktrack._model.records import TrackerError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

SDKS = {
    "comet": ("comet_ml", "comet-ml"),
    "wandb": ("wandb", "wandb"),
    "mlflow": ("mlflow", "mlflow"),
    "tensorboard": ("tensorboard", "tensorboard"),
}
"""The module and the distribution that each of our own backends needs, if it needs any."""

OURS = (*SDKS, "webhook")

NOT_BACKENDS = ("local", "disabled")
"""These are accepted as names of backends, but have nothing to deliver to."""

_ALIASES = {"cometml": "comet", "w&b": "wandb", "none": "disabled", "off": "disabled"}


def canonical(name: str) -> str:
    """Returns the backend that `name` means: "local", "disabled", one of ours or a plugin."""
    wanted = spelling(name)
    if wanted in (*NOT_BACKENDS, *OURS):
        return wanted  # This spares reading the entry points of every installed package.
    for plugin in installed():
        if spelling(plugin) == wanted:
            return plugin
    choices = ", ".join(dict.fromkeys(["local", *OURS, *installed(), "disabled"]))
    hint = ' ("offline" is a mode: use mode= or RANKTRACK_MODE)' if wanted == "offline" else ""
    raise TrackerError(f"there is no backend {name!r}{hint}: choose from {choices}")


def names(text: str) -> list[str]:
    """Returns the backends in a list that is separated by commas."""
    return [canonical(name) for name in text.split(",") if name.strip()]


def require_sdk(name: str) -> None:
    """Raise if the backend's SDK is missing, without importing it."""
    if name in SDKS:
        module, distribution = SDKS[name]
        try:
            spec = importlib.util.find_spec(module)
        except (ImportError, ValueError):
            spec = None
        if spec is None or spec.origin is None:  # A mere folder, such as ./wandb, has no origin.
            raise TrackerError(f"the {name} backend needs its SDK: pip install {distribution}")
        if spec.submodule_search_locations is None:  # Each SDK is a package.
            raise TrackerError(f"{spec.origin} hides the SDK that the {name} backend needs: rename that file")


def installed() -> dict[str, EntryPoint]:
    """Returns the entry point of each installed backend, by its name."""
    from importlib.metadata import entry_points  # This module is slow to import.

    return {point.name: point for point in entry_points(group="ranktrack.backends")}


def create(name: str) -> Backend:
    """Imports the backend with this canonical name, and returns a new instance."""
    point = installed().get(name)
    if point is None:
        raise TrackerError(f"no installed package registers the backend {name!r}: reinstall it")
    backend: Backend = point.load()()
    return backend


def spelling(name: str) -> str:
    """Returns one form for all the ways to write a name."""
    bare = "".join(character for character in name.lower() if character not in " \t\n_-")
    return _ALIASES.get(bare, bare)
