"""Turns a call of `wandb.init` into a run's labels, and decides what the script learns of an earlier run.

The project, name, config, group, tags, notes and id go to every backend, and the entity, job type, mode and
dir to the W&B backend. An option of the launch line wins over the script's argument.

A script that asks to resume gets its config, summary and step back. If only a restart or `--run-id` continues
the run, the script sees a new run, in which just the step counter goes on.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import wandb

from ranktrack import TrackerError
from ranktrack._journal.layout import is_run
from ranktrack._journal.read.earlier import read_earlier
from ranktrack._journal.read.search import find_run
from ranktrack._model.earlier import EarlierRun
from ranktrack._runtime import timeouts
from ranktrack_integrations._run.patching import report
from ranktrack_integrations._run.tracking import tracking, variable
from ranktrack_integrations._run.trials import Labels
from ranktrack_integrations._run.wandb import attaching, sdk, streams
from ranktrack_integrations._run.wandb.artifacts import ArtifactVersions
from ranktrack_integrations._run.wandb.stream import RunState, RunStream
from ranktrack_integrations._run.wandb.summary import OWN_KEYS


class StartedRun(NamedTuple):
    """The result of `wandb.init`."""

    stream: RunStream
    run_id: str | None
    """The run's id, or None on a rank to which rank 0 has not yet sent it."""
    resumed: EarlierRun | None
    """The earlier run, if the script has asked for it."""


def chosen_backends() -> set[str]:
    """Returns the backends that the launch line or RANKTRACK_BACKEND names."""
    return {name.strip().lower() for name in (variable("backend") or "").split(",")} - {""}


def is_online() -> bool:
    return (variable("mode") or "online").lower() == "online"


def reaches_wandb() -> bool:
    """Whether the run is delivered to W&B while it runs. With no backend chosen, a W&B script's run is."""
    return is_online() and bool(not chosen_backends() or chosen_backends() & {"wandb", "w&b"})


def is_tapped() -> bool:
    """Whether the tap takes the next `wandb.init`.

    A script with its own tracker has chosen its backends, so its W&B calls are meant for W&B itself, unless
    the launch names a backend.
    """
    return not tracking.is_made_by_script or bool(chosen_backends())


def scripts_mode(given: dict[str, Any]) -> str | None:
    """Returns the mode that the script has chosen.

    One from before the launch concerns only the W&B backend.
    """
    mode = os.environ.get("WANDB_MODE")
    return given.get("mode") or (mode if mode != tracking.launch.wandb_mode else None)


def start(settings: Any, given: dict[str, Any], config: dict[str, Any]) -> StartedRun:
    """Starts the run for a call of `wandb.init`.

    `settings` are the run's, and `given` are those among them that the script passed. A run that starts while
    another is open, by `reinit="create_new"`, is separate: it belongs to this process alone. Raises
    `wandb.errors.UsageError` where W&B's server would refuse.
    """
    if settings.sweep_id and not reaches_wandb():
        report("the sweep gets no results, since W&B is not an online backend of this run")
    labels = _labels(settings, given, config)
    joined = _run_to_join(settings, labels)
    with tracking.lock:
        is_separate = any(not (other.is_finished or other.is_separate) for other in streams.own())
        syncs_tensorboard = bool(wandb.patched["tensorboard"])
        state = RunState(labels, Path(settings.files_dir), syncs_tensorboard, config, settings.run_job_type)
        resumed = None
        if joined:
            resumed = _attach(state, settings, given, joined)
        elif labels["run_id"] or labels["fork"] or not is_separate:
            resumed = _continue_earlier_run(state, settings, given)
        stream = RunStream(state, is_separate=is_separate)
        run_id = stream.start(int(settings.resume_from.value) if settings.resume_from else None)
        if resumed and set(resumed.tags) - set(settings.run_tags or resumed.tags):
            stream.relabel(tags=settings.run_tags)  # On W&B, a resume's tags replace the earlier ones.
        streams.add(run_id or settings.run_id, stream)
    return StartedRun(stream, run_id, resumed)


def _run_to_join(settings: Any, labels: Labels) -> Path | None:
    """Returns the run that `--attach` or a secondary's id names. It may wait, so no lock must be held."""
    root = Path(tracking.launch.root)
    given = variable("attach")
    run_id = variable("run_id") or labels["run_id"] or labels["outer_id"]
    if tracking.is_made_by_script:
        return None
    if given:
        run_dir = tracking.use().run_dir  # The tracker has found it, and "latest" may be another by now.
        with contextlib.suppress(TrackerError):  # A rank other than 0 need not see the folder.
            return run_dir or find_run(given, root)
        return root / given
    if run_id and not settings.x_primary and attaching.find_primary(run_id, labels):
        return root / run_id
    return None


def _attach(state: RunState, settings: Any, given: dict[str, Any], run: Path) -> EarlierRun | None:
    """Makes `state` add to a run. Returns that run if the script has asked to resume it."""
    state.labels = attaching.as_attached(state.labels, run, settings, given)
    own_part = _look_up(state.labels, None)
    state.history.continue_at(own_part.next_step if own_part else 0)
    if not (settings.resume and is_run(run)) or sdk.is_shared(settings):
        return None
    training = read_earlier(run)
    state.history.continue_at(training.next_step)
    state.history.summary.resume(training)
    state.config = training.config | state.config
    return training


