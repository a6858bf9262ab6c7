"""Loopback stand-ins for the Comet and W&B servers, and a proxy that can fail in front of any server.

They answer what the real SDKs ask, keep what those send, and enforce the limits that the vendors document.
"""

import email
import gzip
import http.client
import json
import math
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote

from tests.support.readback import Found, comet_status, wandb_status


class Request(NamedTuple):
    """An HTTP request, as an SDK sent it."""

    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def json(self):
        return json.loads(gzip.decompress(self.body) if self.body[:2] == b"\x1f\x8b" else self.body)


class StandIn:
    """An HTTP server that runs for a `with` block, and keeps each request in `seen`.

    A subclass defines `answer(request)`, which returns a status, a body, and perhaps headers. The server's
    threads call it one at a time. A test may set `fail(request)`, which returns a status to answer instead.

    While it is stopped, connections are refused. `start` keeps the port and the data.
    A rate limit counts over `minute` seconds, and `throttled` counts how often one was hit.
    """

    def __init__(self):
        self.port = 0
        self.seen = []
        self.fail = lambda request: None
        self.refusal_headers = {"Retry-After-Custom": "1"}  # Without it, Comet waits a minute after a 429.
        self._server = None
        self._lock = threading.Lock()
        self.minute = 60.0
        self.throttled = 0
        self._used = {}

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
        self._server.standin = self
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def fail_next(self, *statuses, path=""):
        """Answers the next requests whose path contains `path` with `statuses`; None lets one pass."""
        left = list(statuses)
        self.fail = lambda request: left.pop(0) if left and path in request.path else None

    def handle(self, request):
        with self._lock:
            self.seen.append(request)
            status = self.fail(request)
            if status:
                return status, {}, self.refusal_headers
            return self.answer(request)

    def _over_limit(self, amount, limit, header, what="", minutes=1):
        """Returns the refusal if `amount` would exceed `limit` in `minutes`. Else it counts the amount."""
        now = time.monotonic()
        window = self.minute * minutes
        recent = self._used[what] = [use for use in self._used.get(what, ()) if use[0] > now - window]
        if sum(used for _, used in recent) + amount <= limit:
            recent.append((now, amount))
            return None
        self.throttled += 1
        return 429, {}, {header: f"{recent[-1][0] + window - now:.3f}"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Transfer-Encoding" in self.headers:
            chunk = self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]
            body += chunk
            if not chunk:
                del self.headers["Transfer-Encoding"]
        request = Request(self.command, self.path, dict(self.headers), body)
        status, answer, *headers = self.server.standin.handle(request)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        for header in dict(*headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *args):
        pass


class Proxy(StandIn):
    """Passes requests on to another port. `lose(request)` may replace the answer with a status."""

    def __init__(self, port):
        super().__init__()
        self._upstream = port
        self.lose = lambda request: None

    def answer(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self._upstream, timeout=60)
        try:
            connection.request(request.method, request.target, request.body, request.headers)
            response = connection.getresponse()
            answer = response.status, response.read()
        finally:
            connection.close()
        status = self.lose(request)
        return (status, {}) if status else answer


class Mlflow(Proxy):
    """Stands before a real MLflow server, and adds the limits of hosted ones once a test sets them."""

    def __init__(self, port):
        super().__init__(port)
        self.overwrites = True
        self.quotas = {}
        self._files = set()

    @property
    def uploaded_bytes(self):
        return sum(len(request.body) for request in self.seen if request.method == "PUT")

    def answer(self, request):
        if not self.overwrites and request.method == "DELETE":
            return 403, {"error_code": "PERMISSION_DENIED", "message": "Artifacts cannot be deleted."}
        if not self.overwrites and request.method == "PUT":
            if request.path in self._files:
                return 400, {"error_code": "RESOURCE_ALREADY_EXISTS", "message": "The file already exists."}
            self._files.add(request.path)
        for kind, left in self.quotas.items():  # A kind is "metrics", "params" or "tags".
            count = len(request.json.get(kind, ())) if request.path.endswith("/log-batch") else 0
            if count > left:
                return 400, {"error_code": "BAD_REQUEST", "message": f"The run has too many {kind}."}
            self.quotas[kind] -= count
        return super().answer(request)


class Webhook(StandIn):
    """A chat service's webhook. `texts` has what it accepted. `address` has a secret path."""

    SECRET = "T0123/B0456/s3cr3tS3cr3t"

    def __init__(self):
        super().__init__()
        self.texts = []

    @property
    def address(self):
        return f"{self.url}/services/{self.SECRET}"

    def answer(self, request):
        if (request.method, request.path) != ("POST", f"/services/{self.SECRET}"):
            return 404, b"no_service"
        if request.headers["Content-Type"] != "application/json" or not request.json.get("text"):
            return 400, b"invalid_payload"
        self.texts.append(request.json["text"])
        return 200, b"ok"


