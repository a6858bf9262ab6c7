"""Delivers a run to MLflow, through `MlflowClient`. `ranktrack.backends` has the rules for all vendors.

MLFLOW_TRACKING_URI, its credential variables, MLFLOW_EXPERIMENT_NAME and MLFLOW_EXPERIMENT_ID apply. With
none, runs go to `mlflow.db` in the working directory. `options` takes `tracking_uri`, `experiment_id`,
`run_id`, `artifact_location` for a new experiment, and the other arguments of `MlflowClient`.

MLflow picks its own run id, so a run is found again by the tag `ranktrack.id` in its experiment. In a run
that you name by its MLflow id, no file that was there before is deleted. If that run has a console already,
ours goes to `console-HASH.log`.

| The run's       | On MLflow                                                                          |
|-----------------|------------------------------------------------------------------------------------|
| project, status | the experiment; `FINISHED`, `FAILED` or `KILLED`                                   |
| group, notes    | the tag `ranktrack.group`; the description, cut at 5,000 characters                |
| params          | params; a new value adds `KEY from UTC-TIME` and the tag `ranktrack.current.KEY`,  |
|                 | and a removed one changes to `(removed)`                                           |
| provenance      | the tags `ranktrack.*`, with a fork's RUN@STEP in `ranktrack.parent`               |
| console         | the artifact `console.log`, which may be a minute behind; after 4 MB, or 32 kB if  |
|                 | it grows slowly, it goes on in `console.2.log` and so on                           |
| points          | metrics, timed to 1 ms; an SQL store keeps infinity as the largest float           |
| x axes          | the step; they are named in the tags `ranktrack.x_axis.*`                          |
| summary         | the metrics `KEY.best` and `summary/KEY`, or the tag `ranktrack.summary.KEY`       |
| histograms      | the metrics `KEY/histogram.min`, `.p05`, `.p50`, `.p95`, `.max`, `.mean`, `.count` |
| artifacts       | artifacts, which the same name replaces                                            |
| references      | `ranktrack-references/NAME.txt`                                                    |
| texts, findings | `texts/NAME.txt`                                                                   |
| images          | the image grid, in `images/`; their captions are tables in `ranktrack-captions/`   |
| other media     | files in `ranktrack-media/`, with a caption in a `.txt` beside each                |
| tables          | logged tables in `ranktrack-tables/KEY/`                                           |

| MLflow's limit                         | What ranktrack does                                          |
|----------------------------------------|--------------------------------------------------------------|
| 1,000 points or 100 params a request   | sends one request at a time, so a retry repeats only that    |
| an answer of 429                       | waits for `Retry-After`, or 2 s                              |
| a quota, as on Databricks              | holds back that kind of record                               |
| the artifact store cannot be written   | holds back all that is stored as a file                      |
| it cannot overwrite, as on Azure ML    | stores a new version as in `model-UTC-TIME.pt`               |
| one tag lists about 45 parts of tables | leaves the oldest parts of the longest tables to be JSON     |
| PostgreSQL refuses NUL                 | spells that character out in params, tags and notes          |
| a list of runs shows the highest step  | logs a key's last value again there, if the run ends below   |
|                                        | that step after a resume, or after its axis has gone back    |

| A name of a        | Is renamed beyond    | And if it is or has                                        |
|--------------------|----------------------|------------------------------------------------------------|
| metric; param; tag | 250; 210; 250        | any but letters, digits, space and `_.-:/`; as a tag,      |
|                    | characters           | `mlflow.*` or `ranktrack.*`                                |
| artifact or text   | 200 bytes            | characters such as `#%?`; as an artifact, one of our files |
| table or media     | 150 bytes            | those characters; as a table, also a comma or a bracket    |
| image              | 100 characters       | any but ASCII letters, digits, space and `_.-/`            |

Repeating a write changes nothing, so a crash leaves no duplicates, except of a file in a store that cannot
overwrite.

In the code, `_store` finds the run and says what MLflow's errors mean, `_values` fits changing values into a
store that cannot change them, and `_artifacts` keeps files, tables and the console.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ranktrack._model.backend import KindRefused
from ranktrack._model.records import (
    Annotation,
    Artifact,
    Console,
    Distribution,
    Image,
    Input,
    Media,
    MetricDefinition,
    Notice,
    Params,
    Point,
    Provenance,
    Record,
    Reference,
    Rows,
    RunInfo,
    Status,
    Text,
    TrackerError,
)
from ranktrack.backends._conversions import (
    FindingTracker,
    axis_texts,
    histogram_scalars,
    lineage_texts,
    summary_points,
    summary_texts,
    under_aliases,
)
from ranktrack.backends._names import NOT_A_PATH, AdaptedNames, NameRule, digest, shorten
from ranktrack.backends._sdk import MLFLOW, OpensInBackground
from ranktrack.backends._tables import TableBuffer
from ranktrack.backends._text import verbatim, without_nul
from ranktrack.backends.mlflow._artifacts import LONGEST_TAG, ConsoleLog, MlflowFiles, TableFiles
from ranktrack.backends.mlflow._store import (
    ID,
    NAME,
    chosen_experiment,
    create_database,
    explained,
    find_or_create_run,
    given_run,
    outside_id,
    run_exists,
    stored_run,
    tracking_uri,
)
from ranktrack.backends.mlflow._values import CHANGED, ParamHistory, SummaryStamps, Timestamps, is_stored_as

if TYPE_CHECKING:
    from mlflow import MlflowClient

__all__ = ["MlflowBackend"]

_REFUSED = r"[^\w./: -]"
_KEY = NameRule("key", 250, _REFUSED, NOT_A_PATH)
_HISTOGRAM = NameRule("key", 230, _REFUSED, NOT_A_PATH)
"""A histogram's key is adapted before the names of its scalars are added, so that those stay together."""
_PARAM = NameRule("param", 210, _REFUSED, f"{NOT_A_PATH}|{CHANGED}")
"""A param's name leaves room for the time that `ParamHistory` may add."""
_TAG = NameRule("tag", 250, _REFUSED, rf"{NOT_A_PATH}|^(mlflow|ranktrack)\.")
_NOTES = "mlflow.note.content"
_CLAIMED_BY = "ranktrack.claimed_by"
"""The tag that names the run which has used a run id from outside."""
_DROPPED = "(removed)"
"""The value of a param that the run no longer has, since MLflow cannot delete one."""

