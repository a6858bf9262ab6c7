"""Stands in for `wandb.init`, and turns its arguments into a run's labels."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb

from ranktrack import TrackerError, list_runs
from ranktrack_integrations._run import tensorboard
from ranktrack_integrations._run.patching import wrap
from ranktrack_integrations._run.reports import report, reporting
from ranktrack_integrations._run.tracking import Labels, at_end, tracking, variable, when_grouped
from ranktrack_integrations._run.wandb import sdk
from ranktrack_integrations._run.wandb.earlier import find
from ranktrack_integrations._run.wandb.link import Link, parents_run
from ranktrack_integrations._run.wandb.run import TappedRun, chosen_backends, current, is_online


def install() -> None:
    wrap(wandb, "init", _init)
    wrap(wandb, "login", _login)
    wrap(wandb.Artifact, "save", _save_artifact)
    sdk.wrap_attach(_attach)
    when_grouped.append(_take_over)
    at_end.append(_store_the_rest)


def _store_the_rest() -> None:
    if run := current():
        run.store_the_rest()


def _take_over() -> None:
    """Rank 0 takes over a run that its parent has started, and the other ranks follow it."""
    if (run := current()) and run.link.is_foreign and tracking.tracker and tracking.tracker.is_writer:
        run.link.tracker()


def _login(login: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Without W&B among the backends, nobody needs an account."""
    return login(*args, **kwargs) if _reaches_wandb() else True


def _reaches_wandb() -> bool:
    return is_online() and bool(not chosen_backends() or chosen_backends() & {"wandb", "w&b"})


