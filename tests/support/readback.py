"""Reads back what the real SDKs stored. Each reader gives one `Found` per run, oldest first.

Comet and W&B write one file per offline attempt; those of one id are merged, as an upload would.
"""

import csv
import html
import io
import json
import re
import tempfile
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from ranktrack import Histogram
from ranktrack.testing import Stored


@dataclass(kw_only=True)
class Found(Stored):
    """One run as a vendor stored it, turned back into what was logged. The stand-in servers fill it too."""

    id: str
    finding_tags: list = field(default_factory=list)
    alerts: list = field(default_factory=list)
    parts: dict = field(default_factory=dict)
    """This lists, for each table, the name and the number of rows of each file or increment."""
    aliases: dict = field(default_factory=dict)
    """On W&B offline, the version that each artifact's name and alias stand for."""
    html: str = ""
    claimant: str | None = None
    _findings: dict = field(default_factory=dict)
    _increments: dict = field(default_factory=dict)

    def __getitem__(self, field):
        return getattr(self, field)

    def add_point(self, key, step, value, time):
        self.metrics.setdefault(key, []).append((step, float(value)))
        self.times.setdefault(key, []).append(time)
        self.summary.pop(key, None)  # W&B's summary has the last value of each metric too.

    def add_image(self, key, step, png):
        self.images.setdefault(key, []).append((int(step), png))

    def set_tags(self, tags):
        self.tags = [tag for tag in tags if not tag.startswith("finding:")]
        self.finding_tags = [tag for tag in tags if tag.startswith("finding:")]

    def add_caption(self, key, step, caption):
        if caption:
            self.captions.setdefault(key, []).append((int(step), caption))

    def add_media(self, key, step, content):
        self.media.setdefault(key, []).append((int(step), content))

    def add_media_file(self, name, content, caption=None):
        key, step = re.fullmatch(r"(.*)/step-(-?\d+)-\d+\.\w+", name).groups()
        self.add_media(key, step, content)
        self.add_caption(key, step, caption)

    def add_text(self, name, text):
        if not name.startswith("findings/"):
            self.texts[name] = text
        else:
            self._findings[name] = text.removeprefix("Resolved: "), text.startswith("Resolved: ")
            self.findings = dict(self._findings.values())

    def add_part(self, key, name, columns, cells):
        self.parts.setdefault(key, []).append((name, len(cells)))
        self.tables.setdefault(key, []).extend(dict(zip(columns, row, strict=True)) for row in cells)

    def add_csv(self, name, content):
        rows = csv.reader(io.StringIO(content.decode(), newline=""))
        columns, *cells = ([cell.removeprefix("'") for cell in row] for row in rows)
        self.add_part(*name.rsplit("/", 1), columns, cells)

    def add_histogram(self, key, step, edges, counts):
        figures = {"count": sum(counts), "sum": 0.0, "min": edges[0], "max": edges[-1]}
        self.histograms.setdefault(key, {})[int(step)] = Histogram(**figures, edges=edges, counts=counts)

    def add_metric(self, key, step, value, time):
        """Adds a point or a summary's number, which some vendors keep alike. The latest must come last."""
        if key.endswith((".best", ".last")) or key.startswith("summary"):
            self.summary[key.removeprefix("summary/")] = float(value)
        else:
            self.add_point(key, step, value, time)

    def add_ours(self, key, value):
        """Adds what a backend keeps under `ranktrack.<key>`."""
        if key.startswith("summary."):
            self.summary[key.removeprefix("summary.")] = value
        elif key.startswith("x_axis."):
            self.axes |= json.loads(value)
        elif key == "claimed_by":
            self.claimant = value
        elif key == "group":
            self.group = value
        elif key.startswith("current."):
            assert self.params[key.removeprefix("current.")][:900] == value[:900]
        else:
            self.provenance[key] = value

    def add_comet_other(self, key, value):
        if key in ("Name", "Group", "Notes"):
            setattr(self, key.lower(), value)
        elif key.startswith("ranktrack."):
            self.add_ours(key.removeprefix("ranktrack."), value)

    def add_comet_asset(self, name, kind, step, metadata, content):
        if kind == "image":
            self.add_image(name, step, content)
            self.add_caption(name, step, metadata.get("caption"))
        elif kind == "text-sample":
            self.add_text(metadata["name"], content.decode())
        elif kind == "histogram3d":
            from comet_ml import Histogram

            edges = Histogram().values
            buckets = json.loads(content)["index_values"]
            used = [edges[index] for index, _ in buckets] + [edges[buckets[-1][0] + 1]]
            self.add_histogram(name, step, used, [count for _, count in buckets])
        elif name.startswith("ranktrack-media/"):
            assert kind == {".gif": "video", ".wav": "audio"}.get(Path(name).suffix, kind)
            self.add_media_file(name.partition("/")[2], content, metadata.get("caption"))
        elif name.startswith("ranktrack-tables/"):
            self.add_csv(name.partition("/")[2], content)
        else:
            self.artifacts[name] = content

    def add_wandb_row(self, row, read_file, read_increment):
        for key, value in row.items():
            if key.startswith("_") or key == "step":
                continue
            kind = isinstance(value, dict) and value["_type"]
            step = row.get("step")
            if not kind:
                self.add_point(key, step, value, row["_timestamp"])
            elif kind == "histogram":
                self.add_histogram(key, step, value["bins"], value["values"])
            elif kind == "incremental-table-file":
                self._add_wandb_increment(key, value, read_increment)
            elif kind == "images/separated":
                for path, caption in zip(value["filenames"], value["captions"], strict=True):
                    self.add_image(key, step, read_file(path))
                    self.add_caption(key, step, caption)
            elif step is None:
                self.add_text(key, html.unescape(re.sub("</?pre>", "", read_file(value["path"]).decode())))
            else:
                for item in value.get("videos") or value.get("html") or [value]:
                    add = self.add_image if kind == "image-file" else self.add_media
                    add(key, step, read_file(item["path"]))
                    self.add_caption(key, step, item.get("caption"))

    def _add_wandb_increment(self, name, value, read_increment):
        """The UI shows the increments that the latest one names, so it must name all, with its columns."""
        table = json.loads(read_increment(value["artifact_path"].split("/", 3)[3]))
        earlier = self._increments.setdefault(name, [])
        assert [(path, table["columns"]) for path in value["previous_increments_paths"]] == earlier
        assert value["increment_num"] == len(earlier) < 100
        earlier.append((value["artifact_path"], table["columns"]))
        self.add_part(re.sub(r"-from-row-\d+$", "", name), name, table["columns"], table["data"])

    def add_wandb_summary(self, summary):
        for key, value in summary.items():
            if key.startswith("ranktrack/") and not key.startswith("ranktrack/system/"):
                self.provenance[key.removeprefix("ranktrack/")] = value
            elif not (key.startswith("_") or key in ("step", *self.metrics) or isinstance(value, dict)):
                self.summary[key] = value

    def add_wandb_axis(self, key, axis):
        if axis != "step":
            self.axes[key] = axis

    def add_wandb_file(self, name, path, content):
        """`name` is ranktrack's name of the artifact, `path` that of a file within it."""
        self.artifacts[name if Path(name).name == path else f"{name}/{path}"] = content


