"""Puts the tap's hooks into W&B's SDK.

The main hook puts `Service` in the place of the SDK's helper process. Each of the others replaces one use of
W&B's server, so that a script needs no account and no network. `wandb.Api` and sweeps still talk to W&B, and
so does `use_artifact` for what no run has.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import wandb

from ranktrack import TrackerError
from ranktrack._model.entries import ReferenceEntry
from ranktrack._model.secrets import process_masker
from ranktrack_integrations._run import parent
from ranktrack_integrations._run.patching import report, reporting, wrap
from ranktrack_integrations._run.tracking import tracking, variable
from ranktrack_integrations._run.wandb import artifacts, sdk, starting, streams
from ranktrack_integrations._run.wandb.files import SaveCall
from ranktrack_integrations._run.wandb.service import Interface, Service, interface_of
from ranktrack_integrations._run.wandb.stream import RunStream

Original = Callable[..., Any]

_BACKENDS_WITHOUT_PAGE = {"local", "disabled", "none", "off", "webhook"}
_unpickled: set[str] = set()
"""The keys of the runs that another process has pickled and handed to this one."""


def install() -> None:
    """Installs all hooks. Raises `TrackerError`, and installs none, if this version of the SDK lacks one."""
    sdk.check_hooks()
    sdk.hook("connect", lambda connect, setup: Service(functools.partial(connect, setup)))
    sdk.hook("connection", lambda connection, setup: Service(functools.partial(connection, setup)))
    sdk.hook("teardown", _teardown)
    sdk.hook("log in for init", _log_in_for_init)
    sdk.hook("take key", _take_key)
    sdk.hook("make settings", _make_settings)
    sdk.hook("newest version on the server", _newest_version)
    sdk.hook("print header", _unless_tapped)
    sdk.hook("capture console", _unless_tapped)
    sdk.hook("print footer", _print_footer)
    sdk.hook("unpickle run", _unpickle_run)
    sdk.hook("save", _if_tapped(_save))
    sdk.hook("publish media", _if_tapped(_publish_media))
    sdk.hook("log artifact", _if_tapped(_log_artifact))
    sdk.hook("stage file", sdk.stage_file)
    sdk.hook("fetch logged artifact", sdk.fill_in_logged)
    sdk.hook("download artifact", sdk.download)
    sdk.hook("download entry", sdk.download_entry)
    sdk.hook("update artifact", _update_artifact)
    sdk.hook("restore", _restore)
    wrap(wandb, "restore", _restore)
    wrap(wandb, "login", _login)
    wrap(wandb.Run, "use_artifact", _if_tapped(_use_artifact))
    wrap(wandb.Run, "use_model", _if_tapped(_use_model))
    wrap(wandb.Run, "link_artifact", _if_tapped(_link_artifact))
    wrap(wandb.Run, "link_model", _if_tapped(_link_model))
    for name, read in {"id": _id, "entity": _entity, "path": _path, "url": _url}.items():
        _wrap_property(name, read)


def take_over_parents_run() -> None:
    """Lets rank 0 take over a W&B run that it has from its parent. The other ranks then follow it."""
    if not (tracking.launch.parent and tracking.tracker and tracking.tracker.is_writer):
        return
    inherited_key = sdk.key_of_open(wandb.run) if wandb.run else None
    for key in filter(None, {*_unpickled, inherited_key}):
        with reporting("the parent's W&B run"):
            streams.find(key)


def flush() -> None:
    """Stores what the runs hold back, since the script has ended.

    The uncommitted row of the process's run stays, because an exit hook may add to it. The tracker asks for
    it as it ends, which the tracker of a separate run does not.
    """
    for stream in streams.own():
        if stream.is_separate:
            stream.store_the_rest()
        else:
            stream.store_changes()


def _if_tapped(hook: Original) -> Original:
    """Returns a wrapper for a method of `Run` that calls `hook` only for a run that the tap has.

    The hook gets the original, the run's interface, and then the arguments.
    """

    def choose(original: Original, run: Any, *args: Any, **kwargs: Any) -> Any:
        sdk.attach_if_needed(run)
        interface = interface_of(run)
        if interface:
            return hook(original, interface, run, *args, **kwargs)
        return original(run, *args, **kwargs)

    return choose


def _unless_tapped(original: Original, run: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps a method of `Run` that is to do nothing for a run that the tap has."""
    if not interface_of(run):
        original(run, *args, **kwargs)