LIMIT_CODES = {"image": 7000001, "text-sample": 7000012, "video": 7000018}


class Comet(StandIn):
    """Comet's server. `env` points the SDK here, and `runs()` gives what has arrived."""

    def __init__(self):
        super().__init__()
        self._runs = {}
        self._counts = Counter()
        self._assets = {}
        self.most = {"text-sample": 500, "image": 100_000, "video": 5000}  # These hold for each experiment.
        self.submissions = 0  # It counts writes to the REST API, which takes 15,000 an hour.

    @property
    def env(self):
        # Older SDKs keep one client, with its address, for each key.
        key = f"comet-key-for-tests-{self.port}"
        return {"COMET_URL_OVERRIDE": f"{self.url}/clientlib/", "COMET_API_KEY": key}

    def runs(self):
        return list(self._runs.values())

    def delete_runs(self):
        self._runs.clear()
        self._counts.clear()
        self._assets.clear()

    def answer(self, request):
        path = request.path
        query = dict(parse_qsl(request.target.partition("?")[2]))
        if "/rest/v2/write/" in path:
            refusal = self._over_limit(1, 15_000, "Retry-After-Custom", "REST", minutes=60)
            if refusal:
                return refusal
            self.submissions += 1
        if path.endswith("/asset/list"):
            if query.get("type") == "text-sample":
                return 200, {"assets": [{}] * self._counts[query["experimentKey"], "text-sample"]}
            return 200, {
                "assets": [{"fileName": name} for name in self._assets.get(query["experimentKey"], ())]
            }
        if path.endswith("/experiment/metadata"):  # Older SDKs ask this to learn whether it exists.
            about = {"experimentKey": query["experimentKey"], "experimentName": None}
            about |= {"workspaceName": "team", "projectName": "project"}
            return (200, about) if query["experimentKey"] in self._runs else (404, {})
        if path.endswith("/experiment/log-other") and request.method == "GET":
            claimant = self._runs[query["experimentKey"]].claimant
            other = {"name": "ranktrack.claimed_by", "valueCurrent": claimant}
            return 200, {"values": [other] if claimant else []}
        if path.endswith(("/upload-asset", "/asset/upload", "/visualizations/upload")):
            key = query.get("experimentKey") or query["experimentId"]
            kind = "image" if "figName" in query else query.get("type")
            if self._counts[key, kind] >= self.most.get(kind, math.inf):
                return 429, {"sdk_error_code": LIMIT_CODES[kind], "msg": "The limit is reached."}
            refusal = self._over_limit(1, 8000, "Retry-After-Custom", "assets")
            if refusal:
                return refusal
            self._counts[key, kind] += 1
            self._upload(request, query, self._runs[key], kind)
            return 200, {}
        body = request.json if request.method == "POST" and request.body[:1] in (b"{", b"\x1f") else {}
        key = body.get("experimentKey") or body.get("previousExperiment")
        run = self._runs.get(key)
        if path.endswith(("/add/run", "/get/run")):
            if run and path.endswith("/add/run") and not body.get("getOrCreateEnabled"):
                return 400, {"sdk_error_code": 90999, "msg": "The experiment exists."}
            self._runs.setdefault(key, Found(id=key, project=body.get("projectName"))).status = "running"
            return 200, {"runId": "r1", "project_id": "p1", "focusUrl": f"{self.url}/team/project/"}
        if path.endswith("/isAlive/ver"):
            return 200, {"version": "4.99.0"}
        if path.endswith("/status-report/update"):
            return 200, {"is_alive_beat_duration_millis": 10000, "gpu_monitor_interval_millis": 60000}
        count = sum("metricName" in item for item in body.get("values", ()))
        if count:
            refusal = self._over_limit(count, 12_000, "Retry-After-Custom")
            if refusal:
                return refusal
        if run:
            self._store(run, path, body)
        return 200, {}

    def _store(self, run, path, body):
        for item in body.get("values", ()):
            if "metricName" in item:
                run.add_metric(item["metricName"], item["step"], item["metricValue"], item["timestamp"] / 1e3)
            else:
                run.params[item.get("paramName") or item["parameterName"]] = next(
                    item[name] for name in ("paramValue", "parameterValue") if name in item
                )
        run.console += "".join(line["output"] for line in body.get("outputLines", ()))
        deleted = body["tags"] if path.endswith("/tags/delete") else ()
        run.set_tags(sorted({*run.tags, *run.finding_tags, *body.get("addedTags", ())} - {*deleted}))
        run.html += body.get("html", "")
        if path.endswith("/log-other"):
            run.add_comet_other(body["key"], body["value"])
        elif path.endswith("/update-status"):
            run.status = "running" if body["isAlive"] else comet_status(body["hasCrashed"] and body["error"])

    def _upload(self, request, query, run, kind):
        header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(header + request.body).get_payload()
        form = {
            part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
            for part in parts
        }
        name = query.get("figName") or query["fileName"]
        self._assets.setdefault(run.id, []).append(name)
        if query.get("isRemote"):
            run.references[name] = form["link"].decode()
        else:
            metadata = json.loads(form.get("metadata", "{}"))
            run.add_comet_asset(name, kind, query.get("step"), metadata, form["file"])


