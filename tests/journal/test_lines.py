"""Reading the journal: old formats, torn and damaged lines, unknown kinds, and a full disk."""

import json
import math
import os
import shutil
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ranktrack import TrackerError, list_runs, make_tracker, read_run
from ranktrack._journal import lines
from ranktrack._journal.layout import JOURNAL
from ranktrack._model.entries import ArtifactEntry
from tests.support.jobs import require, require_namespaces
from tests.support.runs import the_run

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


@pytest.fixture
def folder():
    return shutil.copytree(FORMAT_1, Path("runs/format-1")).absolute()


def test_a_run_of_format_1_opens_whole():
    run = read_run(FORMAT_1)
    assert (run.id, run.name, run.project, run.tags, run.status) == ("format-1", "n", "p", ("t",), "finished")
    assert (run.params, run.texts) == ({"model.layers": [1, 2], "lr": 0.2}, {"notes": "text"})
    assert run.metrics["loss"] == [(0, 1.5), (1, 2.5), (0, 3.5), (1, 4.5)]
    assert repr(run.metrics["odd"]) == "[(0, nan), (1, inf)]"
    assert "hello\n" in run.console
    assert "[rank 1] the program called finish('failed')\n" in run.console
    assert run.artifacts["model.pt"].read_text() == "weights"
    assert [(step, path.read_bytes()[:4]) for step, path in run.images["digit"]] == [(3, b"\x89PNG")]
    assert run.provenance["world_size"] == "2"


def test_a_run_of_format_2_opens_whole():
    run = read_run(FORMAT_2)
    assert (run.id, run.status, run.params, run.console) == ("format-2", "finished", {"lr": 0.1}, "hello\n")
    assert run.metrics["loss"] == [(0, 1.5), (1, 2.5), (2, 3.25), (0, 4.5), (3, 5.5)]
    assert repr(run.metrics["odd"]) == "[(0, nan), (1, inf)]"
    assert (run.metrics["late"], run.summary["loss"]) == ([(2, 7.0)], 5.5)
    assert run.series("loss").times.tolist() == [0, 1, 2, 0, 3]
    assert (run.artifacts["model.pt"].read_text(), run.texts) == ("weights", {"notes": "text"})


def test_a_run_of_format_1_can_be_continued_and_delivered(folder, ledger):
    with make_tracker("ledger", run_id="format-1") as tracker:
        tracker.log_metrics({"loss": 5.5})
    assert json.loads((folder / "run.json").read_text())["format"] == 3  # so that release 0.1 refuses it
    assert (
        ledger.points("loss") == the_run().metrics["loss"] == [*read_run(FORMAT_1).metrics["loss"], (2, 5.5)]
    )


@pytest.mark.parametrize("source", [FORMAT_1, FORMAT_2], ids=["1", "2"])
def test_a_cut_at_any_byte_leaves_the_entries_before_it(source):
    folder = shutil.copytree(source, Path("run"))
    journal = folder / JOURNAL
    whole = journal.read_bytes()
    entries = list(lines.read(folder))
    for size in reversed(range(len(whole))):
        os.truncate(journal, size)
        assert list(lines.read(folder, skipped=pytest.fail)) == [e for e in entries if e[2] <= size]
        if size % 17 == 0:
            assert read_run(folder).status in ("failed", "finished")


def test_a_run_with_a_torn_line_can_be_continued(folder, capsys):
    os.truncate(folder / JOURNAL, (folder / JOURNAL).stat().st_size - 9)
    assert the_run().status == "failed"
    make_tracker(run_id="format-1").finish()
    assert (the_run().status, capsys.readouterr().err) == ("finished", "")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_damage_costs_only_the_lines_it_touches_and_is_reported(folder, data):
    whole = (FORMAT_1 / JOURNAL).read_bytes()
    entries = list(lines.read(FORMAT_1))
    at = data.draw(st.integers(0, len(whole) - 30))
    junk = data.draw(
        st.binary(min_size=1, max_size=20).filter(lambda junk: whole[at] not in (junk[0], ord("\n")))
    )
    (folder / JOURNAL).write_bytes(whole[:at] + junk + whole[at + len(junk) :])
    skipped = []
    found = list(lines.read(folder, skipped=skipped.append))
    assert all(entry in entries for entry in found)
    assert all(entry in found for entry in entries if entry[2] <= at or entry[1] > at + len(junk))
    assert "skipped a damaged line" in skipped[0]
    assert read_run(folder).id == "format-1"


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(min_size=1), st.lists(st.floats(), min_size=1))
@pytest.mark.slow
def test_any_key_and_any_float_come_back_exactly(key, values):
    with make_tracker() as tracker:
        for value in values:
            tracker.log_metrics({key: value})
    stored = [value for _, value in read_run(tracker.run_dir).metrics[key]]
    assert all(a == b or (math.isnan(a) and math.isnan(b)) for a, b in zip(stored, values, strict=True))
    for line in (tracker.run_dir / JOURNAL).read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


