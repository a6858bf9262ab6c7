"""Reads back what the real SDKs stored. Each reader gives one `Found` per run, oldest first.

Comet and W&B write one file per offline attempt; those of one id are merged, as an upload would.
"""

import html
import json
import re
import tempfile
import textwrap
import zipfile
from dataclasses import dataclass
from pathlib import Path

from ranktrack.testing import Stored


@dataclass(kw_only=True)
class Found(Stored):
    id: str

    def __getitem__(self, field):
        return getattr(self, field)

    def add_point(self, key, step, value, time):
        self.metrics.setdefault(key, []).append((step, float(value)))
        self.times.setdefault(key, []).append(time)

    def add_image(self, key, step, png):
        self.images.setdefault(key, []).append((int(step), png))

    def add_comet_other(self, key, value):
        if key == "Name":
            self.name = value
        elif key.startswith("ranktrack."):
            self.provenance[key.removeprefix("ranktrack.")] = value

    def add_wandb_row(self, row, read_file):
        for key, value in row.items():
            if key.startswith("_") or key == "step":
                continue
            if not isinstance(value, dict):
                self.add_point(key, row["step"], value, row["_timestamp"])
            elif value["_type"] == "image-file":
                self.add_image(key, row["step"], read_file(value["path"]))
            else:
                self.texts[key] = html.unescape(re.sub("</?pre>", "", read_file(value["path"]).decode()))

    def add_wandb_summary(self, summary):
        for key, value in summary.items():
            if key.startswith("ranktrack/") and not key.startswith("ranktrack/system/"):
                self.provenance[key.removeprefix("ranktrack/")] = value

    def add_wandb_file(self, name, path, content):
        """`name` is ranktrack's name of the artifact, `path` that of a file within it."""
        self.artifacts[name if Path(name).name == path else f"{name}/{path}"] = content


def wandb_status(exit_code, preempting):
    return "running" if preempting else {0: "finished", 255: "killed"}.get(exit_code, "failed")


def comet_status(error):
    return "finished" if not error else "killed" if "killed" in error else "failed"


def _oldest_first(paths):
    return sorted({path.resolve() for path in paths}, key=lambda path: path.stat().st_mtime_ns)


def read_comet(offline_dir):
    runs = {}
    for path in _oldest_first(Path(offline_dir).glob("*.zip")):
        key = path.stem.split("-")[0]
        run = runs.setdefault(key, Found(id=key))
        with zipfile.ZipFile(path) as archive:
            if "experiment.json" not in archive.namelist():  # it never reached `end()`
                run.status = "running"
                continue
            meta = json.loads(archive.read("experiment.json"))
            run.project, run.tags = meta["project_name"], meta["tags"]
            run.status = comet_status(meta["customer_error_message"])
            for line in archive.read("messages.json").splitlines():
                _add_comet_message(run, archive, **json.loads(line))
    return list(runs.values())


