"""W&B's artifacts: files, folders and references."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

from ranktrack._model.records import Artifact, Reference, TrackerError
from ranktrack.backends._names import Names, Rule, digest, shorten
from ranktrack.backends._wandb_sdk import add_reference, helper_died

ARTIFACT = Rule("artifact", 128, r"[^A-Za-z0-9_.-]", file=True)
_OUTAGE = r"\b(401|408|429|5\d\d)\b|giving up|connection|timed? ?out|deadline|no such host|EOF"


class Files:
    def __init__(self, run: Any, warn: Callable[[str], None], *, online: bool) -> None:
        self._run, self._online = run, online
        self._names = Names(ARTIFACT, warn)
        self._refusals: Counter[Hashable] = Counter()

    def add(self, record: Artifact | Reference) -> None:
        import wandb

        # W&B shares artifact names across a project. The prefix is the one that it uses itself.
        name = self._names[f"run-{self._run.id}-{record.name}"]
        artifact = wandb.Artifact(name, "artifact", metadata={"name": record.name})
        # Online it is uploaded before this returns, so the SDK needs no copy of its own.
        how: dict[str, Any] = {"policy": "immutable", "skip_cache": True} if self._online else {}
        if isinstance(record, Reference):
            version = digest(f"{record.uri} {record.time}", 32)
            add_reference(artifact, Path(record.name).name, record.uri, version)
        elif record.path.is_dir():
            artifact.add_dir(str(record.path), **how)
        else:
            artifact.add_file(str(record.path), Path(record.name).name, **how)
        with self.uploading(record):
            self._run.log_artifact(artifact)
            if self._online:
                artifact.wait()

    @contextlib.contextmanager
    def uploading(self, what: Hashable) -> Iterator[None]:
        """The SDK gives only a text. What does not read like an outage gets three tries."""
        try:
            yield
        except Exception as error:
            if not (helper_died(error) or re.search(_OUTAGE, str(error), re.IGNORECASE)):
                self._refusals[what] += 1
                if self._refusals[what] >= 3:
                    raise TrackerError(f"W&B refused it: {shorten(str(error), 400)}") from error
            raise