def wandb_status(exit_code, preempting):
    if preempting:
        return "running"
    return {0: "finished", 255: "killed"}.get(exit_code, "failed")


def comet_status(error):
    if not error:
        return "finished"
    return "killed" if "killed" in error else "failed"


def _oldest_first(paths):
    return sorted({path.resolve() for path in paths}, key=lambda path: path.stat().st_mtime_ns)


def read_comet(offline_dir):
    """Reads the archives that Comet's SDK writes when it is offline."""
    runs = {}
    for path in _oldest_first(Path(offline_dir).glob("*.zip")):
        key = path.stem.split("-")[0]
        run = runs.setdefault(key, Found(id=key))
        with zipfile.ZipFile(path) as archive:
            if "experiment.json" not in archive.namelist():  # The experiment never reached `end()`.
                run.status = "running"
                continue
            meta = json.loads(archive.read("experiment.json"))
            run.project = meta["project_name"]
            run.set_tags(list(dict.fromkeys([*run.tags, *run.finding_tags, *meta["tags"]])))
            run.status = comet_status(meta["customer_error_message"])
            for line in archive.read("messages.json").splitlines():
                _add_comet_message(run, archive, **json.loads(line))
    return list(runs.values())


def _add_comet_message(run, archive, type, payload):
    if type == "metric_msg":
        point = payload["metric"]
        run.add_metric(
            point["metricName"], point["step"], point["metricValue"], payload["local_timestamp"] / 1e3
        )
    elif type == "parameter_msg":
        param = payload.get("param") or payload["params"]
        run.params[param["paramName"]] = param["paramValue"]
    elif type == "log_other":
        run.add_comet_other(payload["key"], payload["value"])
    elif type == "standard_output":
        run.console += payload["output"]
    elif type == "file_upload":
        extra = payload["additional_params"]
        content = archive.read(Path(payload["file_path"]).name)
        name = extra.get("figName") or extra.get("fileName")
        kind = extra.get("type")
        kind = "image" if "figName" in extra else kind
        run.add_comet_asset(name, kind, extra.get("step"), payload["metadata"] or {}, content)
    elif type == "remote_file":
        run.references[payload["additional_params"]["fileName"]] = payload["remote_uri"]
    elif type == "html":
        run.html += payload["html"]