_VARIABLES = {
    # The SDK would try each call for four minutes; the uploader tries again by itself, and tells the user.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    # Ending a run would print an emoji first, which raises unless the locale is UTF-8.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_PARAMS_PER_REQUEST = 100
"""MLflow's limit for one batch."""
_MOST_FAILURES = 5
"""If more values than this fail when they are sent one by one, the values are not the cause."""
_OUR_OPTIONS = ("tracking_uri", "run_id", "experiment_id", "artifact_location")
"""The options that this backend reads itself. All others go to `MlflowClient`."""


class MlflowBackend(OpensInBackground):
    """Delivers a run to one MLflow run. The uploader's thread calls it, and its file thread calls `write`.

    After `open`, `client` is the `MlflowClient` and `run_id` is MLflow's id of the run. Opening it sets
    shorter retries in the process's environment variables, unless those are set already.
    """

    url: str | None = None
    is_new_run = False
    points_per_write = 1000
    histograms_per_write = 100
    takes_axes_as_steps = True
    files_in_parallel = True

    def destination(self, info: RunInfo) -> str:
        MLFLOW.require()
        return f"{tracking_uri(info)} {given_run(info) or chosen_experiment(info)}"

    def has_run(self, info: RunInfo) -> bool:
        with explained(tracking_uri(info)):
            return run_exists(_client(info), info)

    def offered_id(self, info: RunInfo) -> str | None:
        return outside_id(info)

    def claimant(self, info: RunInfo) -> str | None:
        run_id = outside_id(info)
        with explained(tracking_uri(info)):
            run = stored_run(_client(info), run_id) if run_id else None
        return run.data.tags.get(_CLAIMED_BY) if run else None

    def open_ended(self, info: RunInfo) -> None:
        self.open(info, has_ended=True)

    def open(self, info: RunInfo, *, has_ended: bool = False) -> None:
        MLFLOW.require()
        uri = tracking_uri(info)
        self._uri = uri
        self._warn = info.warn
        self._tags = AdaptedNames(_TAG, info.warn)
        with explained(uri):
            self.client = _client(info)
            run = find_or_create_run(self.client, info)
            self.run_id = run.info.run_id
            name = info.name and AdaptedNames(NAME, info.warn)[info.name]
            self._stored_status = run.info.status if has_ended else "RUNNING"
            if not has_ended and (run.info.status != "RUNNING" or (name and name != run.info.run_name)):
                self.client.update_run(self.run_id, "RUNNING", name)

        # Console offsets count within one journal, and several journals may continue one MLflow run. The tag
        # "ranktrack.journal" names the one that writes `console.log`.
        journal = digest(f"{info.id} {info.time}")
        sent_tags = self._send_labels(info, run.data.tags, journal)
        is_first_journal = (sent_tags | run.data.tags)["ranktrack.journal"] == journal
        console_name = "console" if is_first_journal else f"console-{journal}"

        # A run counts as new if it is empty, since an earlier try may have created it and then failed.
        has_provenance = any(key.startswith("ranktrack.") and key not in sent_tags for key in run.data.tags)
        self.is_new_run = not (run.data.metrics or run.data.params or has_provenance)

        self._console = ConsoleLog(self.client, self.run_id, console_name)
        self._files = MlflowFiles(self.client, self.run_id, info.warn, is_shared=bool(given_run(info)))
        self._table_files = TableFiles(self.client, self.run_id, self._files, run.data.tags, info.warn)
        self._tables = TableBuffer(self._table_files, info.warn)
        self._findings = FindingTracker()
        self._summary_stamps = SummaryStamps(lambda key: self.client.get_metric_history(self.run_id, key))
        self._keys = AdaptedNames(_KEY, info.warn)
        self._param_keys = AdaptedNames(_PARAM, info.warn)
        self._histogram_keys = AdaptedNames(_HISTOGRAM, info.warn)
        self._params = ParamHistory(run.data.params)
        self._timestamps = Timestamps()
        self._is_hurried = False
        self._end_time_ms = 0
        """The time of the latest record, which becomes the run's end however late it is delivered."""
        if uri.startswith("http"):
            self.url = f"{uri.rstrip('/')}/#/experiments/{run.info.experiment_id}/runs/{self.run_id}"
        else:
            self.url = f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
        self._has_opened = True

    def write(self, records: Sequence[Record]) -> None:
        points = [record for record in records if isinstance(record, Point)]
        self._log_points(points, self._timestamps.of(points))
        self._log_histograms([record for record in records if isinstance(record, Distribution)])
        for record in records:
            if not isinstance(record, Point | Distribution):
                self._write_one(record)
        lines = [record for record in records if isinstance(record, Console)]
        if lines:
            with self._artifact_store():
                self._console.add(lines)
        if records:
            self._end_time_ms = max(self._end_time_ms, int(getattr(records[-1], "time", 0) * 1000))

    def flush(self) -> bool:
        """Stores the rows and the console text that are due. Returns whether nothing is held back."""
        are_rows_due = self._tables.is_due or self._is_hurried
        self._is_hurried = False
        if are_rows_due:
            self._flush_tables()
        # The console goes with the rows, or the two might never be confirmed together.
        with self._artifact_store():
            return self._console.flush(now=are_rows_due) and self._tables.is_empty

    def hurry(self) -> None:
        self._is_hurried = True

    def show_last_values(self, values: Mapping[str, float]) -> None:
        """Logs each value again at its key's highest step, unless the list of runs shows it already."""
        with explained(self._uri):
            data: Any = self.client.get_run(self.run_id).data
        shown = {metric.key: metric for metric in data.to_proto().metrics}
        points = []
        stamps = []
        for key, value in values.items():
            metric = shown.get(self._keys[key])
            if metric and not is_stored_as(value, metric.value):
                points.append(Point(key=key, step=metric.step, value=value, time=0))
                stamps.append(max(self._end_time_ms, metric.timestamp + 1))
        if points:
            self._log_points(points, stamps)

    def close(self, status: Status) -> None:
        # The status goes first, so that a failing artifact store cannot leave the run open.
        if status not in ("running", self._stored_status.lower()):
            with explained(self._uri):
                self.client.set_terminated(self.run_id, status.upper(), self._end_time_ms or None)
        self._flush_tables()
        try:
            with self._artifact_store():
                self._console.flush(now=True)
        finally:  # A refusal of the console alone would tell the uploader that the rows are stored.
            self._tables.require_stored()

    def _send_labels(self, info: RunInfo, stored: Mapping[str, str], journal: str) -> dict[str, str]:
        """Brings the tags that identify and describe the run up to date, and returns them all."""
        tags = {"ranktrack.id": ID.adapt(info.id), "ranktrack.journal": journal}
        if "ranktrack.journal" not in stored and given_run(info) and self._has_console_log():
            tags["ranktrack.journal"] = "none"  # The file is the user's, so no journal may continue it.
        if outside_id(info):
            tags[_CLAIMED_BY] = info.id
        tags |= {self._tags[tag]: "" for tag in info.tags}
        missing = {key: value for key, value in tags.items() if key not in stored}
        replaced = _notes(info.notes)
        if info.group:
            replaced["ranktrack.group"] = info.group
        self._set_first_tags(missing | replaced, info.id)
        with explained(self._uri):
            for tag in stored.keys() & map(_TAG.adapt, info.removed_tags):
                self.client.delete_tag(self.run_id, tag)
        return tags | replaced

    def _has_console_log(self) -> bool:
        try:
            with self._artifact_store():
                return any(file.path == "console.log" for file in self.client.list_artifacts(self.run_id))
        except KindRefused:  # A store that cannot be listed may have one.
            return True

    def _write_one(self, record: Record) -> None:
        """Writes a record that is sent by itself. `write` batches points, histograms and console text."""
        match record:
            case Params():
                self._log_params(record)
            case Provenance():
                self._set_our_tags(record.values)
            case MetricDefinition():
                self._set_our_tags(axis_texts(record))
            case Annotation():
                self._annotate(record)
            case Notice():
                self._set_finding_tag(*self._findings.tag(record))
                self._write_one(self._findings.text(record))
            case Input():
                self._set_our_tags(lineage_texts(record))
            case Artifact() | Reference():
                with self._artifact_store():
                    for each in under_aliases(record):
                        self._write_file(each)
                if lineage_texts(record):
                    self._set_our_tags(lineage_texts(record))
            case _:
                with self._artifact_store():
                    self._write_file(record)

    def _write_file(self, record: Record) -> None:
        """Writes a record that MLflow keeps among the run's artifacts."""
        match record:
            case Artifact():
                self._files.add_artifact(record)
            case Reference():
                self._files.add_reference(record)
            case Image():
                name = self._files.add_image(record)
                if record.caption:
                    self._tables.add(self._table_files.captioned(record, name))
            case Media():
                self._files.add_media(record)
            case Text():
                self._files.add_text(record)
            case Rows():
                self._tables.add(self._table_files.in_folder(record))

    def _flush_tables(self) -> None:
        with self._tables.kept_if_refused(), self._artifact_store():
            self._tables.flush()

    def _log_points(self, points: list[Point], stamps: list[int]) -> None:
        from mlflow.entities import Metric

        stamped = zip(points, stamps, strict=True)
        metrics = [Metric(self._keys[point.key], point.value, stamp, point.step) for point, stamp in stamped]
        with explained(self._uri):
            self.client.log_batch(self.run_id, metrics, synchronous=True)

    def _log_histograms(self, records: list[Distribution]) -> None:
        """Logs each histogram as a few scalars, since MLflow draws none."""
        renamed = [replace(record, key=self._histogram_keys[record.key]) for record in records]
        points = [point for record in renamed for point in histogram_scalars(record, is_drawn=False)]
        if points:
            self._log_points(points, [int(point.time * 1000) for point in points])

    def _annotate(self, record: Annotation) -> None:
        points = summary_points(record)
        with explained(self._uri):
            stamps = [self._summary_stamps.of(self._keys[point.key], point) for point in points]
        self._log_points(points, stamps)
        self._set_our_tags(summary_texts(record))
        self._set_tags({self._tags[tag]: "" for tag in record.tags} | _notes(record.notes))

    def _set_finding_tag(self, tag: str, is_wanted: bool) -> None:
        # The tag is set even before it is deleted, since deleting a tag that is not there fails.
        self._set_tags({tag: ""})
        if not is_wanted:
            with explained(self._uri):
                self.client.delete_tag(self.run_id, tag)

    def _set_our_tags(self, values: Mapping[str, str]) -> None:
        self._set_tags({_KEY.adapt(f"ranktrack.{key}"): value for key, value in values.items()})

    def _artifact_store(self) -> AbstractContextManager[None]:
        """Wraps calls to the artifact store, whose failure must not hold up the points."""
        return explained(self._uri, ask_server=lambda: self.client.get_run(self.run_id))

    def _set_first_tags(self, tags: dict[str, str], run_id: str) -> None:
        """Sets the tags of `open`.

        One that is rejected, in whatever way, must not keep the run from opening.
        """
        try:
            self._set_tags(tags)
        except (KindRefused, ConnectionError) as error:
            if isinstance(error, ConnectionError):
                self._send_tags({"ranktrack.id": ID.adapt(run_id)})  # This raises if no tag can be set.
            self._warn(f"skipped a tag: {error}")

    def _set_tags(self, tags: dict[str, str]) -> None:
        self._send_each("tag", tags, self._send_tags)

    def _send_each(self, what: str, values: dict[str, str], send: Callable[[dict[str, str]], None]) -> None:
        """Sends the values as a batch, and after a failure one by one, since one bad value rejects a
        batch.
        """
        try:
            send(values)
            return
        except (TrackerError, KindRefused, ConnectionError):
            with explained(self._uri):
                self.client.get_run(self.run_id)  # This raises if the cause is an outage.
        failures: list[Exception] = []
        for key, value in values.items():
            try:
                send({key: value})
            except TrackerError as error:
                self._warn(f"skipped the {what} {key!r}: {error}")
            except (KindRefused, ConnectionError) as error:
                failures.append(error)
                if len(failures) > _MOST_FAILURES:
                    break
        if failures:
            raise failures[0]

    def _send_tags(self, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        entities = [RunTag(key, shorten(without_nul(value), LONGEST_TAG)) for key, value in tags.items()]
        with explained(self._uri):
            self.client.log_batch(self.run_id, tags=entities, synchronous=True)

    def _log_params(self, record: Params) -> None:
        """Logs the params that are new or have changed. A failing batch does not stop the later ones."""
        values = {self._param_keys[key]: _DROPPED for key in record.dropped}
        values |= {self._param_keys[key]: without_nul(str(value)) for key, value in record.values.items()}
        entries = list(self._params.entries(values, record.time).items())
        changed = [key for key, _ in entries if key not in values]
        if changed:
            self._warn(
                f"MLflow cannot change a param, so a new value gets a key such as {changed[0]!r}, "
                "and the latest one is in a tag under 'ranktrack.current.'"
            )
        failures: list[Exception] = []
        for start in range(0, len(entries), _PARAMS_PER_REQUEST):
            batch = dict(entries[start : start + _PARAMS_PER_REQUEST])
            try:
                self._send_each("param", batch, self._send_params)
            except (KindRefused, ConnectionError) as error:
                failures.append(error)
        if failures:
            raise failures[0]
        current = self._params.current(values)
        if current:
            self._set_our_tags({f"current.{key}": value for key, value in current.items()})

    def _send_params(self, entries: dict[str, str]) -> None:
        from mlflow.entities import Param

        with explained(self._uri):
            params = [Param(*entry) for entry in entries.items()]
            self.client.log_batch(self.run_id, params=params, synchronous=True)
        self._params.add(entries)


def _client(info: RunInfo) -> MlflowClient:
    """Returns a client of the run's tracking store, and first creates that if it is a new SQLite file."""
    from mlflow import MlflowClient

    for variable, value in _VARIABLES.items():
        os.environ.setdefault(variable, value)
    uri = tracking_uri(info)
    create_database(uri)
    return MlflowClient(uri, **{key: value for key, value in info.options.items() if key not in _OUR_OPTIONS})


def _notes(notes: str | None) -> dict[str, str]:
    """Returns the tag for the run's description, which the UI reads as Markdown."""
    return {} if notes is None else {_NOTES: verbatim(notes)}
