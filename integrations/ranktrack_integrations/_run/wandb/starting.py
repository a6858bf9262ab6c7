"""Turns a call of `wandb.init` into a run's labels, and decides what the script learns of an earlier run."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import wandb

from ranktrack import TrackerError
from ranktrack._model.earlier import EarlierRun
from ranktrack_integrations._run.patching import report
from ranktrack_integrations._run.tracking import Labels, tracking, variable
from ranktrack_integrations._run.wandb import sdk, streams
from ranktrack_integrations._run.wandb.files import ArtifactVersions
from ranktrack_integrations._run.wandb.stream import RunState, RunStream
from ranktrack_integrations._run.wandb.summary import OWN_KEYS

_WAIT_FOR_SERVER = 20


class StartedRun(NamedTuple):
    stream: RunStream
    run_id: str | None
    """None on a rank that has yet to hear it."""
    resumed: EarlierRun | None
    """The earlier run, if the script has asked for it."""


def chosen_backends() -> set[str]:
    return {name.strip().lower() for name in (variable("backend") or "").split(",")} - {""}


def is_online() -> bool:
    return (variable("mode") or "online").lower() == "online"


def reaches_wandb() -> bool:
    return is_online() and bool(not chosen_backends() or chosen_backends() & {"wandb", "w&b"})


def is_tapped() -> bool:
    """A script with its own tracker has chosen its backends, so its W&B calls are for W&B."""
    return not tracking.is_made_by_script or bool(chosen_backends())


def scripts_mode(given: dict[str, Any]) -> str | None:
    """The script's own choice. A variable from before the launch concerns only the W&B backend."""
    mode = os.environ.get("WANDB_MODE")
    return given.get("mode") or (mode if mode != tracking.launch.wandb_mode else None)


def start(settings: Any, given: dict[str, Any], config: dict[str, Any]) -> StartedRun:
    """`settings` are the run's, and `given` are those among them that the script passed to `wandb.init`.

    Raises `wandb.errors.UsageError` where W&B's server would refuse.
    """
    if settings.sweep_id and not reaches_wandb():
        report("the sweep gets no results, since W&B is not an online backend of this run")
    labels = _labels(settings, given, config)
    with tracking.lock:
        is_separate = any(not (other.is_finished or other.is_separate) for other in streams.own())
        state = RunState(labels, Path(settings.files_dir), bool(wandb.patched["tensorboard"]), config)
        resumed = None
        if labels["run_id"] or labels["fork"] or not is_separate:
            resumed = _continue_earlier_run(state, settings)
        stream = RunStream(state, is_separate=is_separate)
        run_id = stream.start(int(settings.resume_from.value) if settings.resume_from else None)
        if resumed and set(resumed.tags) - set(settings.run_tags or resumed.tags):
            stream.relabel(tags=settings.run_tags)  # On W&B, a resume's tags replace the earlier ones.
        streams.add(run_id or settings.run_id, stream)
    return StartedRun(stream, run_id, resumed)


def _continue_earlier_run(state: RunState, settings: Any) -> EarlierRun | None:
    """Lets `state` go on from the run that it continues. Returns it, if the script is to see it."""
    labels = state.labels
    point = settings.resume_from or settings.fork_from
    has_id = bool(point or labels["run_id"] or labels["outer_id"] or variable("run_id"))
    wanted_id = point.run if point else variable("run_id") or settings.run_id
    finished = None if point else _finished_here(labels["run_id"])
    earlier = _as_earlier(finished) if finished else _look_up(labels, point and int(point.value))
    if not earlier and has_id and (point or settings.resume):
        earlier = _on_the_server(settings, wanted_id)
        labels["fork"] = None
    if not tracking.is_made_by_script:  # Otherwise the script's tracker has chosen the run.
        _check(settings, wanted_id, is_known=has_id and bool(earlier))
    if not earlier:
        return None

    is_asked_for = has_id and (settings.resume or settings.resume_from)
    state.history.continue_at(int(point.value) + 1 if point else earlier.next_step)
    state.artifacts = finished.state.artifacts if finished else ArtifactVersions(earlier.artifacts)
    if is_asked_for or point:
        state.config = earlier.config | state.config
    if not is_asked_for:
        state.history.summary.inherit(earlier)
        return None
    if finished:
        state.history.summary = finished.state.history.summary
    else:
        state.history.summary.resume(earlier)
    return earlier


