import logging
import os
import select
import subprocess
import sys

import pytest

from ranktrack import make_tracker
from ranktrack._capture import console as screen
from ranktrack._capture.console import ConsoleRateLimit, Screen
from ranktrack._coordinator.mergers import ConsoleMerger
from tests.support.jobs import until
from tests.support.runs import the_run


def test_both_streams_and_earlier_logging_handlers_are_captured_and_then_restored(capsys):
    logger = logging.Logger("made earlier")
    logger.addHandler(logging.StreamHandler())
    before = dict(vars(sys.stdout))
    with make_tracker():
        print("out")
        logger.warning("err")
        print("unfinished", end="")
    print(" after")
    assert the_run().console == "out\nerr\nunfinished\n"
    assert capsys.readouterr() == ("out\nunfinished after\n", "err\n")
    assert vars(sys.stdout) == before


def test_a_progress_bar_leaves_its_last_state(capsys):
    with make_tracker():
        print("before")
        for done in range(10_000):
            print(f"\r\x1b[32m{done + 1}/10000\x1b[0m", end="")
        print("\nafter")
    assert the_run().console == "before\n10000/10000\nafter\n"
    assert capsys.readouterr().out.count("\r") == 10_000


@pytest.mark.parametrize(
    ("written", "left"),
    [
        (["a\r\nb\r\n"], ["a", "b"]),
        (["bar\r   \rtext\n"], ["text"]),
        (["outer 1", "\n\rinner 1\x1b[A", "\n\rinner 2\x1b[A", "\router 2\n"], ["outer 2", "inner 2"]),
        (["a 1\nb 1", "\r\x1b[2K\x1b[1A\x1b[2Ka 2\nb 2\n"], ["a 2", "b 2"]),
        (["\x1b[3", "1mred\x1b]0;title\x07\n"], ["red"]),
        (["x" * 50_000, "y\n"], ["x" * 32_000 + "... [cut]"]),
    ],
)
def test_redrawn_output_becomes_what_the_terminal_would_show(written, left):
    screen = Screen()
    for text in written:
        screen.write(text, 0)
    assert screen.take(0, everything=True) == left


def test_a_flood_is_cut_and_counted(monkeypatch):
    monkeypatch.setattr(screen, "BURST_CHARACTERS", 100)
    rate_limit = ConsoleRateLimit()
    assert rate_limit.filter(["x" * 30] * 10, 0)[2:] == ["ranktrack: 8 lines dropped: too much output"]
    assert rate_limit.filter(["later"], 1) == ["later"]


def test_what_many_ranks_repeat_is_folded():
    merger = ConsoleMerger()
    for rank in range(6):
        merger.add(rank, "stdout", f"same\nown {rank}\n")
    own = "".join(f"[rank {rank}] own {rank}\n" for rank in range(1, 6))
    assert [text for _, text in merger.take(0)] == [
        "same\nown 0\n",
        f"[ranks 1-5] same\n{own}",
    ]


@pytest.mark.slow
def test_every_ranks_lines_reach_the_backend_marked(ranks, ledger):
    def work(rank):
        with make_tracker("ledger"):
            print(f"I am {rank}\x07")

    ranks(work, 4)
    expected = ["I am 0\\x07"] + [f"[rank {rank}] I am {rank}\\x07" for rank in (1, 2, 3)]
    assert sorted(ledger.console.splitlines()) == expected
    assert ledger.console == the_run().console


@pytest.mark.slow
def test_native_mode_catches_c_and_subprocesses_and_waits_for_no_child(jobs):
    output = jobs.python("""
        import ctypes, os, subprocess, sys, ranktrack
        with ranktrack.make_tracker(console="native"):
            print("python", flush=True)
            text = b"c" * 1000 + b"\\n"
            ctypes.PyDLL(None).dprintf(1, b"%s", text * 500)  # more than a pipe holds, with the GIL
            subprocess.run("echo shell >&2", shell=True)
            child = subprocess.Popen(["sleep", "1000"])
            print("buffered")
        print("after")
        child.kill()
    """).output
    assert the_run().console == "python\n" + ("c" * 1000 + "\n") * 500 + "shell\nbuffered\n"
    assert output == the_run().console + "after\n"
    until(lambda: not jobs.alive())


def test_native_mode_lets_a_segfaults_trace_through(jobs):
    source = """
        import ctypes, faulthandler, ranktrack
        faulthandler.enable()
        ranktrack.make_tracker(console="native")
        ctypes.string_at(0)
    """
    job = jobs.python(source, check=False)
    until(lambda: not jobs.alive())
    assert "Segmentation fault" in job.output


@pytest.mark.parametrize("console", ["python", "native"])
@pytest.mark.slow
def test_pdb_keeps_line_editing_on_a_terminal(jobs, console):
    script = jobs.script(f"""
        import os, pdb, ranktrack
        with ranktrack.make_tracker(console="{console}"):
            assert os.isatty(1) and os.isatty(2)
            pdb.set_trace()
            pass
    """)
    terminal, theirs = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    seen = bytearray()

    def shown(prompts):
        if select.select([terminal], [], [], 0)[0]:
            seen.extend(os.read(terminal, 4096))
        return seen.count(b"(Pdb) ") >= prompts

    with subprocess.Popen(
        [sys.executable, script], env={**os.environ, "TERM": "xterm"}, **streams
    ) as process:
        try:
            until(lambda: shown(1))
            os.write(terminal, b"p 41\x1b[D0\n")  # the left arrow
            until(lambda: shown(2))
            os.write(terminal, b"c\n")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(terminal)
            os.close(theirs)
    assert "401\n" in the_run().console