# The start and the end


def _log_in_for_init(log_in: Original, *args: Any) -> None:
    """Skips the login of `wandb.init`. The W&B backend logs in for itself, and waits if it cannot."""
    if not starting.is_tapped():
        log_in(*args)


def _login(login: Original, *args: Any, **kwargs: Any) -> Any:
    """Wraps `wandb.login`, which does nothing unless W&B is among the backends."""
    process_masker.remember([inspect.signature(login).bind(*args, **kwargs).arguments.get("key")])
    return login(*args, **kwargs) if starting.reaches_wandb() or sdk.is_offline() else True


def _take_key(take: Original, *args: Any, **kwargs: Any) -> None:
    """Tells the masker of an API key.

    Every key passes here, whether from `wandb.Api`, `wandb.setup` or netrc.
    """
    process_masker.remember([kwargs.get("api_key")])
    take(*args, **kwargs)


def _make_settings(make: Original, init: Any, given: Any) -> Any:
    """Notes the arguments of `wandb.init`, and decides whether the run is disabled.

    Only the script can disable a run. WANDB_MODE=disabled from the shell turns off just the W&B backend, and
    the script then sees an offline run.
    """
    settings, warnings = make(init, given)
    process_masker.remember([settings.api_key])
    sdk.note_given_settings(given)
    if starting.is_tapped():
        mode = starting.scripts_mode(sdk.given_settings())
        if mode == "disabled":
            settings.mode = mode
        elif not mode and settings.mode == tracking.launch.wandb_mode == "disabled":
            settings.mode = "offline"
    return settings, warnings


def _newest_version(ask_server: Original) -> Any:
    """Answers for the server that this SDK is new enough."""
    return wandb.__version__ if starting.is_tapped() else ask_server()


def _print_footer(print_footer: Original, *args: Any, **kwargs: Any) -> None:
    """Leaves W&B's footer out, since it would tell the user to sync a file that does not exist."""
    if not starting.is_tapped():
        print_footer(*args, **kwargs)


def _teardown(teardown: Original, setup: Any, exit_code: int | None = None) -> None:
    """Finishes this process's runs at `wandb.teardown`, as wandb-core would."""
    parent.catch_up()
    for stream in streams.own():
        with reporting("the end of the run"):
            stream.finish(exit_code or 0)
    teardown(setup, exit_code=exit_code)


def _unpickle_run(set_state: Original, run: Any, state: Any) -> None:
    set_state(run, state)
    key = sdk.key_of_open(run)
    if key:
        _unpickled.add(key)


# What W&B's server would tell


def _wrap_property(name: str, read: Callable[[Interface, Any, Any], Any]) -> None:
    """Replaces a property of `Run`. `read` gets the interface, the run and the SDK's own value."""
    original = vars(wandb.Run)[name]

    @functools.wraps(original.fget)
    def get(run: Any) -> Any:
        value = original.fget(run)
        interface = interface_of(run)
        if interface:
            with reporting(f"run.{name}"):
                return read(interface, run, value)
        return value

    setattr(wandb.Run, name, original.getter(get))


def _id(interface: Interface, run: Any, own: str) -> str:
    stream = streams.own_by_key(interface.key)
    if stream:
        return stream.run_id() or own
    return own


def _path(interface: Interface, run: Any, own: str) -> str:
    return "/".join(filter(None, [run.entity, run.project, run.id]))


