"""The live view of `show --follow`."""

import os
import re
import signal
import sys
import termios

import numpy as np
import pexpect
import pytest
from rich.cells import cell_len
from rich.console import Console

from ranktrack._cli.render import live
from ranktrack._cli.runs import RunDetails
from ranktrack._journal.read.replay import Replay
from tests.cli.incidents import build, finding
from tests.cli.runs import has_curve, start_live
from tests.journal.storages import Journal, block

ENTER = "\x1b[?1049h"
LEAVE = "\x1b[?1049l"


def timed(keys, steps, times):
    return block(dict.fromkeys(keys, np.ones(len(steps))), steps)._replace(times=np.array(times, float))


def test_the_step_rate_is_that_of_the_last_half_minute_of_the_last_attempt(tmp_path):
    journal = Journal(tmp_path)

    def text(now):
        found = live.step_rate(Replay(tmp_path).advance())
        return found and found.text(now)

    journal.commit(timed(["loss"], range(100), range(100)))
    for step in range(100, 1100):
        journal.commit(timed(["loss"], [step], [75 + step / 4]))
    journal.commit(timed(["val/loss"], [3], [349]), timed(["system/cpu", "time/data"], [5000], [355]))
    assert text(357) == "step 1099, 4 steps/s, last step 7s ago"
    journal.start()
    assert text(400) is None
    journal.commit(timed(["loss"], [500], [400]))
    assert text(399) == "step 500, last step 0s ago"
    journal.commit(timed(["loss"], [501], [520]))
    assert text(620) == "step 501, 120 s/step, last step 1m40s ago"


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1, 9, 200])
def test_the_view_fits_every_terminal(count):
    findings = [finding("outlier", (rank,), key=f"{rank}" * 90) for rank in range(20)]
    folder = build("a", findings * bool(count), name="n" * 300, tags=["损失" * 90])
    run = RunDetails(folder)
    keys = [*(f"{'损失' * 40}{index}" for index in range(count - 1)), "zz/loss"][:count]
    with (folder / "journal.jsonl").open("ab") as file:
        points = Journal(folder.with_name("points"))
        points.commit(*[block(dict.fromkeys(keys, (-1.2345e-100, 2.0)), [0, 10**9])] * bool(keys))
        file.writelines(points.path.read_bytes().splitlines(keepends=True)[1:])
    run.update()
    for width, height in [(80, 24), (81, 25), (80, 60), (119, 31), (160, 50), (300, 24)]:
        console = Console(width=width)
        with console.capture() as captured:
            console.print(live.view(run, (), width, height, can_quit=True))
        shown = captured.get()
        assert len(shown.splitlines()) <= height
        assert max(map(cell_len, shown.splitlines())) <= width
        assert "q quits" in shown
        assert ("outlier: rank 0" if count else "no step yet, no open findings") in shown
        assert has_curve(shown) == bool(re.search(r"^zz/loss +2 +1000000000 ", shown, re.M)) == bool(count)


@pytest.mark.slow
def test_it_follows_a_resize_and_leaves_the_terminal_as_it_was(jobs):
    start_live(jobs)
    env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    words = ["-m", "ranktrack", "show", "live", "--follow"]
    for ending, status in (("q", 0), ("\x03", 130), (signal.SIGTERM, 143)):
        settings = {
            "env": env | {"TERM": "xterm"},
            "dimensions": (24, 80),
            "encoding": "utf-8",
            "timeout": 90,
        }
        with pexpect.spawn(sys.executable, words, **settings) as view:
            modes = termios.tcgetattr(view.child_fd)
            view.expect_exact(ENTER)
            view.expect(r"step 0, last step \w+ ago, no open findings {20,40}\S*  q quits")
            assert termios.tcgetattr(view.child_fd) != modes
            view.send("x\x1bOQ")  # F2
            view.setwinsize(50, 160)
            view.expect(r"no open findings {100,}")
            view.send(ending) if isinstance(ending, str) else view.kill(ending)
            view.expect_exact(LEAVE)
            view.expect(pexpect.EOF)
            assert view.before.strip() == "\x1b[?25h"  # the cursor is shown again
            assert termios.tcgetattr(view.child_fd) == modes
            assert view.wait() == status
