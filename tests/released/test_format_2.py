"""What release 0.2.0 left on disk, as made by make_format_2.py, is still good."""

import hashlib
import json
import math
import pickle
import shutil
import sys
from pathlib import Path

import PIL.Image
import pytest
from click.testing import CliRunner

from ranktrack import Tracker, make_tracker, read_run
from ranktrack._cli.arguments import ranktrack
from tests.support.jobs import free_port

DATA = Path(__file__).parents[1] / "data"
KINDS = """start rewind params provenance pack whole points console artifact reference text image media rows
annotation best last definition histogram finding cause end"""

NAN_REPORT = """'grad' is NaN at step 0, first on rank 1 (node)
  No other rank has reported it.
  The values around it are in the text nonfinite/grad.csv.
  Look at that batch, and at that GPU if it happens there again."""
FIRST_CONSOLE = f"rank 0 is here\n[rank 1] rank 1 is here\nranktrack: {NAN_REPORT}\n"
STEPS_CONSOLE = "step 0\nstep 1\nstep 2\nstep 3\nstep 4\nstep 5\n"
FIRST_TEXTS = {"plan": "four steps", "nonfinite/grad.csv": "step,rank,value\n0,0,1.0\n0,1,nan\n"}
AT_STEP_0 = {
    "grad": "nan",
    "time/forward": 5.28800001120544e-06,
    "system/nodes": 1,
    "system/cpu_percent": 5.55,
    "system/cpu_percent_max": 5.55,
    "system/memory_percent": 5.4,
    "system/memory_percent_max": 5.4,
}
FIRST_POINTS = {key: [(0, value)] for key, value in AT_STEP_0.items()} | {"again": [(0, 1), (0, 2), (0, 3)]}
ALONE = {"command": "python train.py", "python": "3.11.7", "hosts": "node", "world_size": "1"}
TWO_RANKS = ALONE | {"world_size": "2", "torch": "2.14.1+cu130", "cuda": "13.0"}
SAMPLES = [
    {"step": 1, "rank": 0, "text": "10/1", "score": 0},
    {"step": 1, "rank": 1, "text": "10/1", "score": 1},
    {"step": 3, "rank": 0, "text": "20/3", "score": 0},
    {"step": 3, "rank": 1, "text": "20/3", "score": 1},
]
# A histogram is its step, sum, minimum, maximum and counts. An image is its step and its first pixel.
WEIGHTS = [(1, 23, 1, 10, (1, 0, 1, 0, 2)), (3, 47, 3, 20, (1, 0, 1, 0, 2))]
BLANK = {
    "project": None,
    "tags": (),
    "group": None,
    "notes": None,
    "parent": None,
    "status": "finished",
    "findings": [],
    **{
        member: {}
        for member in ["artifacts", "references", "texts", "tables", "histograms", "images", "media"]
    },
}
RUNS = {
    "ranks": {
        "name": "two ranks",
        "project": "released",
        "tags": ("first", "second"),
        "group": "formats",
        "notes": "after",
        "params": {"opt.lr": 0.01, "layers": [8, 4], "api_key": "***", "shard": "b"},
        "provenance": TWO_RANKS,
        "metrics": {
            "loss": [(0, 10.5), (1, 9.5), (2, 8.5), (3, 7.5), (2, 18.5), (3, 17.5)],
            "tokens": [(0, 21), (1, 21), (2, 21), (3, 21), (2, 21), (3, 21)],
            **FIRST_POINTS,
        },
        "series": [(0, 10.5), (1, 9.5), (2, 18.5), (3, 17.5)],
        "summary": AT_STEP_0
        | {"loss": 17.5, "loss.best": 9.5, "tokens": 21, "again": 3, "grade": "good", "limit": math.inf},
        "console": f"{FIRST_CONSOLE}[rank 1] the program called finish('failed')\nsecond attempt\n",
        "texts": FIRST_TEXTS | {"report": "all is well"},
        "artifacts": {"model.pt": "weights"},
        "references": {"data": "s3://bucket/data"},
        "tables": {"samples": SAMPLES},
        "histograms": {"weights": WEIGHTS},
        "images": {"findings/ranks": [(0, 255)], "digit": [(1, 11), (3, 23)]},
        "media": {"page": [(1, "<p>10/1</p>"), (3, "<p>20/3</p>")]},
        "findings": [("nonfinite", (1,), 0, "grad", None, NAN_REPORT, False, 1798700030.2350812)],
    },
    "fork": {
        "project": "released",
        "parent": ("ranks", 2),
        "params": {"opt.lr": 0.5, "layers": [8, 4], "api_key": "***", "shard": "b"},
        "provenance": ALONE | {"parent": "ranks@2"},
        "metrics": {
            "loss": [(0, 10.5), (1, 9.5), (2, 18.5), (3, 5)],
            "tokens": [(0, 21), (1, 21), (2, 21)],
            **FIRST_POINTS,
        },
        "series": [(0, 10.5), (1, 9.5), (2, 18.5), (3, 5)],
        "summary": AT_STEP_0 | {"loss": 5, "loss.best": 5, "tokens": 21, "again": 3},
        "console": FIRST_CONSOLE,
        "texts": FIRST_TEXTS,
        "artifacts": {"model.pt": "weights"},
        "references": {"data": "s3://bucket/data"},
        "tables": {"samples": SAMPLES[:2]},
        "histograms": {"weights": WEIGHTS[:1]},
        "images": {"findings/ranks": [(0, 255)], "digit": [(1, 11)]},
        "media": {"page": [(1, "<p>10/1</p>")]},
    },
    "killed": {
        "status": "failed",
        "params": {"lr": 0.1},
        "provenance": TWO_RANKS,
        "metrics": {"slow": [(0, 7.5)], "loss": [(0, 0.5), (1, 1.5), (2, 2.5), (3, 3.5), (4, 4), (5, 5)]},
        "series": [(0, 0.5), (1, 1.5), (2, 2.5), (3, 3.5), (4, 4), (5, 5)],
        "summary": {"slow": 7.5, "loss": 5},
        "console": STEPS_CONSOLE,
        "histograms": {"weights": [(0, 7, 1, 3, (2, 0, 1, 0, 1))]},
    },
    "launched": {
        "name": "tapped",
        "project": "released",
        "tags": ("w",),
        "params": {"lr": 0.1},
        "provenance": ALONE,
        "metrics": {
            "loss": [(0, 3), (1, 2), (2, 1)],
            "val.acc": [(0, 0), (1, 0.25), (2, 0.5)],
            "tensorboard/lr": [(0, 1), (1, 0.5), (2, 0.25)],
        },
        "series": [(0, 3), (1, 2), (2, 1)],
        "summary": {"loss": 1, "loss.best": 1, "val.acc": 0.5, "tensorboard/lr": 0.25, "grade": "good"},
        "console": "done\n",
        "texts": {"tensorboard/plan": "three steps"},
        "tables": {"samples": [{"step": 3, "rank": 0, "text": "a"}, {"step": 3, "rank": 0, "text": "b"}]},
        "histograms": {"tensorboard/weights": [(2, 3, 1, 2, (1, 0, 1))]},
        "images": {"tensorboard/digit": [(2, 0)]},
    },
    # Release 0.1.0 began this one, and 0.2.0 resumed it.
    "format-1-partway": {
        "params": {"lr": 0.1},
        "provenance": ALONE,
        "metrics": {"slow": [(0, 7)], "loss": [*((step, step + 0.5) for step in range(6)), (6, 9)]},
        "series": [*((step, step + 0.5) for step in range(6)), (6, 9)],
        "summary": {"slow": 7, "loss": 9},
        "console": STEPS_CONSOLE,
    },
}
every_run = pytest.mark.parametrize("name", RUNS)