def _entity(interface: Interface, run: Any, own: str) -> str:
    """Returns the run's entity. Only the W&B backend knows the account's default, from the run's page."""
    if own or run.offline or not (starting.reaches_wandb() and sdk.has_account(sdk.settings_of(run))):
        return own
    page = urlsplit(streams.ask(interface.key, RunStream.urls, True).get("wandb", ""))
    if not page.scheme.startswith("http"):
        return own
    return unquote(page.path.split("/")[-4])  # The path ends with ENTITY/PROJECT/runs/ID.


def _url(interface: Interface, run: Any, own: str | None) -> str | None:
    """Returns the run's page on a backend, or else the URL of the run's folder."""
    if run.offline:
        return own
    backends = starting.chosen_backends() or {"wandb"}
    expects_page = starting.is_online() and bool(backends - _BACKENDS_WITHOUT_PAGE)
    urls = streams.ask(interface.key, RunStream.urls, expects_page)
    pages = (url for url in [urls.get("wandb", ""), *urls.values()] if url.startswith("http"))
    return next(pages, Path(tracking.launch.root, run.id).as_uri())


# Files


def _save(
    save: Original, interface: Interface, run: Any, pattern: Any, base: Any, policy: str, is_glob: bool = True
) -> Any:
    """Wraps `wandb.save`, and passes its pattern on, since later files may match it."""
    links = save(run, pattern, base, policy, is_glob)
    text = str(pattern) if is_glob else glob.escape(str(pattern))
    folder = Path(run.dir)
    interface.publish_saved(SaveCall(text, folder if pattern.is_relative_to(folder) else Path(base), policy))
    return links


def _publish_media(_: Original, interface: Interface, run: Any, name: str) -> None:
    """Keeps the file of a logged image or table from being stored again as a file of `run.dir`."""
    streams.tell(interface.key, RunStream.leave_out, Path(run.dir, name))


