"""Comet's private API, and all of it that we use.

Online, the SDK's background sender drops a batch that is answered with 500 and still reports a
successful flush. So data goes through the synchronous calls beneath that sender, which raise.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ranktrack._model.backend import KindRefused
from ranktrack._model.records import Console, Point, Status
from ranktrack.backends._files import temporary_file

Metadata = dict[str, Any] | None
_ERRORS = {"failed": "The run failed.", "killed": "The run was killed."}
"""Comet has one state for both endings, so the error's text tells them apart."""
_LIMIT_CODES = 7000001, 7000012, 7000013, 7000018
"""The `sdk_error_code` for too many images, texts, histograms and videos.

They come with the status of a rate limit, so only the code tells them from one.
"""


class LimitReached(KindRefused):
    """The experiment has as many assets of one type as Comet allows."""


class CometServer:
    """The sink of an online experiment.

    Each call returns when the server has answered that it has the data.
    """

    def __init__(self, experiment: Any) -> None:
        self._experiment = experiment
        self._key = experiment.get_key()
        self._connection = experiment.connection
        self._rest = experiment.rest_api_client
        self._figure_numbers = itertools.count()

    def points(self, points: Sequence[Point], keys: Mapping[str, str]) -> None:
        self._connection.log_metrics_batch(_batch(_metric_messages(points, keys)))

    def params(self, values: Mapping[str, Any], time: float) -> None:
        self._connection.log_parameters_batch(_batch(_param_messages(values, time)))

    def console(self, records: Sequence[Console]) -> None:
        self._rest.send_stdout_batch(_batch(_console_messages(records)), self._key, timestamp=records[0].time)

    def other(self, key: str, value: str) -> None:
        """Sets an entry on the experiment's "Other" tab."""
        self._rest.log_experiment_other(self._key, key, value)

    def tags(self, tags: list[str]) -> None:
        self._rest.add_experiment_tags(self._key, tags)

    def untag(self, tag: str) -> None:
        self._rest.delete_experiment_tags(self._key, [tag])

    def file(
        self,
        path: Path,
        name: str,
        kind: str | None = None,
        step: int | None = None,
        metadata: Metadata = None,
        *,
        overwrite: bool = True,
    ) -> None:
        """Uploads a file as an asset. `kind` is Comet's type of asset, which decides where it is shown."""
        params = {"fileName": name, "type": kind, "step": step, "overwrite": overwrite}
        params |= {"assetId": uuid.uuid4().hex, "extension": Path(name).suffix[1:] or None}
        self._upload(kind or "asset", params, metadata, file_path=str(path))

    def image(self, path: Path, name: str, step: int, metadata: Metadata) -> None:
        params = {"figName": name, "step": step, "overwrite": False}
        params |= {"imageId": uuid.uuid4().hex, "figCounter": next(self._figure_numbers)}
        self._upload("visualization", params, metadata, file_path=str(path))

    def link(self, uri: str, name: str) -> None:
        """Adds an asset that stays at its URI."""
        params = {"fileName": name, "isRemote": True, "overwrite": True, "assetId": uuid.uuid4().hex}
        self._upload("asset", params, None, remote_uri=uri)

    def html(self, page: str) -> None:
        self._rest.log_experiment_html(self._key, page)

    def file_names(self) -> list[str]:
        return [asset["fileName"] for asset in self._rest.get_experiment_asset_list(self._key) or ()]

    def count_texts(self) -> int:
        return len(self._rest.get_experiment_asset_list(self._key, asset_type="text-sample") or ())

    def text(self, text: str, name: str) -> None:
        with temporary_file(text.encode(), "text") as file:
            self.file(file, name, "text-sample", metadata={"name": name}, overwrite=False)

    def close(self, status: Status) -> None:
        end(self._experiment)
        error = _ERRORS.get(status)
        self._rest.update_experiment_error_status(self._key, status == "running", error, bool(error))

    def _upload(self, kind: str, params: dict[str, Any], metadata: Metadata, **content: str) -> None:
        """Uploads as the SDK's own thread does, since the REST API takes only 15,000 requests an hour."""
        from comet_ml.exceptions import CometRestApiException

        try:
            uploads: Any = importlib.import_module("comet_ml.connection.connection_upload")
        except ModuleNotFoundError:  # In comet-ml 3.49 the module is a level higher.
            uploads = importlib.import_module("comet_ml.connection_upload")
        experiment = self._experiment
        options = SimpleNamespace(
            experiment_id=self._key,
            project_id=experiment.project_id,
            api_key=experiment.api_key,
            additional_params=params | {"runId": experiment.run_id},
        )
        query, headers = uploads._prepare_upload_params_and_headers(options)
        send = uploads.send_file if "file_path" in content else uploads.send_remote_asset
        response = send(
            self._connection.get_upload_url(kind),
            **content,
            params=query,
            headers=headers,
            timeout=experiment.config.get_int(None, "comet.timeout.file_upload"),
            session=self._rest.low_level_api_client.session,
            metadata=metadata,
        )
        if not response.ok:
            if any(b"%d" % code in response.content for code in _LIMIT_CODES):
                raise LimitReached(f"Comet keeps no more assets of the type {kind} in one experiment")
            raise CometRestApiException("POST", response)


