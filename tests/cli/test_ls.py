import json

import psutil
import pytest
from rich.text import Text

from ranktrack._cli.terminal import span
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
    }


def test_no_runs_is_no_error(cli):
    assert "there are no runs" in cli("ls").stderr
    assert json.loads(cli("ls", "--json").stdout) == []


def test_a_narrow_terminal_cuts_names_but_never_ids_and_a_pipe_cuts_nothing(cli, monkeypatch):
    record("20260101-120000-abcdef", name="名" * 60, project="p" * 60, backend="mlflow,wandb", mode="offline")
    assert "名" * 60 in cli("ls").stdout
    monkeypatch.setenv("FORCE_COLOR", "1")
    header, line = Text.from_ansi(cli("ls").stdout.rstrip()).split()
    assert max(header.cell_len, line.cell_len) <= 80
    assert "20260101-120000-abcdef" in line.plain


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
    assert "failed on rank 0\nvanished" in cli("show", "live").stdout


def test_spans_have_two_units():
    assert list(map(span, [-3, 0.5, 59, 187, 3600, 90_000])) == ["0s", "0s", "59s", "3m07s", "1h00m", "1d01h"]