class _WandbRun:
    """What W&B's server has of one run. `past` keeps each earlier description with its time."""

    def __init__(self, id, project):
        self.found = Found(id=id, project=project, status="running")
        self.config = "{}"
        self.preempting = False
        self.streams = {"wandb-history.jsonl": [], "output.log": [], "wandb-summary.json": []}
        self.past = [(-math.inf, self.describe())]

    @property
    def summary(self):
        return self.streams["wandb-summary.json"][-1] if self.streams["wandb-summary.json"] else "{}"

    def describe(self):
        """Returns the fields that resuming and the public API ask for."""
        history = self.streams["wandb-history.jsonl"]
        return {
            "id": self.found.id,
            "name": self.found.id,
            "displayName": self.found.name,
            "state": self.found.status,
            "tags": self.found.tags,
            "notes": self.found.notes,
            "config": self.config,
            "wandbConfig": '{"t": {}}',
            "summaryMetrics": self.summary,
            "historyLineCount": len(history),
            "logLineCount": len(self.streams["output.log"]),
            "eventsLineCount": 0,
            "historyTail": json.dumps(history[-1:]),
            "eventsTail": "[]",
            "historyKeys": {"lastStep": json.loads(history[-1])["_step"] if history else -1},
            "project": {"name": self.found.project, "entity": {"name": "team"}},
        }