def _look_up(labels: Labels, up_to_step: int | None) -> EarlierRun | None:
    with contextlib.suppress(TrackerError):  # The labels are wrong, which the run's start will report.
        return tracking.look_up(labels, up_to_step)
    return None


def _check(settings: Any, run_id: str, *, is_known: bool) -> None:
    needs = {
        "resume='must'": settings.resume == "must",
        "resume_from": settings.resume_from,
        "fork_from": settings.fork_from,
    }
    for argument, is_given in needs.items():
        if is_given and not is_known:
            raise wandb.errors.UsageError(
                f"{argument} needs an earlier run, but the run {run_id!r} is not in {tracking.launch.root}. "
                "Check the id and --dir, or start a new run."
            )
    if settings.resume == "never" and is_known:
        raise wandb.errors.UsageError(
            f"resume='never' needs a new run, but the run {run_id!r} exists. "
            "Give another id, or use resume='allow'."
        )


def _labels(settings: Any, given: dict[str, Any], config: dict[str, Any]) -> Labels:
    """A RANKTRACK_ variable wins, since the launch line is all that the user edits."""
    # With resume="auto", the SDK has read the id from a file of its own, or has just written it there.
    is_scripts_id = (
        given.get("run_id") or settings.sweep_id or settings.resume_from or settings.resume == "auto"
    )
    outer_id = None if is_scripts_id else sdk.id_from_environment()
    fork = settings.fork_from
    mode = scripts_mode(given)
    scripts = {
        "backend": None if os.environ.get("WANDB_MODE") == "disabled" and not mode else "wandb",
        "project": None if settings.project == "uncategorized" else settings.project,
        "name": settings.run_name,
        "group": settings.run_group,
        "notes": settings.run_notes,
        "run_id": settings.run_id if is_scripts_id else None,
        "fork": fork and f"{fork.run}@{int(fork.value)}",
    }
    labels = {key: None if variable(key) else value for key, value in scripts.items()}
    options = {
        "entity": settings.entity,
        "job_type": settings.run_job_type,
        "mode": mode,
        "dir": given.get("root_dir") and str(Path(given["root_dir"]).absolute()),
        "settings": {key: given[key] for key in ("base_url", "api_key") if given.get(key)},
    }
    options = {key: value for key, value in options.items() if value}
    labels.update(outer_id=outer_id, tags=settings.run_tags, params=config, options={"wandb": options})
    if (
        tracking.launch.parent
        and not tracking.has_group
        and not (is_scripts_id or outer_id or variable("run_id"))
    ):
        labels["run_id"] = settings.run_id  # the tracker has none until it knows its rank
    return labels


def _finished_here(run_id: str | None) -> RunStream | None:
    """Its folder may not have all of it yet, or be on another node."""
    finished = [
        stream for stream in streams.own() if stream.is_finished and run_id and stream.run_id() == run_id
    ]
    return finished[-1] if finished else None


def _as_earlier(stream: RunStream) -> EarlierRun:
    state = stream.state
    return EarlierRun(
        run_id=str(stream.run_id()),
        **sdk.labels_of(state.attachment),
        next_step=stream.summary().get("_step", state.history.step - 1) + 1,
        config=state.config,
        last={},
        lowest={},
        highest={},
        annotated={},
        artifacts=[],
    )


def _on_the_server(settings: Any, run_id: str) -> EarlierRun | None:
    """A run that began without ranktrack, or on a disk that is gone. An outage counts as not knowing it."""
    found: list[EarlierRun] = []

    def fetch() -> None:
        try:
            run = sdk.fetch_run(settings, variable("project") or settings.project, run_id, _WAIT_FOR_SERVER)
            summary = dict(run.summary_metrics)
            earlier = EarlierRun(
                run_id=run_id,
                name=run.name,
                tags=list(run.tags or ()),
                notes=run.notes,
                next_step=summary.get("_step", -1) + 1,
                config=dict(run.config),
                last={key: value for key, value in summary.items() if key not in OWN_KEYS},
                lowest={},
                highest={},
                annotated={},
                artifacts=[],
            )
        except Exception:  # the SDK has no one error for a run that is not there
            return
        found.append(earlier)

    if reaches_wandb() and not sdk.is_offline(settings) and sdk.has_account(settings):
        thread = threading.Thread(target=fetch, name="ranktrack-wandb-resume", daemon=True)
        thread.start()
        thread.join(_WAIT_FOR_SERVER)
    return found[0] if found else None