def _add_comet_message(run, archive, type, payload):
    if type == "metric_msg":
        point = payload["metric"]
        run.add_point(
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
        extra, content = payload["additional_params"], archive.read(Path(payload["file_path"]).name)
        if "figName" in extra:
            run.add_image(extra["figName"], extra["step"], content)
        elif extra.get("type") == "text-sample":
            run.texts[payload["metadata"]["name"]] = content.decode()
        else:
            run.artifacts[extra["fileName"]] = content


def read_wandb(folder):
    """Reads every `run-*.wandb` under `folder`. Artifacts are there only for offline runs."""
    runs = {}
    for path in _oldest_first(Path(folder).rglob("run-*.wandb")):
        run = runs.setdefault(path.stem[4:], Found(id=path.stem[4:]))
        run.status, preempting = "running", False
        for record in wandb_records(path):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run.name, run.project = record.run.display_name or None, record.run.project
                run.tags = list(record.run.tags)
            elif kind == "config":
                run.params |= {k: v for k, v in _wandb_items(record.config.update).items() if k != "_wandb"}
            elif kind == "summary":
                run.add_wandb_summary(_wandb_items(record.summary.update))
            elif kind == "history":
                files = path.parent / "files"
                run.add_wandb_row(_wandb_items(record.history.item), lambda p, d=files: (d / p).read_bytes())
            elif kind == "output_logger":
                run.console += record.output_logger.line
            elif kind == "artifact":
                name = json.loads(record.artifact.metadata)["name"]
                run.artifacts = {k: v for k, v in run.artifacts.items() if not Path(k).is_relative_to(name)}
                for entry in record.artifact.manifest.contents:
                    run.add_wandb_file(name, entry.path, Path(entry.local_path).read_bytes())
            elif kind == "preempting":
                preempting = True
            elif kind == "exit":
                run.status = wandb_status(record.exit.exit_code, preempting)
    return list(runs.values())


def wandb_records(path):
    """Undoes LevelDB's log framing: 32 KiB blocks of (checksum, length, type, data)."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        end = position + 7 + int.from_bytes(data[position + 4 : position + 6], "little")
        if end > len(data):
            return
        pending += data[position + 7 : end]
        if data[position + 6] in (1, 4):  # a whole record, or its last fragment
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
    """Params are text, and a changed one has its latest value."""
    from mlflow import MlflowClient

    client = MlflowClient(tracking_uri)
    projects = {experiment.experiment_id: experiment.name for experiment in client.search_experiments()}
    runs = []
    for stored in client.search_runs(list(projects), order_by=["attributes.start_time ASC"]):
        info, data = stored.info, stored.data
        run = Found(id=info.run_id, name=info.run_name, project=projects[info.experiment_id])
        run.status = info.status.lower()
        run.params = {re.sub(r" from [\d :.-]+$", "", key): data.params[key] for key in sorted(data.params)}
        for key, value in data.tags.items():
            if not key.startswith(("mlflow.", "ranktrack.")):
                run.tags.append(key)
            elif key.startswith("ranktrack.") and key not in ("ranktrack.id", "ranktrack.journal"):
                run.provenance[key.removeprefix("ranktrack.")] = value
        for key in data.metrics:
            for point in sorted(client.get_metric_history(run.id, key), key=lambda p: (p.timestamp, p.step)):
                run.add_point(key, point.step, point.value, point.timestamp / 1e3)
        if client.list_artifacts(run.id):
            with tempfile.TemporaryDirectory() as folder:
                _add_mlflow_files(run, _files(Path(client.download_artifacts(run.id, "", folder))))
        runs.append(run)
    return runs


def _add_mlflow_files(run, files):
    console, date = {}, r"-\d{8}T\d{6}\.\d{6}Z"
    for dated in sorted(files, key=lambda name: re.findall(date, name)):  # the latest version comes last
        name, content = re.sub(date, "", dated), files[dated]
        if part := re.fullmatch(r"console(-[0-9a-f]{8})?(?:\.(\d+))?\.log", name):
            console[part[1] or "", int(part[2] or 1)] = content
        elif image := re.fullmatch(r"images/(.*)\+step\+(-?\d+)\+timestamp\+\d+\+[0-9a-f-]{36}\.png", name):
            run.add_image(image[1].replace("~", "/"), image[2], content)
        elif text := re.fullmatch(r"texts/(.*)\.txt", name):
            run.texts[text[1]] = content.decode()
        elif not name.endswith("+compressed.webp"):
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
        run, tags = Found(id=""), events.Tags()
        for key in tags["scalars"]:
            for point in events.Scalars(key):
                run.add_point(key, point.step, point.value, point.wall_time)
        for tag in tags["images"]:
            for image in events.Images(tag):
                run.add_image(tag.removesuffix("/image_summary"), image.step, image.encoded_image_string)
        for tag in tags["tensors"]:
            for event in events.Tensors(tag):
                _add_tensorboard_text(
                    run, tag.removesuffix("/text_summary"), event.tensor_proto.string_val[0]
                )
        if (folder / "console.log").exists():
            run.console = (folder / "console.log").read_text()
        run.artifacts = _files(folder / "artifacts")
        runs.append(run)
    return runs


def _add_tensorboard_text(run, name, text):
    if name == "ranktrack/run":
        vars(run).update(json.loads(textwrap.dedent(text.decode())))
    elif name in ("ranktrack/params", "ranktrack/provenance"):
        run[name.removeprefix("ranktrack/")].update(json.loads(text))
    elif name != "ranktrack/console":
        run.texts[name] = "".join(line[4:] for line in text.decode().splitlines(keepends=True))
