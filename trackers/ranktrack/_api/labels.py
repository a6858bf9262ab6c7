"""`start_run`'s arguments: checked on the rank that gives them, and added to the settings on rank 0."""

from __future__ import annotations

import dataclasses
import time

import msgspec

from ranktrack._api import settings as rules
from ranktrack._api.settings import Settings
from ranktrack._delivery import registry
from ranktrack._model.entries import Cause
from ranktrack._model.messages import NewRun
from ranktrack._model.records import Status, TrackerError
from ranktrack._model.secrets import Masker


def checked(
    masker: Masker,
    backend: object,
    project: object,
    name: object,
    tags: object,
    group: object,
    notes: object,
    run_id: object,
    fork: object,
    options: object,
    previous: Status,
) -> NewRun:
    def masked(value: object, source: str) -> str | None:
        text = rules.checked_text(rules.plain(value, source), source)
        return text and masker.text(text)

    backends = rules.checked_backends(rules.plain(backend, "backend"))
    if "disabled" in backends or any(backends.values()):
        raise TrackerError(f"start_run takes only the names of backends: give {backend!r} to make_tracker")
    plain_options = rules.checked_options(options, backends)
    masker.learn({"options": plain_options})
    parent = rules.checked_fork(fork, "fork")
    failure = Cause(previous, f"the program called start_run(previous={previous!r})", time.time())
    message = NewRun(
        backends=None if backend is None else [key for key in backends if key not in registry.NOT_BACKENDS],
        project=rules.checked_text(rules.plain(project, "project"), "project"),
        name=masked(name, "name"),
        tags=list(map(masker.text, rules.checked_tags(tags, "tags"))),
        group=masked(group, "group"),
        notes=rules.masked_notes(rules.checked_notes(notes, "notes"), masker),
        run_id=rules.checked_run_id(run_id, "run_id"),
        fork=parent and str(parent),
        options=plain_options,
        failure=None if previous == "finished" else failure,
    )
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=NewRun)
    except (TypeError, OverflowError, msgspec.ValidationError) as error:
        raise TrackerError(f"start_run's options travel to rank 0: use plain values ({error})") from None


def labelled(settings: Settings, labels: NewRun) -> Settings:
    options = {name: {**settings.options.get(name, {}), **values} for name, values in labels.options.items()}
    return dataclasses.replace(
        settings,
        backends=settings.backends if labels.backends is None else dict.fromkeys(labels.backends),
        project=labels.project or settings.project,
        name=labels.name or settings.name,
        tags=list(dict.fromkeys([*settings.tags, *labels.tags])),
        group=labels.group or settings.group,
        notes=labels.notes or settings.notes,
        run_id=labels.run_id or settings.run_id,
        fork=rules.checked_fork(labels.fork, "fork") or settings.fork,
        options={**settings.options, **options},
    )