def read_wandb(folder):
    """Reads every `run-*.wandb` under `folder`. Artifacts are there only for offline runs."""
    runs = {}
    for path in _oldest_first(Path(folder).rglob("run-*.wandb")):
        run = runs.setdefault(path.stem[4:], Found(id=path.stem[4:]))
        run.status = "running"
        preempting = False
        increments = {}
        for record in wandb_records(path):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run.name = record.run.display_name or None
                run.project = record.run.project
                run.group = record.run.run_group or None
                run.notes = record.run.notes or None
                run.set_tags(record.run.tags)
            elif kind == "metric" and record.metric.name:
                run.add_wandb_axis(record.metric.name, record.metric.step_metric or "step")
            elif kind == "alert":
                run.alerts.append(record.alert.text)
            elif kind == "config":
                run.params |= {k: v for k, v in _wandb_items(record.config.update).items() if k != "_wandb"}
                for item in record.config.remove:
                    run.params.pop(item.key, None)
            elif kind == "summary":
                run.add_wandb_summary(_wandb_items(record.summary.update))
            elif kind == "history":
                files = path.parent / "files"
                run.add_wandb_row(
                    _wandb_items(record.history.item), lambda p, d=files: (d / p).read_bytes(), increments.get
                )
            elif kind == "output_logger":
                run.console += record.output_logger.line
            elif kind == "artifact" and record.artifact.incremental_beta1:
                increments |= {
                    e.path: Path(e.local_path).read_bytes() for e in record.artifact.manifest.contents
                }
            elif kind == "artifact":
                metadata = json.loads(record.artifact.metadata)
                name = metadata["name"]
                run.aliases |= {(name, alias): metadata.get("version") for alias in record.artifact.aliases}
                run.artifacts = {k: v for k, v in run.artifacts.items() if not Path(k).is_relative_to(name)}
                for entry in record.artifact.manifest.contents:
                    if entry.ref:
                        run.references[name] = entry.ref
                    else:
                        run.add_wandb_file(name, entry.path, Path(entry.local_path).read_bytes())
            elif kind == "preempting":
                preempting = True
            elif kind == "exit":
                run.status = wandb_status(record.exit.exit_code, preempting)
    return list(runs.values())