def _attach(attach: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lightning calls it in spawned ranks."""
    try:
        return tracking.ask_parent(parents_run)
    except (OSError, wandb.Error):
        return attach(*args, **kwargs)


def _save_artifact(save: Callable[..., None], artifact: Any, *args: Any, **kwargs: Any) -> None:
    if (run := current()) and artifact.is_draft():
        run.log_artifact(artifact)
    elif sdk.was_logged_by_us(artifact):
        report("changing an artifact after log_artifact is not carried over")
    else:
        save(artifact, *args, **kwargs)


class _Call:
    """What `wandb.init` was asked for, by argument, setting or variable."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, settings = arguments, arguments.get("settings") or {}
        self.settings = settings if isinstance(settings, dict) else settings.model_dump(exclude_unset=True)

    def explicit(self, argument: str, setting: str | None = None) -> Any:
        value = self.arguments.get(argument)
        return self.settings.get(setting or argument) if value is None else value

    def given(self, argument: str, setting: str, name: str) -> Any:
        value = self.explicit(argument, setting)
        return os.environ.get(name) or None if value is None else value

    @property
    def mode(self) -> str | None:
        """The script's choice. A variable from before the launch concerns only the W&B backend."""
        mode = os.environ.get("WANDB_MODE")
        return self.explicit("mode") or (mode if mode != tracking.launch.wandb_mode else None)


def _init(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with tracking.lock:
        return _init_alone(init, _Call(inspect.signature(init).bind(*args, **kwargs).arguments))


def _init_alone(init: Callable[..., Any], call: _Call) -> Any:
    if tracking.is_made_by_script and not chosen_backends():
        return init(**call.arguments)
    if call.mode == "disabled":
        return init(**{**call.arguments, "mode": "disabled"})
    if (previous := current()) and previous.is_live_here:
        match call.given("reinit", "reinit", "WANDB_REINIT"):
            case True | "finish_previous" | "true" | "True":
                previous.finish()
            case "create_new":
                report("a second run at the same time, by reinit='create_new', goes to W&B alone")
                return init(**call.arguments)
            case _:
                return previous

    # The SDK merges its files and variables, and raises for what it would refuse.
    disabled = init(**{**call.arguments, "mode": "disabled", "resume": "allow"})
    # A disabled run's config lacks the artifacts, and whatever stood at a key that a sweep sets.
    settings, config = disabled.settings, dict(disabled.config) | sdk.given_config(call.arguments)
    placeholders = {"project": "dummy", "entity": "dummy", "run_name": f"dummy-{disabled.id}"}
    for name, placeholder in placeholders.items():
        if getattr(settings, name) == placeholder:
            setattr(settings, name, None)
    settings.mode = "offline" if call.given("mode", "mode", "WANDB_MODE") == "offline" else "online"
    for name in ("monitor_gym", "save_code"):
        if call.explicit(name):
            report(f"wandb.init's {name} is not carried over")
    if settings.sweep_id and not _reaches_wandb():
        report("the sweep gets no results, since W&B is not an online backend of this run")
    run = _start(call, settings, config)
    sdk.set_current(run)
    return run


def _start(call: _Call, settings: Any, config: dict[str, Any]) -> TappedRun:
    labels, resume = _labels(call, settings), call.given("resume", "resume", "WANDB_RESUME")
    run_id = labels["run_id"] or variable("run_id")
    if resume in (True, "auto", "true") and not run_id:
        run_id = labels["run_id"] = _crashed_run(variable("project") or labels["project"])
    if tracking.launch.parent and not tracking.has_group and not run_id:
        labels["run_id"] = settings.run_id  # the tracker has none until it knows its rank
    rewind = settings.resume_from
    earlier = find(run_id) if (resume and resume != "never") or rewind else None
    root = Path(call.given("dir", "root_dir", "WANDB_DIR") or ".").absolute()
    folder = root / "wandb" / f"ranktrack-{time.strftime('%Y%m%d_%H%M%S')}-{settings.run_id}" / "files"
    run = TappedRun(settings, config, link := Link(labels), folder, earlier)
    if resume == "must" and not earlier:
        run.resumed = True
        report(f"the run {run_id!r} is not in {tracking.launch.root}, so its steps count from 0 again")
    syncs = call.given("sync_tensorboard", "sync_tensorboard", "WANDB_SYNC_TENSORBOARD")
    tensorboard.begin_wandb_run(syncs_tensorboard=bool(syncs or call.explicit("tensorboard")))
    try:
        tracker = link.tracker()
    except TrackerError as error:
        report(f"the labels of wandb.init are not carried over: {error}")
        link.labels = {"backend": None}
        tracker = link.tracker()
    with reporting("a label of wandb.init"):
        if tracking.is_made_by_script:
            report(
                "wandb.init joins the script's own tracker and keeps its labels: the keys begin with wandb/"
            )
            tracker.annotate(tags=labels["tags"] or (), notes=labels["notes"])
        if rewind:
            tracker.rewind(int(rewind.value))
        if point := rewind or settings.fork_from:
            link.history.resume_at(int(point.value) + 1)
    return run


def _labels(call: _Call, settings: Any) -> Labels:
    """A RANKTRACK_ variable wins, since the launch line is all that the user edits."""
    fork, rewind = settings.fork_from, settings.resume_from
    run_id = settings.run_id if settings.sweep_id else call.given("id", "run_id", "WANDB_RUN_ID")
    scripts = {
        "backend": None if os.environ.get("WANDB_MODE") == "disabled" and not call.mode else "wandb",
        "project": settings.project,
        "name": settings.run_name,
        "group": settings.run_group,
        "notes": settings.run_notes,
        "run_id": run_id or (rewind and rewind.run),
        "fork": fork and f"{fork.run}@{int(fork.value)}",
    }
    labels = {key: None if variable(key) else x for key, x in scripts.items()}
    root = call.explicit("dir", "root_dir")
    options = {
        "entity": settings.entity,
        "job_type": settings.run_job_type,
        "mode": call.mode,
        "dir": root and str(Path(root).absolute()),
        "settings": {key: call.settings[key] for key in ("base_url", "api_key") if call.settings.get(key)},
    }
    options = {key: value for key, value in options.items() if value}
    return labels | {"tags": settings.run_tags, "options": {"wandb": options}}


def _crashed_run(project: str | None) -> str | None:
    """For resume="auto": the project's last run, unless that has finished."""
    for run in reversed(list_runs(tracking.launch.root)):
        with suppress(TrackerError):  # it is gone: another job may just have given it an id
            if run.project == project and run.status != "running":
                return None if run.status == "finished" else run.id
    return None
