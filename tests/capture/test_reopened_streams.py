"""A standard stream that the program builds anew is stored from its first line, once."""

import io
import pickle
import re

import pytest

from ranktrack import list_runs, make_tracker

SCRIPT = """
import codecs, io, os, sys, time
import ranktrack

WAYS = {
    "rewrapped": lambda old, fd: io.TextIOWrapper(old.buffer),
    "by-line": lambda old, fd: io.TextIOWrapper(old.buffer, line_buffering=True),
    "gb18030": lambda old, fd: io.TextIOWrapper(old.buffer, encoding="gb18030"),
    "detached": lambda old, fd: io.TextIOWrapper(old.detach(), encoding="utf-8"),
    "codecs": lambda old, fd: codecs.getwriter("utf-8")(old.buffer),
    "codecs-detached": lambda old, fd: codecs.getwriter("utf-8")(old.detach()),
    "reconfigured": lambda old, fd: old.reconfigure(line_buffering=True) or old,
    "open": lambda old, fd: open(fd, "w", closefd=False),
    "io-open": lambda old, fd: io.open(fd, "w", 1, closefd=False),
    "fdopen": lambda old, fd: os.fdopen(os.dup(fd), "w", buffering=1),
    "unbuffered": lambda old, fd: io.TextIOWrapper(open(fd, "wb", 0, closefd=False), write_through=True),
    "binary": lambda old, fd: io.TextIOWrapper(open(fd, "wb", closefd=False)),
}
kept = []
for label, way in WAYS.items():
    sys.stdout, sys.stderr = (open(fd, "w", closefd=False) for fd in (1, 2))
    kept += sys.stdout, sys.stderr
    tracker = ranktrack.make_tracker(run_id=label)
    print(f"<{label} before>", flush=True)
    sys.stdout, sys.stderr = way(sys.stdout, 1), way(sys.stderr, 2)
    kept += sys.stdout, sys.stderr
    print(f"<{label} first 好>")
    print(f"<{label} error>", file=sys.stderr)
    if label in ("rewrapped", "binary"):  # nothing flushes it, and it is stored while the run is live
        while "first" not in ranktrack.read_run(tracker.run_dir).console:
            time.sleep(0.05)
    print(f"<{label} second>")
    sys.stdout.flush()
    binary = sys.stdout.stream if "codecs" in label else sys.stdout.buffer
    binary.write(f"<{label} bytes>\\n".encode())
    print(f"<{label} last>")
    tracker.finish()
    sys.stdout.flush()
    sys.stderr.flush()

with ranktrack.make_tracker(run_id="dropped"):
    open(1, "w", closefd=False).write("<dropped first>\\n")
    os.write(1, b"<past Python>\\n")
    with open("file", "w") as file:
        print("<not printed>", file=open(file.fileno(), "w", closefd=False))
"""


@pytest.mark.slow
def test_each_line_is_once_in_the_terminal_and_once_in_the_log(jobs):
    output = jobs.python(SCRIPT, env={"PYTHONUTF8": "1"}).output
    runs = {run.id: run.console.splitlines() for run in list_runs()}
    assert runs.pop("dropped") == ["<dropped first>"]
    assert output.endswith("<dropped first>\n<past Python>\n"), "a dropped stream is flushed at once"
    assert len(runs) == 12
    for label, lines in runs.items():
        lines.remove(f"<{label} error>")
        assert lines == [f"<{label} {word}>" for word in ("before", "first 好", "second", "bytes", "last")]
        shown = sorted(re.findall(rf"<{label} (\w+)", output))
        assert shown == ["before", "bytes", "error", "first", "last", "second"]


def test_open_works_as_ever_and_is_put_back():
    original = open
    with make_tracker():

        class Opener:
            opens = open

        with pytest.raises(FileNotFoundError):
            Opener().opens("missing")
        assert open is io.open is pickle.loads(pickle.dumps(open))
        assert pickle.loads(pickle.dumps(original)) is original
    assert open is io.open is original