def test_a_newer_format_is_refused_by_name_and_left_untouched(folder, capsys):
    (folder / "run.json").write_text('{"format": 4}')
    for attempt in (lambda: read_run(folder), lambda: make_tracker(run_id="format-1")):
        with pytest.raises(TrackerError, match=r"has run format 4, .* upgrade ranktrack"):
            attempt()
    assert list_runs() == []
    assert "has run format 4" in capsys.readouterr().err
    assert (folder / JOURNAL).read_bytes() == (FORMAT_1 / JOURNAL).read_bytes()


def test_a_lost_summary_is_rebuilt_from_the_journal(folder):
    (folder / "run.json").write_text("")
    assert (the_run().name, the_run().status) == ("n", "finished")


def test_a_journal_from_elsewhere_cannot_point_outside_its_folder(folder):
    Path("private").write_text("mine")
    (folder / "files" / "link").symlink_to(Path("private").absolute())
    with (folder / JOURNAL).open("ab") as journal:
        for path in ("../../private", str(Path("private").absolute()), "files/link"):
            journal.write(lines.encode(ArtifactEntry("stolen", path, 0)))
    assert list(the_run().artifacts) == ["model.pt"]


def test_what_is_no_run_is_named():
    with pytest.raises(TrackerError, match="nowhere is not a run folder"):
        read_run("nowhere")
    assert list_runs("nowhere") == []


FULL_DISK = """
    import os, sys, pathlib, ranktrack
    with ranktrack.make_tracker(dir="small") as tracker:
        tracker.log_metrics({"a": 0.1}, 0)
        tracker.flush()
        os.system("cat /dev/zero >small/filler 2>/dev/null")
        for step in range(1, 5000):
            tracker.log_metrics({"a": 0.1}, step)
            if step % 1000 == 0:
                tracker.flush()
        tracker.log_artifact(__file__)
        if sys.argv[1] == "freed":
            os.remove("small/filler")
    run = ranktrack.read_run(tracker.run_dir)
    print("result", run.status, len(run.metrics["a"]) == 5000, run.metrics["a"][0])
"""


@pytest.mark.parametrize("later", ["freed", "full"])
@pytest.mark.slow
def test_a_full_disk_gives_one_warning_and_a_readable_journal(jobs, later):
    require_namespaces()
    require(
        jobs.run("unshare", "-m", "true", check=False).returncode == 0, "mount namespaces are not allowed"
    )
    jobs.script(FULL_DISK)
    command = f"mkdir small && mount -t tmpfs -o size=1m none small && python script.py {later}"
    output = jobs.run("unshare", "-m", "sh", "-c", command).output
    assert output.count("cannot write to") == 1
    assert f"result finished {later == 'freed'} (0, 0.1)" in output
    assert ("are lost" in output, "damaged" in output) == (later == "full", False)


def test_an_entry_of_an_unknown_kind_is_skipped_and_a_start_in_a_newer_format_is_refused(folder, capsys):
    def append(body):
        with (folder / JOURNAL).open("ab") as journal:
            journal.write(b'{"crc":"%08x",%b\n' % (zlib.crc32(body), body))

    append(b'"kind":"hologram","depth":3}')
    assert (the_run().status, capsys.readouterr().err) == ("finished", "")
    append(b'"kind":"start","format":99,"id":{"other":"fields"}}')
    with pytest.raises(TrackerError, match=r"has run format 99, .* upgrade ranktrack"):
        read_run(folder)