class CometArchive:
    """The sink of an offline experiment. It fills one zip file, which is complete only after `close`."""

    def __init__(self, experiment: Any) -> None:
        self._experiment = experiment

    def points(self, points: Sequence[Point], keys: Mapping[str, str]) -> None:
        self._store(_metric_messages(points, keys))

    def params(self, values: Mapping[str, Any], time: float) -> None:
        self._store(_param_messages(values, time))

    def console(self, records: Sequence[Console]) -> None:
        self._store(_console_messages(records))

    def other(self, key: str, value: str) -> None:
        self._experiment.log_other(key, value)

    def tags(self, tags: list[str]) -> None:
        self._experiment.add_tags(tags)

    def file(
        self,
        path: Path,
        name: str,
        kind: str | None = None,
        step: int | None = None,
        metadata: Metadata = None,
        *,
        overwrite: bool = True,
    ) -> None:
        with self._at_step(step):
            how = {"asset_type": kind or "asset", "metadata": metadata}
            if self._experiment._log_asset(str(path), name, overwrite, **how) is None:
                raise ValueError(f"Comet refused the file {name!r}; it may be too large")

    def image(self, path: Path, name: str, step: int, metadata: Metadata) -> None:
        with self._at_step(step):
            stored = self._experiment.log_image(str(path), name, metadata=metadata)
        if stored is None:
            # The SDK has noted the refusal as the experiment's error, which would mark the run as failed.
            self._experiment.customer_error_reported = False
            self._experiment.customer_error_message = None
            raise ValueError(f"Comet refused the image {name!r}; it may be too large")

    def link(self, uri: str, name: str) -> None:
        self._experiment.log_remote_asset(uri, name, overwrite=True)

    def html(self, page: str) -> None:
        self._experiment.log_html(page)

    def file_names(self) -> list[str]:
        """Returns no names, because the files of earlier archives are out of reach."""
        return []

    def count_texts(self) -> int:
        """Counts the texts in the experiment's earlier archives, since they all join it."""
        count = 0
        for path in Path(self._experiment.offline_directory).glob(f"{self._experiment.get_key()}*.zip"):
            with (
                contextlib.suppress(OSError, KeyError, zipfile.BadZipFile),
                zipfile.ZipFile(path) as archive,
                archive.open("messages.json") as messages,
            ):
                count += sum(b'"text-sample"' in line for line in messages)
        return count

    def text(self, text: str, name: str) -> None:
        self._experiment.log_text(text, metadata={"name": name})

    def close(self, status: Status) -> None:
        experiment = self._experiment
        # So far this can only mean that the SDK's own thread failed to write something.
        problem = experiment.customer_error_message
        if status in _ERRORS:
            experiment._report_experiment_error(_ERRORS[status])
        if not end(experiment) or problem:
            raise BrokenPipeError(
                f"Comet could not write its offline archive. {problem or 'Is the disk full?'}"
            )

    @contextlib.contextmanager
    def _at_step(self, step: int | None) -> Iterator[None]:
        """Gives this step to the assets that are logged in the block.

        If the step were passed as an argument, the SDK would add a param `curr_step`, and keep the step for
        all later assets.
        """
        experiment = self._experiment
        before = experiment.curr_step
        experiment.curr_step = step
        experiment._set_step = lambda *args, **kwargs: None
        try:
            yield
        finally:
            experiment.curr_step = before
            del experiment._set_step

    def _store(self, messages: list[Any]) -> None:
        """Writes messages directly, since the SDK's queue has no bound and gives up on them after two
        minutes.
        """
        streamer = self._experiment.streamer
        for message in messages:
            if hasattr(streamer, "message_handler"):
                streamer.message_handler.handle(message, streamer._current_handler_context())
            else:  # comet-ml 3.49 has no message handler.
                streamer._process_message(message)


def resolve(options: Mapping[str, Any]) -> tuple[Any, str]:
    """Returns what `comet_ml.start` would make of its arguments, variables and files, and the server."""
    from comet_ml.comet_start.init_parameters import InitParameters
    from comet_ml.config import get_backend_address  # type: ignore[attr-defined]

    return InitParameters(**options), get_backend_address()


def end(experiment: Any) -> bool:
    """Ends the experiment, without the SDK's "process duration" metric, which would time the uploader."""
    experiment._log_metric = lambda *args, **kwargs: None
    return bool(experiment._on_end(wait=True))


def _metric_messages(points: Sequence[Point], keys: Mapping[str, str]) -> list[Any]:
    from comet_ml.messages import MetricMessage

    messages: list[Any] = [MetricMessage(timestamp=int(point.time * 1000)) for point in points]
    for message, point in zip(messages, points, strict=True):
        message.set_metric(keys[point.key], point.value, point.step)
    return messages


def _param_messages(values: Mapping[str, Any], time: float) -> list[Any]:
    from comet_ml.messages import ParameterMessage

    messages = [ParameterMessage(timestamp=int(time * 1000)) for _ in values]
    for message, (key, value) in zip(messages, values.items(), strict=True):
        put = message.set_params if isinstance(value, list) else message.set_param
        put(key, value, source="manual")
    return messages


def _console_messages(records: Sequence[Console]) -> list[Any]:
    from comet_ml.messages import StandardOutputMessage

    return [
        StandardOutputMessage(r.text, r.stream == "stderr", timestamp=int(r.time * 1000)) for r in records
    ]


def _batch(messages: list[Any]) -> list[Any]:
    from comet_ml.batch_utils import MessageBatchItem

    return [MessageBatchItem(message) for message in messages]
