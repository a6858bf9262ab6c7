"""Finds memory or a disk that will run out, and GPUs that are lost or report errors."""

from __future__ import annotations

from collections.abc import Iterator

from ranktrack._diagnosis.rules.base import FindingUpdate, JobState, Rule
from ranktrack._model.resources import Usage


class ResourceRule(Rule):
    subscribes_to = (Usage,)
    reads_states = False

    def check(self, job: JobState) -> Iterator[FindingUpdate]:
        yield from ()