def _continue_earlier_run(state: RunState, settings: Any, given: dict[str, Any]) -> EarlierRun | None:
    """Makes `state` go on from the run that it resumes, rewinds or forks, if there is one.

    Returns that run if the script has asked to resume it, and is therefore to see its labels and its config.
    """
    labels = state.labels
    branch_point = settings.resume_from or settings.fork_from
    has_id = bool(branch_point or labels["run_id"] or labels["outer_id"] or variable("run_id"))
    wanted_id = branch_point.run if branch_point else variable("run_id") or settings.run_id
    finished = None if branch_point else _finished_here(labels["run_id"])
    if finished:
        earlier: EarlierRun | None = _as_earlier(finished)
    else:
        earlier = _look_up(labels, int(branch_point.value) if branch_point else None)
    if not earlier and has_id and (branch_point or settings.resume):
        earlier = _on_the_server(settings, wanted_id)
        labels["fork"] = None
    if not tracking.is_made_by_script:  # Otherwise the script's tracker has chosen the run.
        _check_resume(settings, wanted_id, is_known=has_id and bool(earlier))
    if not earlier:
        return None

    folder = Path(tracking.launch.root, earlier.run_id)
    if has_id and not branch_point and attaching.is_another_job(folder, earlier, settings, given):
        tracking.leave_inherited_rank()
        return _attach(state, settings, given, folder)

    state.job_type = state.job_type or earlier.kept.get("job_type")
    is_asked_for = has_id and (settings.resume or settings.resume_from)
    state.history.continue_at(int(branch_point.value) + 1 if branch_point else earlier.next_step)
    state.artifacts = finished.state.artifacts if finished else ArtifactVersions(folder)
    if is_asked_for or branch_point:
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


def _check_resume(settings: Any, run_id: str, *, is_known: bool) -> None:
    """Raises W&B's error if the script's arguments need an earlier run and there is none, or the reverse."""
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
    """Returns the run's labels.

    A RANKTRACK_ variable wins, since the launch line is all that the user edits.
    """
    # With resume="auto", the SDK has read the id from a file of its own, or has just written it there.
    is_scripts_id = (
        given.get("run_id") or settings.sweep_id or settings.resume_from or settings.resume == "auto"
    )
    outer_id = None if is_scripts_id else sdk.id_from_environment()
    fork = settings.fork_from
    mode = scripts_mode(given)
    scripts_labels = {
        "backend": None if os.environ.get("WANDB_MODE") == "disabled" and not mode else "wandb",
        "project": None if settings.project == "uncategorized" else settings.project,
        "name": settings.run_name,
        "group": settings.run_group,
        "notes": settings.run_notes,
        "run_id": settings.run_id if is_scripts_id else None,
        "fork": fork and f"{fork.run}@{int(fork.value)}",
    }
    labels = {key: None if variable(key) else value for key, value in scripts_labels.items()}
    options = {
        "entity": settings.entity,
        "job_type": settings.run_job_type,
        "mode": "online" if sdk.is_shared(settings) else mode,  # One uploader delivers for all processes.
        "dir": given.get("root_dir") and str(Path(given["root_dir"]).absolute()),
        "settings": {key: given[key] for key in ("base_url", "api_key") if given.get(key)},
    }
    options = {key: value for key, value in options.items() if value}
    labels.update(outer_id=outer_id, tags=settings.run_tags, params=config, options={"wandb": options})
    has_id = is_scripts_id or outer_id or variable("run_id")
    if tracking.launch.parent and not tracking.has_group and not has_id:
        labels["run_id"] = settings.run_id  # The tracker has no id until it knows its rank.
    return labels


def _finished_here(run_id: str | None) -> RunStream | None:
    """Returns the stream in which this process has finished that run, if it has.

    The stream is asked because the run's folder may not have all of the run yet, or may be on another node.
    """
    finished = [
        stream for stream in streams.own() if stream.is_finished and run_id and stream.run_id() == run_id
    ]
    return finished[-1] if finished else None


def _as_earlier(stream: RunStream) -> EarlierRun:
    """Describes a stream's run as an earlier run. The caller takes the summary from the stream itself."""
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
        kept={"job_type": state.job_type},
    )


def _on_the_server(settings: Any, run_id: str) -> EarlierRun | None:
    """Asks W&B's server for a run that began without ranktrack, or on a disk that is gone.

    An outage counts as not knowing the run. The SDK retries for a long time, so a thread makes the call.
    """
    found: list[EarlierRun] = []

    def fetch() -> None:
        project = variable("project") or settings.project
        try:
            run = sdk.fetch_run(settings, project, run_id, math.ceil(timeouts.LAUNCHER_WANDB_SERVER))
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
        except Exception:  # The SDK has no single error for a run that is not there.
            return
        found.append(earlier)

    if reaches_wandb() and not sdk.is_offline(settings) and sdk.has_account(settings):
        thread = threading.Thread(target=fetch, name="ranktrack-wandb-resume", daemon=True)
        thread.start()
        thread.join(timeouts.LAUNCHER_WANDB_SERVER)
    return found[0] if found else None
