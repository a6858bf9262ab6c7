"""Rank-aware experiment tracking for distributed PyTorch.

Call `make_tracker` on every rank, and log through the `Tracker` that it returns. `read_run`, `list_runs` and
`search_runs` read what was stored. `Backend` and the kinds of `Record` are for writing a backend of your own.
"""

import importlib
from typing import TYPE_CHECKING

from ranktrack._model.backend import Backend
from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
    Finding,
    Histogram,
    Image,
    Input,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Record,
    Reference,
    Rows,
    RunInfo,
    Status,
    Text,
    TrackerError,
)

# These are imported on first use, since they load NumPy, which `ranktrack run` must leave to its script.
_MODULE_OF = {
    "make_tracker": "_api.factory",
    "Tracker": "_api.protocol",
    "Attempt": "_journal.read.attempts",
    "Run": "_journal.read.run",
    "list_runs": "_journal.read.run",
    "read_run": "_journal.read.run",
    "search_runs": "_journal.read.search",
}

if TYPE_CHECKING:
    from ranktrack._api.factory import make_tracker
    from ranktrack._api.protocol import Tracker
    from ranktrack._journal.read.attempts import Attempt
    from ranktrack._journal.read.run import Run, list_runs, read_run
    from ranktrack._journal.read.search import search_runs
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'ranktrack' has no attribute {name!r}")
        return getattr(importlib.import_module(f"ranktrack.{_MODULE_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULE_OF]


__all__ = [
    "Annotation",
    "Artifact",
    "Attempt",
    "Backend",
    "Console",
    "Distribution",
    "Finding",
    "Histogram",
    "Image",
    "Input",
    "Media",
    "MetricDefinition",
    "Notice",
    "Params",
    "Point",
    "Provenance",
    "Record",
    "Reference",
    "Rows",
    "Run",
    "RunInfo",
    "Status",
    "Text",
    "Tracker",
    "TrackerError",
    "list_runs",
    "make_tracker",
    "read_run",
    "search_runs",
]