def wandb_records(path):
    """Undoes LevelDB's log framing: 32 KiB blocks of (checksum, length, type, data)."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    position = 7
    pending = b""
    while position + 7 <= len(data):
        room = -position % 32768
        if 0 < room < 7:  # The end of a block that has no room for a header is padding.
            position += room
            continue
        end = position + 7 + int.from_bytes(data[position + 4 : position + 6], "little")
        if end > len(data):
            return
        pending += data[position + 7 : end]
        if data[position + 6] in (1, 4):  # These types are a full record, and a record's last fragment.
            yield Record.FromString(pending)
            pending = b""
        position = end


def _wandb_items(items):
    values = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        target = values
        for parent in parents:
            target = target.setdefault(parent, {})
        target[key] = json.loads(item.value_json)
    return values


def read_mlflow(tracking_uri):
    """Reads through `MlflowClient`. Params are text, and a changed one has its latest value."""
    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri)
    projects = {experiment.experiment_id: experiment.name for experiment in client.search_experiments()}
    runs = []
    for stored in client.search_runs(list(projects), order_by=["attributes.start_time ASC"]):
        info = stored.info
        data = stored.data
        run = Found(id=info.run_id, name=info.run_name, project=projects[info.experiment_id])
        run.status = info.status.lower()
        run.params = {re.sub(r" from [\d :.-]+$", "", key): data.params[key] for key in sorted(data.params)}
        run.set_tags([key for key in data.tags if not key.startswith(("mlflow.", "ranktrack."))])
        for key, value in data.tags.items():
            if key.startswith("ranktrack.") and key not in ("ranktrack.id", "ranktrack.journal"):
                run.add_ours(key.removeprefix("ranktrack."), value)
        if "mlflow.note.content" in data.tags:
            run.notes = _unindented(data.tags["mlflow.note.content"])
        for key, shown in data.metrics.items():
            for point in sorted(client.get_metric_history(run.id, key), key=lambda p: (p.timestamp, p.step)):
                run.add_metric(key, point.step, point.value, point.timestamp / 1e3)
            if key not in run.metrics:  # A summary is what the list of runs shows.
                run.add_metric(key, 0, shown, 0)
        _add_mlflow_histograms(run)
        if client.list_artifacts(run.id):
            with tempfile.TemporaryDirectory() as folder:
                _add_mlflow_files(run, _files(Path(client.download_artifacts(run.id, "", folder))))
        runs.append(run)
    return runs


def _add_mlflow_histograms(run):
    series = {}
    for key in [key for key in run.metrics if re.search(r"/histogram\.(?!nonfinite)", key)]:
        series[key] = dict(run.metrics.pop(key))
        del run.times[key]
    for key in (key.removesuffix("/histogram.min") for key in series if key.endswith(".min")):
        low, high, counts = (series[f"{key}/histogram.{name}"] for name in ("min", "max", "count"))
        for step in low:
            run.add_histogram(key, step, (low[step], high[step]), [counts[step]])


def _unindented(text):
    lines = text.splitlines(keepends=True)
    assert all(line.startswith("    ") for line in lines), "it would be read as Markdown"
    return "".join(line[4:] for line in lines)


def _add_mlflow_table(run, files, name):
    folder, key, file = re.fullmatch(r"ranktrack-(\w+)/(.*)/(.*)", name).groups()
    table = json.loads(files[name], parse_constant=lambda word: 1 / 0)  # A browser knows no NaN.
    if folder == "tables":
        run.add_part(key, file, table["columns"], table["data"])
        return
    for step, image, caption in table["data"]:
        assert {image["filepath"], image["compressed_filepath"]} <= files.keys()
        run.add_caption(key.rpartition("/")[0], step, caption)


def _add_mlflow_files(run, files):
    console = {}
    date = r"-\d{8}T\d{6}\.\d{6}Z"
    for dated in sorted(files, key=lambda name: re.findall(date, name)):  # The latest version comes last.
        name = re.sub(date, "", dated)
        content = files[dated]
        part = re.fullmatch(r"console(-[0-9a-f]{8})?(?:\.(\d+))?\.log", name)
        image = re.fullmatch(r"images/(.*)\+step\+(-?\d+)\+timestamp\+\d+\+[0-9a-f-]{36}\.png", name)
        text = re.fullmatch(r"texts/(.*)\.txt", name)
        reference = re.fullmatch(r"ranktrack-references/(.*)\.txt", name)
        if part:
            console[part[1] or "", int(part[2] or 1)] = content
        elif image:
            run.add_image(image[1].replace("~", "/"), image[2], content)
        elif text:
            run.add_text(text[1], content.decode())
        elif reference:
            run.references[reference[1]] = content.decode()
        elif re.fullmatch(r"ranktrack-(tables|captions)/.*\.json", name):
            _add_mlflow_table(run, files, name)
        elif name.startswith("ranktrack-media/") and not name.endswith(".txt"):
            run.add_media_file(name.partition("/")[2], content, files.get(f"{name}.txt", b"").decode())
        elif not (
            name.endswith("+compressed.webp") or name.startswith(("ranktrack-tables/", "ranktrack-media/"))
        ):
            run.artifacts[name] = content
    run.console = b"".join(console[part] for part in sorted(console)).decode()


def _files(root):
    return {f.relative_to(root).as_posix(): f.read_bytes() for f in sorted(root.rglob("*")) if f.is_file()}


def read_tensorboard(log_dir):
    """Reads every folder under `log_dir` that has event files, with TensorBoard's own reader."""
    from tensorboard.backend.event_processing.event_accumulator import (
        STORE_EVERYTHING_SIZE_GUIDANCE,
        EventAccumulator,
    )

    runs = []
    for folder in dict.fromkeys(file.parent for file in _oldest_first(Path(log_dir).rglob("*tfevents*"))):
        events = EventAccumulator(str(folder), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()
        run = Found(id="")
        tags = events.Tags()
        for key in tags["scalars"]:
            for point in events.Scalars(key):
                run.add_metric(key, point.step, point.value, point.wall_time)
        for tag in tags["histograms"]:
            for event in events.Histograms(tag):
                stored = event.histogram_value
                key = tag.removesuffix("/histogram_summary")
                edges = [stored.min, *stored.bucket_limit]
                run.add_histogram(key, event.step, edges, stored.bucket)
        played = [sound.encoded_audio_string for tag in tags["audio"] for sound in events.Audio(tag)]
        for tag in tags["images"]:
            key, kind = re.fullmatch(r"(.*)/(image|video)_summary(?:/\d+)?", tag, re.S).groups()
            for image in events.Images(tag):
                if kind == "image":
                    run.add_image(key, image.step, image.encoded_image_string)
                else:
                    played.append(image.encoded_image_string)
        for tag in tags["tensors"]:
            for event in events.Tensors(tag):
                texts = [_unindented(text.decode()) for text in event.tensor_proto.string_val]
                _add_tensorboard_text(run, tag.removesuffix("/text_summary"), event.step, texts)
        if (folder / "console.log").exists():
            run.console = (folder / "console.log").read_text()
        run.artifacts = _files(folder / "artifacts")
        for name, content in _files(folder / "media").items():
            assert (content in played) == name.endswith((".gif", ".wav"))
            run.add_media_file(name, content)
        for name, content in _files(folder / "tables").items():
            run.add_csv(name, content)
        runs.append(run)
    return runs


def _add_tensorboard_text(run, name, step, texts):
    ours = name.removeprefix("ranktrack/")
    text = texts[0]
    if ours == name:
        run.add_text(name, text)
    elif ours == "run":
        vars(run).update(json.loads(text))
        run.set_tags(run.tags)
    elif ours in ("params", "provenance"):
        run[ours].update(json.loads(text))
    elif ours.startswith("references/"):
        run.references[ours.partition("/")[2]] = text
    elif ours.startswith("captions/"):
        run.add_caption(ours.partition("/")[2].rpartition("/")[0], step, text)
    elif ours.startswith(("summary.", "x_axis.", "artifact.", "input.")):
        run.add_ours(ours, text)