def _restore(restore: Original, *args: Any, **kwargs: Any) -> Any:
    """Wraps `wandb.restore`, and looks in the run's folder first.

    A file that a launched script has saved is there, and is no file of the run on W&B.
    """
    call = inspect.signature(restore).bind(*args, **kwargs).arguments
    run = wandb.run if wandb.run and interface_of(wandb.run) else None
    run_path = call.get("run_path") or (run.id if run else "")
    stored = tracking.launch.read_run(run_path.rpartition("/")[2])
    if not stored:
        return restore(*args, **kwargs)
    path = Path(call.get("root") or (run.dir if run else Path.cwd()), call["name"])
    if call["name"] in stored.artifacts and (call.get("replace") or not path.exists()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        shutil.copy(stored.artifacts[call["name"]], path)
    if path.exists():
        return path.open()
    if starting.reaches_wandb():
        return restore(*args, **kwargs)
    raise ValueError(f"File {call['name']} not found in {run_path}.")


# Artifacts. What the tap leaves to an offline or finished run, that refuses without asking the server.


def _log_artifact(log: Original, _: Interface, run: Any, *args: Any, **kwargs: Any) -> Any:
    return log(sdk.twin(run, "offline"), *args, **kwargs)


def _use_artifact(use: Original, interface: Interface, run: Any, *args: Any, **kwargs: Any) -> Any:
    """Finds an artifact in the runs, or else on W&B, where the use is not recorded."""
    call = inspect.signature(use).bind(run, *args, **kwargs).arguments
    wanted = call["artifact_or_name"]
    if not sdk.key_of_open(run) or not isinstance(wanted, str | wandb.Artifact):
        return use(run, *args, **kwargs)
    if isinstance(wanted, wandb.Artifact):
        if wanted.is_draft() and not sdk.was_logged_here(wanted):
            run.log_artifact(wanted, aliases=call.get("aliases"))
        if sdk.was_logged_here(wanted):
            with reporting("the use of an artifact"):
                _stored_artifact(interface, run, wanted.wait().qualified_name.lstrip("/"), None)
        return wanted.wait()
    try:
        return _stored_artifact(interface, run, wanted, call.get("type"))
    except TrackerError as error:
        raise wandb.errors.CommError(str(error)) from None
    except artifacts.NotStored as error:
        if run.offline:
            return use(run, *args, **kwargs)
        not_stored = str(error)
    settings = sdk.settings_of(run)
    if not sdk.has_account(settings):
        raise wandb.errors.CommError(f"{not_stored}. To fetch it from W&B, log in there")
    report("use_artifact fetches from W&B what no run has, but the run does not record that it did")
    try:
        return sdk.api(settings).artifact(wanted, call.get("type"))
    except wandb.errors.CommError as error:
        raise wandb.errors.CommError(f"{not_stored}. W&B says: {error}") from None


def _use_model(use: Original, _: Interface, run: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets an offline run look for the model in the runs, before the SDK refuses the call."""
    if run.offline:
        online = sdk.twin(run, "online")
        online.use_artifact = run.use_artifact
        with contextlib.suppress(TypeError):  # This is how `use_artifact` refuses what no run has.
            return use(online, *args, **kwargs)
    return use(run, *args, **kwargs)


def _stored_artifact(interface: Interface, run: Any, wanted: str, wanted_type: str | None) -> Any:
    """Returns the artifact that a run has as [[ENTITY/]PROJECT/]NAME[:VERSION], and records its use."""
    settings = sdk.settings_of(run)
    entity = settings.entity
    if wanted.count("/") > 1:
        entity, wanted = wanted.split("/", 1)
    if settings.entity not in (None, entity):
        raise artifacts.NotStored(f"the artifact {wanted!r} is of another entity than this run")
    streams.ask(interface.key, RunStream.wait_until_stored)
    project = variable("project") or settings.project
    role = streams.ask(interface.key, RunStream.role)
    stored = artifacts.find(wanted, Path(tracking.launch.root), run.id, project, role)
    version = stored.version
    # An artifact that was not logged through W&B has no type.
    about = {"type": wanted_type or "model"} | version.entry.about
    if wanted_type not in (None, about["type"]):
        raise ValueError(
            f"Supplied type {wanted_type} does not match type {about['type']} of artifact {wanted}"
        )
    location = streams.ask(interface.key, RunStream.use_artifact, stored.run, stored.name, version.label)
    is_reference = isinstance(version.entry, ReferenceEntry) and about.get("references")
    artifact = sdk.rebuild(version.entry.name, str(location) if is_reference else location, about)
    sdk.mark_logged(artifact, entity, stored.project or project, version.number, stored.aliases)
    return artifact.wait()


def _link_artifact(link: Original, _: Interface, run: Any, artifact: Any, *args: Any, **kwargs: Any) -> Any:
    """Stores an artifact that is not on W&B with the run's files, since no registry can link to it."""
    is_on_wandb = not (artifact.is_draft() or sdk.was_logged_here(artifact))
    if run.offline or not sdk.key_of_open(run) or is_on_wandb:
        return link(run, artifact, *args, **kwargs)
    report("W&B's link_artifact is not carried over: the artifact is stored with the run's files")
    if not sdk.was_logged_here(artifact):
        run.log_artifact(artifact)
    return artifact.wait()


def _link_model(link: Original, _: Interface, run: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(link).bind(run, *args, **kwargs).arguments
    if run.offline or not sdk.key_of_open(run):
        return link(run, *args, **kwargs)
    artifact = run.log_artifact(call["path"], call.get("name"), "model")
    return run.link_artifact(artifact, call["registered_model_name"], call.get("aliases"))


def _update_artifact(update: Original, artifact: Any) -> None:
    if sdk.was_logged_here(artifact):
        report("changing an artifact after log_artifact is not carried over")
    else:
        update(artifact)
