"""The work of `use_artifact`: finds the run that the user means, and gives all ranks one version."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from pathlib import Path

from ranktrack._journal import attached
from ranktrack._journal.read import artifacts, search, summary
from ranktrack._journal.read.artifacts import Found
from ranktrack._model.records import TrackerError
from ranktrack._transport.store import default_group
from ranktrack._worker.session import Session

_SAME_CALL_SECONDS = 60
"""Ranks that ask for an alias within this time of each other are taken to make the same call."""


class Inputs:
    """Owns the answers that one rank has taken. The user's threads call it, in every mode."""

    def __init__(self, session: Session, root: Path) -> None:
        self._session = session
        self._root = root
        self._taken: dict[str, bytes] = {}

    def fetch(self, run: str | os.PathLike[str], name: str, version: str, own: Path | None) -> Found:
        """`own` is the folder that the caller writes to, if it knows that."""
        if not (isinstance(run, str | os.PathLike) and isinstance(name, str) and isinstance(version, str)):
            raise TrackerError(
                "use_artifact needs a run, a name and a version as strings, as in "
                f"('baseline', 'model', 'v3'), not {(run, name, version)!r}"
            )
        given = os.fspath(run)
        folder = self._find_run(given, name)
        role = attached.role_of(own) if own and attached.run_of(own).resolve() == folder.resolve() else None
        found = artifacts.fetch(folder, name, version, role)
        run_id, name, label = self._agree(json.dumps([given, name, version]), found)
        if run_id != found.run_id:
            folder = self._find_run(run_id, name)
        elif (name, label) == (found.name, found.label):
            return found
        return artifacts.fetch(folder, name, label)

    def _find_run(self, given: str, name: str) -> Path:
        if given == "latest":  # The newest run of all is usually the caller's own.
            for folder, _ in reversed(summary.load_all(self._root, skipped=lambda message: None)):
                with contextlib.suppress(TrackerError, OSError):
                    if name in artifacts.versions(folder):
                        return folder
            problem = f"no run in {self._root} has the artifact {name!r}"
        else:
            try:
                return search.find_run(given, self._root)
            except TrackerError as error:
                problem = str(error)
        runs = summary.load_all(self._root, skipped=lambda message: None)
        problem += f". The runs there: {artifacts.listing(run.id for _, run in runs)}"
        rank = self._session.find_rank()
        if rank:
            problem += (
                f". This is rank {rank}, on {socket.gethostname()}: each rank must see the run's folder"
            )
        raise TrackerError(problem)

    def _agree(self, question: str, own: Found) -> tuple[str, str, str]:
        """Returns the run, name and version that the first rank to ask has found, since an alias may move.

        It waits for no other rank, so that some ranks may call alone. A rank takes each answer only once.
        """
        group = default_group()
        if not group or group.size == 1 or self._session.placement.world_size == 1:
            return own[:3]
        key = f"{self._session.store_prefix}/input/{question}"
        proposal = json.dumps([*own[:3], time.time()])
        try:
            answer = group.store.compare_set(key, "", proposal)
            is_old = time.time() - json.loads(answer)[3] > _SAME_CALL_SECONDS
            if is_old or answer == self._taken.get(key):
                answer = group.store.compare_set(key, answer.decode(), proposal)
        except RuntimeError:  # The store has ended with rank 0.
            return own[:3]
        self._taken[key] = answer
        run_id, name, label, _ = json.loads(answer)
        return run_id, name, label
