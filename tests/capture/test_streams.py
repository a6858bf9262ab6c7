"""Whatever wraps or replaces the standard streams, a line is once in the terminal and once in the log."""

import io
import logging
import re
import sys

from ranktrack import list_runs, make_tracker
from tests.support.runs import the_run

SCRIPT = """
import contextlib, io, itertools, logging, sys, time
import colorama, rich.console, rich.live, tqdm
import ranktrack

class Tee:
    def __init__(self, stream):
        self.streams = [stream, open("tee.log", "a")]
    def write(self, text):
        for stream in self.streams:
            stream.write(text)
    def flush(self):
        for stream in self.streams:
            stream.flush()

class Hoarder(Tee):
    kept = ""
    def write(self, text):
        self.kept += text
    def flush(self):
        super().write(self.kept)
        self.kept = ""

class Slotted:
    __slots__ = ("write", "flush")
    def __init__(self, stream):
        self.write, self.flush = lambda text: stream.write(text), stream.flush

@contextlib.contextmanager
def wrapped(wrap):
    with contextlib.redirect_stdout(wrap(sys.stdout)), contextlib.redirect_stderr(wrap(sys.stderr)):
        yield

def console():
    return rich.console.Console(force_terminal=True)

WRAPPERS = {
    "tee": lambda: wrapped(Tee),
    "tees": lambda: wrapped(lambda stream: Tee(Tee(stream))),
    "hoarder": lambda: wrapped(Hoarder),
    "slotted": lambda: wrapped(Slotted),
    "colorama": lambda: wrapped(lambda stream: colorama.AnsiToWin32(stream, strip=True).stream),
    "merged": lambda: contextlib.redirect_stderr(sys.stdout),
    "status": lambda: console().status("working"),
    "live": lambda: rich.live.Live("one\\ntwo", console=console(), transient=True),
}
logging.basicConfig(format="%(message)s")

def lines(label):
    print(f"<{label}", "print>", flush=True)
    print(f"<{label} error>", file=sys.stderr, flush=True)
    logging.warning(f"<{label} logging>")

for (name, wrapper), order in itertools.product(WRAPPERS.items(), ["before", "after"]):
    if order == "after":
        tracker = ranktrack.make_tracker(run_id=f"{name}-{order}")
    with wrapper():
        if order == "before":
            tracker = ranktrack.make_tracker(run_id=f"{name}-{order}")
        lines(f"{name}-{order} within")
    lines(f"{name}-{order} outside")
    tracker.finish()

with contextlib.redirect_stdout(io.StringIO()):
    tracker = ranktrack.make_tracker(run_id="others")
print("<others restored>")
with contextlib.redirect_stdout(io.StringIO()):
    print("<others hidden>")
for step in tqdm.trange(2, mininterval=0):
    tqdm.tqdm.write(f"<others step {step}>")
sys.stdout.flush()
sys.stdout = open(1, "w", closefd=False)
while "write" not in vars(sys.stdout):
    time.sleep(0.01)
print("<others reopened>")
with wrapped(Tee):
    tracker.log_metrics({"a": 1}, 0)
    tracker.log_metrics({"a": 1}, 1, reduce="sum")
    tracker.finish()
"""


def test_each_line_is_once_in_the_terminal_and_once_in_the_log(jobs):
    output = jobs.python(SCRIPT, env={"TERM": "xterm"}).output
    runs = {run.id: run.console for run in list_runs()}
    others = runs.pop("others")
    assert len(runs) == 16
    for name, console in runs.items():
        kinds = ("error", "logging", "print")
        expected = [f"<{name} {place} {kind}>" for place in ("outside", "within") for kind in kinds]
        assert sorted(console.splitlines()) == expected
        assert sorted(re.findall(f"<{name} .*?>", output)) == expected
    expected = ["<others restored>", "<others step 0>", "<others step 1>", "<others reopened>"]
    assert re.findall("<others.*?>", others) == re.findall("<others.*?>", output) == expected
    assert re.findall(r"\d/2", others) == ["2/2"]
    assert others.count("with both reduce=") == output.count("with both reduce=") == 1, "its own warning"


class Notebook(io.TextIOBase):
    """Like a kernel's stream, it leads to no descriptor."""

    def __init__(self):
        self.shown = ""

    def write(self, text):
        self.shown += text


class Wrapper:
    def __init__(self, stream):
        self.stream = stream

    def write(self, text):
        self.stream.write(text)


def test_a_handler_is_caught_that_holds_a_notebooks_stream_under_a_wrapper(monkeypatch):
    notebook, logger = Notebook(), logging.Logger("made earlier")
    logger.addHandler(logging.StreamHandler(notebook))
    monkeypatch.setattr(sys, "stdout", Wrapper(notebook))
    with make_tracker():
        print("printed")
        logger.warning("logged")
    assert notebook.shown == the_run().console == "printed\nlogged\n"
    assert (list(vars(notebook)), list(vars(sys.stdout))) == (["shown"], ["stream"])
