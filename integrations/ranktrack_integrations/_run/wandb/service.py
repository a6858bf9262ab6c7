"""Takes the place of the SDK's helper process, and passes what the SDK publishes on to the run's stream.

The SDK asks `Service` for an `Interface` at each `wandb.init`, and its `Run` then publishes to that. Both
classes have the methods that the SDK calls, by the SDK's names.
"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from ranktrack._model.earlier import EarlierRun
from ranktrack_integrations._run.patching import report, reporting
from ranktrack_integrations._run.wandb import sdk, starting, streams, values
from ranktrack_integrations._run.wandb.artifacts import PlainArtifact
from ranktrack_integrations._run.wandb.files import SaveCall
from ranktrack_integrations._run.wandb.history import WandbDefinition
from ranktrack_integrations._run.wandb.stream import RunStream
from ranktrack_integrations._run.wandb.summary import STATISTICS

_TABLE_TYPES = ("run_table", "wandb-run-incremental-table")
"""The types of the artifacts that the SDK makes for a logged table."""


class Service:
    """Takes the place of the SDK's connection to wandb-core.

    Any call that is not defined here starts the real wandb-core and goes to it, as the calls of `wandb.Api`
    do.
    """

    owns_service = True

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connect(), name)

    def inform_init(self, settings: Any, run_id: str) -> Any:
        """Returns what the new run is to publish to."""
        if not starting.is_tapped():
            return self._connect().inform_init(settings=settings, run_id=run_id)
        return Interface(run_id)

    def inform_attach(self, attach_id: str) -> tuple[Any, Any]:
        """Returns the settings and the interface for a run that another process has started."""
        try:
            attachment, _ = streams.ask(attach_id, RunStream.attachment)
        except (OSError, EOFError):
            return self._connect().inform_attach(attach_id=attach_id)  # type: ignore[no-any-return]
        assert attachment
        return sdk.pb_settings.Settings.FromString(attachment.settings), Interface(attach_id)

    def inform_finish(self, run_id: str) -> None:
        if sdk.has_core():
            self._connect().inform_finish(run_id=run_id)


class Interface(sdk.InterfaceShared):
    """What a real `wandb.Run` publishes to. The script's threads call it.

    It keeps only the key by which `streams` finds the run, so it works in a forked child too.
    """

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    # The SDK would encode these calls as protobuf records, but the tracker needs the objects themselves.

    def deliver_run(self, run: Any) -> Any:
        """Starts the run for `wandb.init`, and answers as W&B's server would."""
        result = sdk.pb.Result()
        settings = sdk.settings_of(run)
        config = sdk.decode_config(sdk.encode_config(sdk.config_of(run)))
        try:
            started = starting.start(settings, sdk.given_settings(), config)
        except wandb.errors.UsageError as error:
            result.run_result.error.code = sdk.pb.ErrorInfo.USAGE
            result.run_result.error.message = str(error)
            return sdk.ReadyResult(result)
        if started.run_id:
            sdk.change_id(run, started.run_id)
        self.key = settings.run_id
        record = self._describe_run(run, config, started.resumed)
        result.run_result.run.CopyFrom(record)
        started.stream.state.attachment = sdk.attachment(settings, record)
        started.stream.watch(Path(settings.files_dir), sdk.config_of(run))
        if settings.save_code and settings.program_abspath:
            with reporting("the script's code"):
                sdk.keep_program(settings)
        return sdk.ReadyResult(result)

    def _describe_run(self, run: Any, config: dict[str, Any], resumed: EarlierRun | None) -> Any:
        """Returns the server's record of a new run, from which the SDK takes a resumed run's labels."""
        settings = sdk.settings_of(run)
        record = self._make_run(run)
        record.ClearField("config")
        if resumed:
            record.resumed = not settings.resume_from
            record.display_name = record.display_name or resumed.name or ""
            record.notes = record.notes or resumed.notes or ""
            record.tags[:] = list(record.tags) or resumed.tags
            missing = {key: value for key, value in resumed.config.items() if key not in config}
            self._fill_config(record, missing)
        if not sdk.is_offline(settings):  # W&B's server would make a name up.
            record.display_name = record.display_name or settings.run_id
        return record

    def publish_run(self, run: Any) -> None:
        """Passes on a new `run.name`, `run.tags` or `run.notes`."""
        streams.tell(
            self.key, RunStream.update_record, sdk.attachment(sdk.settings_of(run), self._make_run(run))
        )

    def publish_config(self, data: Any = None, key: Any = None, val: Any = None) -> None:
        changed = dict(data or {})
        if isinstance(key, str):  # A nested key is the SDK's own, under `_wandb`.
            changed[key] = val
        streams.tell(self.key, RunStream.update_config, sdk.decode_config(sdk.encode_config(changed)))

    def publish_partial_history(
        self,
        run: Any,
        data: dict[str, Any],
        user_step: int,
        step: int | None = None,
        flush: bool | None = None,
        publish_step: bool = True,
    ) -> None:
        """Passes on one call of `wandb.log`."""
        row, items = values.of_row(run, data, user_step)
        row.setdefault(("_timestamp",), time.time())
        if not publish_step or (step is not None and sdk.is_shared(sdk.settings_of(run))):
            step = None
        elif step is not None and type(step) is not int:
            step = sdk.pb.HistoryStep(num=step).num  # This raises for a step that W&B refuses.
        self._send(items, RunStream.log, row, items, step, flush)

    def publish_summary(self, run: Any, summary_record: Any) -> None:
        """Passes on an assignment to `run.summary`, or a deletion from it."""
        changed = {}
        items = []
        for update in summary_record.update:
            path = tuple(update.key)
            encoded, found = values.of_summary(run, path, update.value)
            changed[path] = encoded
            items += found
        removed = [tuple(item.key) for item in summary_record.remove]
        self._send(items, RunStream.change_summary, changed, removed, items)

    def publish_artifact(self, run: Any, artifact: Any, aliases: Any, *_: Any, **__: Any) -> None:
        """Stores an artifact with the run's files, and tells the SDK that it has been uploaded."""
        version = 0
        if artifact.type not in _TABLE_TYPES and artifact.is_draft():  # A table's rows come with its `log`.
            with reporting(f"the artifact {artifact.name!r}"):
                version = streams.ask(self.key, RunStream.add_artifact, _as_plain(artifact, aliases))
        settings = sdk.settings_of(run)
        sdk.mark_logged(artifact, settings.entity, settings.project, version, list(aliases))

    def publish_python_packages(self, working_set: Any) -> None:
        """Does nothing: listing the packages is slow, and the tracker has its own provenance."""

    def publish_saved(self, saved: SaveCall) -> None:
        """Passes on a call of `wandb.save`.

        The tap calls it, since the SDK's own record lacks the pattern.
        """
        streams.tell(self.key, RunStream.save, saved)

    def _send(self, items: list[values.LoggedObject], method: Any, *args: Any) -> None:
        """Calls a method of the stream that logs `items`.

        A child's temporary files end with it, so it waits until its parent has copied any that the items
        have.
        """
        if any(item.has_files for item in items):
            with reporting("a logged file"):
                streams.ask(self.key, method, *args)
        else:
            streams.tell(self.key, method, *args)

    # Every other call comes as a protobuf record.

    def _publish(self, record: Any, *, nowait: bool = False) -> None:
        """Takes a record to which the SDK expects no answer."""
        match record.WhichOneof("record_type"):
            case "metric":
                metric = record.metric
                kinds = frozenset(kind for kind in (*STATISTICS, "none") if getattr(metric.summary, kind))
                definition = WandbDefinition(metric.step_metric or None, metric.options.step_sync, kinds)
                name = metric.name or metric.glob_name
                streams.tell(self.key, RunStream.define, name, definition, metric._control.overwrite)
            case "alert":
                alert = record.alert
                pause = alert.wait_duration / 1000  # The SDK gives milliseconds.
                streams.tell(self.key, RunStream.alert, alert.title, alert.text, alert.level.lower(), pause)
            case "output_logger":
                sys.stderr.write(record.output_logger.line)
            case "preempting":
                report("W&B's mark_preempting is not carried over")

    def _deliver(self, record: Any) -> Any:
        """Answers a request. One that is not named here gets an empty answer, which the SDK accepts."""
        result = sdk.pb.Result()
        if record.HasField("exit"):
            with reporting("the end of the run"):
                streams.finish(self.key, record.exit.exit_code)
        with contextlib.suppress(OSError, EOFError):  # The parent has gone.
            match record.request.WhichOneof("request_type"):
                case "history_step":
                    result.response.history_step_response.step = streams.ask(self.key, RunStream.step)
                case "get_summary":
                    for key, value in streams.ask(self.key, RunStream.summary).items():
                        result.response.get_summary_response.item.add(key=key, value_json=json.dumps(value))
                case "attach":
                    attachment, config = streams.ask(self.key, RunStream.attachment)
                    assert attachment
                    result.response.attach_response.run.MergeFromString(attachment.record)
                    self._fill_config(result.response.attach_response.run, config)
        return sdk.ReadyResult(result)

    async def deliver_async(self, record: Any) -> Any:
        return self._deliver(record)

    def _fill_config(self, record: Any, config: dict[str, Any]) -> None:
        for key, value in config.items():
            record.config.update.add(key=key, value_json=json.dumps({"value": value}, default=str))


def interface_of(run: Any) -> Interface | None:
    """Returns the run's interface, or None for a run that is disabled or goes to W&B itself."""
    interface = sdk.interface_of(run)
    return interface if isinstance(interface, Interface) else None


def _as_plain(artifact: Any, aliases: list[str]) -> PlainArtifact:
    entries = artifact.manifest.entries.values()
    about = {
        "type": artifact.type,
        "digest": artifact.digest,
        "description": artifact.description,
        "metadata": dict(artifact.metadata),
        "references": sdk.references_of(artifact),
    }
    return PlainArtifact(
        name=artifact.name,
        files={
            str(entry.path): str(Path(entry.local_path).absolute()) for entry in entries if entry.local_path
        },
        aliases=frozenset(aliases) - {"latest"},
        about=json.loads(json.dumps(about, default=str)),
        is_part=bool(artifact.distributed_id),
    )
