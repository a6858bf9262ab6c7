"""Finds the folder that holds the runs. It loads no NumPy, which the launcher leaves to its script."""

from __future__ import annotations

import os
from pathlib import Path


def runs_folder(given: str | os.PathLike[str] | None = None) -> Path:
    return Path(given or os.environ.get("RANKTRACK_DIR") or "runs").expanduser().absolute()