@pytest.fixture(autouse=True)
def _runs(ledger):
    """Copies the runs into ./runs, as if this test's ledger had confirmed the first losses of "killed"."""
    shutil.copytree(DATA / "0.2.0", "runs")
    position = Path("runs/killed/delivery/ledger/DESTINATION.json")
    position.rename(position.with_stem(hashlib.sha256(bytes(ledger.folder)).hexdigest()[:16]))
    # A writer on another host counts as alive for a while, which must not depend on this machine's clock.
    summary = Path("runs/killed/run.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"updated": 0}))


def expected(name):
    return {"id": name, "name": name, "dir": Path("runs", name).absolute()} | BLANK | RUNS[name]


def comparable(value):
    return "nan" if value != value else value


def by_step(by_key, describe):
    return {key: [(step, describe(thing)) for step, thing in pairs] for key, pairs in by_key.items()}


def first_pixel(path):
    with PIL.Image.open(path) as image:
        return image.convert("L").getpixel((0, 0))


def members(name):
    """Every member that `Run` had in release 0.2.0, in a form that can be written as a literal."""
    run = read_run(Path("runs", name))
    loss = run.series("loss")
    assert len(loss.times) == len(loss.steps)
    assert (loss.times > 1.79e9).all()
    as_they_are = "id name dir project tags group notes parent status params provenance console texts tables"
    return {member: getattr(run, member) for member in as_they_are.split()} | {
        "references": run.references,
        "metrics": by_step(run.metrics, comparable),
        "series": list(zip(loss.steps.tolist(), loss.values.tolist(), strict=True)),
        "summary": {key: comparable(value) for key, value in run.summary.items()},
        "artifacts": {key: path.read_text() for key, path in run.artifacts.items()},
        "images": by_step(run.images, first_pixel),
        "media": by_step(run.media, Path.read_text),
        "histograms": {
            key: [(step, one.sum, one.min, one.max, one.counts) for step, one in pairs]
            for key, pairs in run.histograms.items()
        },
        "findings": [
            (one.kind, one.ranks, one.step, one.key, one.where, one.text, one.resolved, one.time)
            for one in run.findings
        ],
    }


def cli(*arguments):
    result = CliRunner().invoke(ranktrack, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def sync(jobs, name):
    jobs.run(sys.executable, "-m", "ranktrack", "sync", name, "--to", "ledger")


def fields(ledger, kind, *names):
    return [tuple(record[name] for name in names) for record in ledger.records(kind)]


def merged(ledger, kind, field):
    return {key: value for record in ledger.records(kind) for key, value in record[field].items()}


def test_the_folders_hold_every_kind_of_entry_and_the_tests_every_member():
    lines = [line for path in Path("runs").glob("*/journal.jsonl") for line in path.read_text().splitlines()]
    assert {json.loads(line)["kind"] for line in lines} == set(KINDS.split())
    surface = Path(__file__).with_name("surface-0.2.0.txt").read_text().splitlines()
    released = {line.rpartition(".")[2] for line in surface if line.startswith("name ranktrack.Run.")}
    assert set(expected("ranks")) == released


@every_run
def test_a_run_opens_whole_with_and_without_its_cache(name, capsys):
    assert members(name) == expected(name)
    Path("runs", name, "synopsis").unlink(missing_ok=True)
    assert members(name) == expected(name)
    assert capsys.readouterr().err == ""


def test_the_command_line_reads_them():
    listed = {run["id"]: run["status"] for run in json.loads(cli("ls", "--json"))}
    assert listed == {name: expected(name)["status"] for name in RUNS}
    assert [run["id"] for run in json.loads(cli("ls", "--json", "--where", "loss>10"))] == ["ranks"]
    for name in RUNS:
        assert name in cli("ls")
        shown = [line.split() for line in cli("show", name).splitlines()]
        assert ["loss", f"{RUNS[name]['summary']['loss']:g}"] in [words[:2] for words in shown]
        assert expected(name)["status"] in cli("why", name)
    assert "'grad' is NaN at step 0, first on rank 1 (node)" in cli("why", "ranks")


@pytest.mark.slow
def test_sync_delivers_every_kind_of_record_once(jobs, ledger):
    sync(jobs, "ranks")
    sync(jobs, "ranks")
    run = expected("ranks")
    assert ledger.statuses == ["finished"]
    assert merged(ledger, "Params", "values") == run["params"]
    assert merged(ledger, "Provenance", "values") == run["provenance"]
    surviving = FIRST_POINTS | {"loss": run["series"], "tokens": [(0, 21), (1, 21), (2, 21), (3, 21)]}
    delivered = {key: ledger.points(key) for (key,) in fields(ledger, "Point", "key")}
    assert by_step(delivered, comparable) == surviving
    assert ledger.console == run["console"]
    texts = fields(ledger, "Text", "name", "text")
    assert texts.pop(2)[0] == "endings/attempt-1"
    assert texts == list(run["texts"].items())
    assert fields(ledger, "Text", "alert")[-1] == ("info",)
    assert fields(ledger, "Artifact", "name", "content") == [("model.pt", "weights")]
    assert fields(ledger, "Reference", "name", "uri") == [("data", "s3://bucket/data")]
    assert fields(ledger, "MetricDefinition", "pattern", "x", "best") == [("loss", "tokens", "min")]
    assert [row for (rows,) in fields(ledger, "Rows", "rows") for row in rows] == SAMPLES
    histograms = fields(ledger, "Distribution", "key", "step", "histogram")
    assert [(key, step, one["sum"]) for key, step, one in histograms] == [
        ("weights", 1, 23),
        ("weights", 3, 47),
    ]
    images = [("findings/ranks", 0, None), ("digit", 1, "at 1"), ("digit", 3, "at 3")]
    assert fields(ledger, "Image", "key", "step", "caption") == images
    assert [Path(path).read_text() for (path,) in fields(ledger, "html", "path")] == [
        "<p>10/1</p>",
        "<p>20/3</p>",
    ]
    assert [finding["text"] for (finding,) in fields(ledger, "Notice", "finding")] == [NAN_REPORT]
    assert fields(ledger, "Annotation", "tags", "notes").count((["second"], "after")) == 1
    annotated = {"loss.best": 9.5, "loss.last": 17.5, "grade": "good", "limit": math.inf}
    assert merged(ledger, "Annotation", "summary").items() >= annotated.items()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fork", "launched", "format-1-partway"])
def test_sync_delivers_the_other_runs(name, jobs, ledger):
    sync(jobs, name)
    delivered = {key: ledger.points(key) for (key,) in fields(ledger, "Point", "key")}
    assert by_step(delivered, comparable) == RUNS[name]["metrics"]
    assert ledger.console == RUNS[name]["console"]
    assert ledger.statuses == ["finished"]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["sync", "resume"])
def test_a_killed_run_delivers_the_rest_once_with_its_provisional_points(first, jobs, ledger):
    if first == "sync":
        sync(jobs, "killed")
        assert ledger.statuses == ["failed"]
    with make_tracker("ledger", run_id="killed") as tracker:
        tracker.log_metrics({"loss": 9})
    sync(jobs, "killed")
    assert ledger.points("loss") == [(3, 3.5), (4, 4), (5, 5), (6, 9)]
    assert ledger.points("slow") == [(0, 7.5)]
    assert [one["sum"] for (one,) in fields(ledger, "Distribution", "histogram")] == [7]
    assert [ledger.console.count(f"step {step}\n") for step in range(6)] == [0, 0, 0, 0, 1, 1]
    assert ledger.statuses[-1] == "finished"


@every_run
def test_a_resume_goes_on_and_keeps_all_that_was_there(name):
    with make_tracker(run_id=name, console="off") as tracker:
        tracker.log_metrics({"loss": 99})
    was = expected(name)
    point = (was["series"][-1][0] + 1, 99)
    changes = {
        "status": "finished",
        "series": [*was["series"], point],
        "metrics": was["metrics"] | {"loss": [*was["metrics"]["loss"], point]},
        "summary": was["summary"] | {"loss": 99},
        "provenance": None,
    }
    assert members(name) | {"provenance": None} == was | changes


@every_run
def test_a_fork_and_a_rewind_keep_what_came_before_their_step(name):
    was = expected(name)
    with make_tracker(run_id="child", fork=f"{name}@1") as tracker:
        tracker.log_metrics({"loss": 99})
    with make_tracker(run_id=name) as tracker:
        tracker.rewind(1)
        tracker.log_metrics({"loss": 99})
    for now in (members("child"), members(name)):
        assert now["series"] == [*was["series"][:2], (2, 99)]
        assert now["params"] == was["params"]
        assert now["artifacts"] == was["artifacts"]
        for member in ("histograms", "images", "media"):
            kept = {key: [one for one in some if one[0] <= 1] for key, some in was[member].items()}
            assert now[member] == {key: some for key, some in kept.items() if some}
    assert members("child")["parent"] == (name, 1)


@pytest.mark.slow
def test_a_job_that_is_requeued_after_an_upgrade_continues_its_run_by_id(jobs):
    source = """
        import ranktrack, torch.distributed as dist
        dist.init_process_group("gloo")
        with ranktrack.make_tracker() as tracker:
            tracker.log_metrics({"loss": 9}, 6)
    """
    jobs.script(source, "train.py")
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    env |= {"SLURM_JOB_ID": 4242, "SLURM_RESTART_COUNT": 1, "RANKTRACK_RUN_ID": "killed"}
    for job in [jobs.start(sys.executable, "train.py", env=env | {"RANK": rank}) for rank in range(2)]:
        job.wait()
    assert members("killed")["series"][-1] == (6, 9)


def test_a_pickled_tracker_loads_as_an_inert_copy(capsys):
    with pickle.loads((DATA / "tracker-0.2.0.pickle").read_bytes()) as tracker:
        assert isinstance(tracker, Tracker)
        assert (tracker.rank, tracker.world_size, tracker.is_writer) == (0, 2, False)
        assert tracker.run_id == tracker.run_dir.name == "ranks"
        tracker.log_metrics({"loss": 1})
        assert tracker.all_reduce() == {}
    assert capsys.readouterr().err.count("copy, and logs nothing") == 1
    assert members("ranks") == expected("ranks")