class Wandb(StandIn):
    """W&B's server. `env` points the SDK here, and `runs()` gives what has arrived."""

    def __init__(self):
        super().__init__()
        self._runs = {}
        self._files = {}
        self._artifacts = []
        self._deleted = set()
        self._alerted = {}
        self.behind = 0  # A query shows what was streamed only after this many seconds.

    @property
    def env(self):
        return {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0123456789" * 4}

    def runs(self):
        with self._lock:
            return [self._found(run) for run in self._runs.values()]

    def delete_runs(self):
        self._deleted |= self._runs.keys()
        self._runs.clear()

    def _found(self, run):
        about = {
            name: run.found[name] for name in ("id", "name", "project", "status", "group", "notes", "alerts")
        }
        found = Found(**about)
        config = json.loads(run.config)
        found.set_tags(run.found.tags)
        found.params = {key: item["value"] for key, item in config.items() if key != "_wandb"}
        metrics = config.get("_wandb", {}).get("value", {}).get("m", [])  # Their keys are protobuf fields.
        for metric in metrics:
            if "1" in metric and "5" in metric:
                found.add_wandb_axis(metric["1"], metrics[metric["5"] - 1]["1"])
        artifacts = [(n, a) for n, a in enumerate(self._artifacts) if a["run"] == found.id and a["committed"]]
        files = {path: self._files[f"artifact/{n}/{path}"] for n, a in artifacts for path in a["files"]}
        for line in run.streams["wandb-history.jsonl"]:
            shown = {key: value for key, value in json.loads(line).items() if not key.startswith("system/")}
            found.add_wandb_row(shown, lambda path: self._files.get(f"{found.id}/{path}"), files.get)
        found.add_wandb_summary(json.loads(run.summary))
        found.console = "".join(_wandb_line(line) + "\n" for line in run.streams["output.log"])
        for index, artifact in artifacts:
            name = artifact["name"]
            if name:  # An increment of a table has none.
                for path in artifact["files"]:
                    found.add_wandb_file(name, path, self._files[f"artifact/{index}/{path}"])
                manifest = json.loads(self._files[f"manifest/{index}"])["contents"]
                found.references.update((name, e["ref"]) for e in manifest.values() if e.get("ref"))
        return found

    def answer(self, request):
        if request.method == "POST":
            refusal = self._over_limit(1, 200, "RateLimit-Reset")
            if refusal:
                return refusal
        id = request.json["variables"].get("name") if b"upsertBucket" in request.body else None
        if id in self._deleted:
            message = f"run {id} was previously created and deleted; try a new run id"
            return 410, {"errors": [{"message": message}]}
        if request.method == "PUT":
            self._files[unquote(request.path.removeprefix("/upload/"))] = request.body
        elif request.path.endswith("/file_stream"):
            self._stream(self._runs[unquote(request.path.split("/")[-2])], request.json)
        elif request.path == "/graphql":
            return 200, {"data": self._graphql(request.json["query"], request.json.get("variables") or {})}
        return 200, {}

    def _stream(self, run, body):
        for name, chunk in body.get("files", {}).items():
            lines = run.streams.setdefault(name, [])
            lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
        run.past.append((time.monotonic(), run.describe()))
        run.preempting |= body.get("preempting", False)
        if body.get("complete"):
            run.found.status = wandb_status(body["exitcode"], run.preempting)

    def _upload_url(self, path):
        return f"{self.url}/upload/{quote(path)}"

    def _graphql(self, query, variables):
        given = variables.get("input", variables)
        if "upsertBucket" in query:
            id = given.get("name") or given["id"]
            run = self._runs.setdefault(id, _WandbRun(id, given.get("project")))
            run.found.name = given.get("displayName") or run.found.name
            for field, variable in {"tags": "tags", "group": "groupName", "notes": "notes"}.items():
                if given.get(variable) is not None:
                    setattr(run.found, field, given[variable])
            run.config = given.get("config") or run.config
            return {"upsertBucket": {"bucket": run.describe()}}
        if "notifyScriptableRunAlert" in query:
            now = time.monotonic()
            is_repeat = now - self._alerted.get(given["title"], -math.inf) < given["waitDuration"] / 1000
            if len(given["title"]) < 64 and not is_repeat:
                self._alerted[given["title"]] = now
                self._runs[given["runName"]].found.alerts.append(given["text"])
            return {"notifyScriptableRunAlert": {"success": True}}
        if "createRunFiles" in query:
            files = [
                {"name": f, "uploadUrl": self._upload_url(f"{given['run']}/{f}")} for f in given["files"]
            ]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if re.search(r"\b(bucket|run)\(name", query):
            run = self._runs.get(given["name"])
            if "RunResumeStatus" in query:
                if run:
                    run.found.status = "running"
                    run.preempting = False
                return {"model": {"bucket": run and run.describe()}}
            if run and self.behind:
                shown = [state for when, state in run.past if when < time.monotonic() - self.behind]
                return {"project": {"run": shown[-1]}}
            return {"project": {"run": run and run.describe()}}
        if re.search(r"\bviewer\b", query):
            viewer = {"id": "u1", "entity": "team", "username": "user", "flags": "{}"}
            about = {"serverInfo": {"cliVersionInfo": {"max_cli_version": "0.32.0"}}}
            return {"viewer": viewer} | (about if "cliVersionInfo" in query else {})
        return self._artifact_graphql(query, given)

    def _artifact_graphql(self, query, given):
        if "createArtifact(" in query:
            name = json.loads(given.get("metadata") or "{}").get("name")
            self._artifacts.append({"name": name, "run": given["runName"], "files": [], "committed": False})
            artifact = {"id": str(len(self._artifacts) - 1), "state": "PENDING", "artifactSequence": {}}
            return {"createArtifact": {"artifact": artifact}}
        kind = re.search(r"(create|update)ArtifactManifest", query)
        if kind:
            id = given.get("artifactID") or given["artifactManifestID"]
            file = {"id": "f1", "uploadUrl": self._upload_url(f"manifest/{id}"), "uploadHeaders": []}
            return {kind[0]: {"artifactManifest": {"id": id, "file": file}}}
        if "createArtifactFiles" in query:
            edges = []
            for file in given["artifactFiles"]:
                self._artifacts[int(file["artifactID"])]["files"].append(file["name"])
                url = self._upload_url(f"artifact/{file['artifactID']}/{file['name']}")
                edges.append({"node": {"uploadUrl": url, "uploadHeaders": [], "artifact": {"id": "0"}}})
            return {"createArtifactFiles": {"files": {"edges": edges}}}
        if "commitArtifact" in query:
            self._artifacts[int(given["artifactID"])]["committed"] = True
            return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": "d"}}}
        if "query ArtifactByID" in query:
            return {"artifact": {"id": given["id"], **COMMITTED}}
        if "query ArtifactType" in query:
            return {"project": None}
        return {}


def _wandb_line(line):
    return json.loads(line)["content"] if line.startswith("{") else line.rstrip("\n").split(" ", 1)[1]


PROJECT = {"id": "p1", "internalId": "p1", "name": "project", "entity": {"name": "team"}}
COMMITTED = {
    "artifactSequence": {"name": "name", "project": PROJECT},
    "artifactType": {"name": "artifact"},
    "state": "COMMITTED",
    "createdAt": "2020-01-01T00:00:00",
    "digest": "d",
    "ttlIsInherited": False,
    "tags": [],
    **dict.fromkeys(("versionIndex", "ttlDurationSeconds", "size", "fileCount"), 0),
    **dict.fromkeys(("description", "metadata", "historyStep", "commitHash", "updatedAt")),
}
