import csv
import io
import json
import math

import psutil
import pytest
from rich.text import Text

from ranktrack._cli.render.terminal import span
from ranktrack.testing import MemoryBackend
from tests.cli.runs import record, row, start_live


def test_a_backend_instance_is_never_offered_for_sync(cli):
    folder = record("a", backend=MemoryBackend())
    (position,) = folder.glob("delivery/memory/*.json")
    position.write_text("{}")  # as if it had got nothing
    assert json.loads(cli("ls", "--json").stdout)[0]["unsent"] == []


def test_it_lists_status_ranks_last_step_and_what_is_unsent(cli):
    record("good", project="p", name="first")
    record("bad", {}, status="failed", backend="mlflow,wandb", mode="offline")
    output = cli("ls").stdout
    assert [line.split()[0] for line in output.splitlines()] == ["RUN", "good", "bad"]
    good, bad = (dict(zip(row(output, "RUN"), row(output, id), strict=True)) for id in ("good", "bad"))
    assert good.items() >= {"NAME": "first", "STATUS": "finished", "RANKS": "1", "STEP": "2"}.items()
    assert bad.items() >= {"STATUS": "failed", "STEP": "-", "UNSENT": "mlflow,wandb"}.items()


def test_its_json_has_the_documented_fields(cli):
    folder = record("a", tags=["t"], backend="comet", mode="offline")
    (run,) = json.loads(cli("ls", "--json").stdout)
    assert run.pop("started") > run.pop("duration") >= 0
    assert run == {
        "id": "a",
        "name": None,
        "project": None,
        "tags": ["t"],
        "dir": str(folder),
        "status": "finished",
        "stalled_for": None,
        "world_size": 1,
        "last_step": 2,
        "unsent": ["comet"],
        "group": None,
        "params": {},
        "summary": {"loss": 2.0},
    }


def test_no_runs_is_no_error(cli):
    assert "there are no runs" in cli("ls").stderr
    assert json.loads(cli("ls", "--json").stdout) == []


def test_a_narrow_terminal_cuts_names_but_never_ids_and_a_pipe_cuts_nothing(cli, monkeypatch):
    record(
        "20260101-120000-abcdef",
        name="名" * 60 + "-7",
        project="p" * 60,
        backend="mlflow,wandb",
        mode="offline",
    )
    assert "名" * 60 in cli("ls").stdout
    monkeypatch.setenv("FORCE_COLOR", "1")
    header, line = Text.from_ansi(cli("ls").stdout.rstrip()).split()
    assert max(header.cell_len, line.cell_len) <= 80
    assert "20260101-120000-abcdef" in line.plain and "名-7" in line.plain


@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="needs Linux")
def test_it_does_not_read_journals(cli):
    folder = record(
        "a", {"loss": [(step, step / 7) for step in range(20_000)]}, backend="wandb", mode="offline"
    )
    cli("ls")
    before = psutil.Process().io_counters().read_chars
    cli("ls")
    assert psutil.Process().io_counters().read_chars - before < (folder / "journal.jsonl").stat().st_size / 4


@pytest.mark.slow
def test_a_run_whose_writer_died_is_not_running(cli, jobs):
    job = start_live(jobs)
    assert "running" in row(cli("ls").stdout, "live")
    job.process.kill()
    job.wait(check=False)
    assert "failed" in row(cli("ls").stdout, "live")
    assert "was lost, and nothing is known" in cli("show", "live").stdout


def test_spans_have_two_units():
    assert list(map(span, [-3, 0.5, 59, 187, 3600, 90_000])) == ["0s", "0s", "59s", "3m07s", "1h00m", "1d01h"]


def sweep():
    for index, (lr, loss) in enumerate([(0.1, 0.5), (0.001, math.nan), (0.0031622776, 0.25)]):
        params = {"lr": lr, "note": "=1+1\x1b[2J", "STEP": -1, "path": "/data/" + "x" * 90}
        metrics = {"val/loss": [(7, loss)]}
        record(
            f"20260101-120000-00000{index}", metrics, name=f"trial-{index}", project="sweep", params=params
        )


def test_a_search_shows_what_it_went_by_or_the_chosen_columns(cli):
    sweep()
    header, *lines = map(
        str.split, cli("ls", "--where", "lr<1e-2", "--sort", "-val/loss").stdout.splitlines()
    )
    assert header[-3:] == ["UNSENT", "lr", "val/loss"]
    assert [line[-2:] for line in lines] == [["0.003162", "0.25"], ["0.001", "nan"]]
    header, line, *_ = map(str.split, cli("ls", "--columns", "STEP,step,note").stdout.splitlines())
    assert (header, line[2:]) == (["RUN", "NAME", "STEP", "STEP", "note"], ["-1", "7", "=1+1\\x1b[2J"])
    assert "no run of 3 meets lr>1" in cli("ls", "--where", "lr>1").stderr
    assert "Did you mean 'val/loss'?" in cli("ls", "--sort", "val_los", status=1).stderr
    cli("ls", "--csv", "--json", status=2)


def test_its_csv_is_inert_and_its_json_strict_and_both_keep_every_digit(cli):
    sweep()
    rows = list(csv.DictReader(io.StringIO(cli("ls", "--csv").stdout)))
    expected = {"params.lr": "0.0031622776", "params.note": "'=1+1\\x1b[2J", "params.STEP": "-1", "group": ""}
    assert rows[2].items() >= expected.items()
    assert cli("ls", "--csv", "--where", "lr>1", "--columns", "lr").stdout == "id,lr\n"
    runs = json.loads(cli("ls", "--json", "--columns", "lr,val/*").stdout, parse_constant=pytest.fail)
    assert (runs[1]["params"], runs[1]["summary"]) == ({"lr": 0.001}, {"val/loss": "NaN"})


def test_in_a_narrow_terminal_the_searched_columns_come_before_the_usual_ones(cli, monkeypatch):
    sweep()
    monkeypatch.setenv("FORCE_COLOR", "1")
    lines = Text.from_ansi(cli("ls", "--sort", "lr,path,val/loss").stdout.rstrip()).split()
    assert max(line.cell_len for line in lines) <= 80
    assert lines[-2].plain.split()[3::2] == ["0.003162", "0.25"]
    monkeypatch.setenv("COLUMNS", "50")
    result = cli("ls", "--columns", "params.STEP,val/*,note,path")
    assert "no room for note, path" in result.stderr
    above, header, *_ = map(str.split, Text.from_ansi(result.stdout).plain.splitlines())
    assert (above, header[2:]) == (["params.", "val/"], ["STEP", "loss"])


def test_the_step_goes_back_with_a_resume(cli):
    record("a", {"loss": [(300, 1.0)]})
    record("a", {"loss": [(120, 1.0)]})
    assert row(cli("ls").stdout, "a")[-2] == "120"
