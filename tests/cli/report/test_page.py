"""The page, as a person sees it in a browser."""

import base64
import contextlib
import math
import re
from pathlib import Path

import numpy as np
import pytest

from ranktrack import make_tracker
from ranktrack._journal.rank_history import read_history
from tests.cli.histories import History, cause
from tests.cli.report.browser import IS_DRAWN, chromium, opened
from tests.cli.report.simulated import HOUR, SLOW_FROM, job_with_straggler
from tests.cli.runs import record

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror=alert(1)><b>%{x}</b><a href='http://example.invalid'>{{7*7}}"
SECRET = "hf_" + "q7Zk" * 9


@pytest.fixture
def report(cli):
    """Writes the report of some runs, and returns its page."""
    with chromium() as browser, contextlib.ExitStack() as pages:

        def write_and_open(*runs, width=1280):
            path = Path(cli("report", *runs).stdout.strip())
            return pages.enter_context(opened(browser, path, width))

        yield write_and_open


def drawn_rows(page, name):
    """Returns the cells of one of the map's layers, by the row's label."""
    traces = page.evaluate("document.getElementById('map').data")
    labels = page.evaluate("document.getElementById('map').layout.yaxis.ticktext")
    (cells,) = [trace["z"] for trace in traces if trace["name"] == name]
    names = [re.sub(r".*?(\d+)</.*", r"\1", label) for label in labels]
    return dict(zip(names, np.array(cells, float), strict=True))


def bold_labels(page):
    return page.locator("#map .ytick tspan[style*=bold]").all_text_contents()


def hover(page, chart, x, y):
    """Moves the mouse to a point of a chart, and returns the label that appears."""
    chart.scroll_into_view_if_needed()
    box = chart.locator(".nsewdrag").first.bounding_box()
    (left, right), (low, high) = chart.evaluate("({layout}) => [layout.xaxis.range, layout.yaxis.range]")
    across = (x - left) / (right - left)
    down = (high - y) / (high - low)
    page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"], steps=2)
    return chart.locator(".hovertext").text_content()


def zoom_in(page, chart):
    """Drags across the middle of a chart."""
    chart.scroll_into_view_if_needed()
    box = chart.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 50, steps=4)
    page.mouse.up()


@pytest.mark.preloaded("torch")
def test_the_faulty_rank_of_a_real_job_is_found_on_the_page(ranks, report):
    def train(rank):
        import torch

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        with make_tracker(run_id="real") as tracker:
            for step in range(40):
                batch = torch.full((2, 4), math.nan if (rank, step) == (2, 30) else 1.0)
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
                tracker.log_metrics({"progress": step / 7}, step)

    ranks(train, size=3)
    assert read_history(Path("runs/real"))
    page = report("real", width=390)
    assert page.inner_text("#suspect strong").startswith("rank 2 ")
    assert "nonfinite: rank 2" in page.inner_text("#happened")
    assert bold_labels(page) == ["2"]
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert (drawn_rows(page, "loss not finite")["2"] == 1).any()

    page.click("#quantities >> text=Step time")
    page.click("text=Show the moment")
    assert page.inner_text("#quantities [aria-pressed=true]") == "Loss"
    assert page.is_visible("text=Show the whole run")
    *others, suspect = page.evaluate("document.getElementById('map').data.filter((each) => each.yaxis)")
    assert suspect["name"] == "2"
    assert {trace["line"]["color"] != suspect["line"]["color"] for trace in others} == {True}
    assert [sum(y is not None for y in trace["y"]) for trace in (*others, suspect)] == [31, 31, 30]


def test_the_odd_ranks_of_a_large_job_have_rows_with_their_hosts(report):
    page = report(job_with_straggler(2048, straggler=1234, silent=[77]))
    assert bold_labels(page) == ["rank 1234"]
    assert "node154" in page.text_content("#map")
    assert "Of 2,048 ranks on 256 hosts" in page.inner_text("#ranks")
    rows = drawn_rows(page, "values")
    late = int(0.8 * len(rows["1234"]))
    assert rows.pop("1234")[late] > 0.9
    assert max(row[late] for row in rows.values()) < 0.5
    assert [name for name, row in drawn_rows(page, "silent").items() if (row == 1).any()] == ["77"]
    assert "data.py:41 in read_shard" in page.inner_text("#stacks .suspect")

    page.click("text=Show the moment")
    began, _ = page.evaluate("document.getElementById('map').layout.xaxis.range")
    assert 0 < began * 60 < SLOW_FROM * HOUR
    page.click("#quantities >> text=Memory")
    assert "1 GiB" in hover(page, page.locator("#map"), 50, 0)
    page.click("text=Show the whole run")
    zoom_in(page, page.locator("#map"))
    page.wait_for_selector("text=Show the whole run")
    assert 15 < page.evaluate("document.getElementById('map').data[0].x[0]") < 21


def test_curves_are_searched_zoomed_and_compared(report):
    values = [(step, 1 / (step + 3)) for step in range(20)]
    for run_id, rate in (("a", 0.5), ("b", 10.0), ("c", 2.0)):
        scaled = [(step, rate * value) for step, value in values]
        record(run_id, {"loss": scaled, "val/score": [(0, rate)]}, system_metrics=False)
        with make_tracker(run_id=run_id, console="off", system_metrics=False) as tracker:
            tracker.log_params({"lr": rate, "seed": 1})
    page = report("a", "b", "c")
    assert page.locator("#differences table tbody tr").all_inner_texts() == ["lr\t0.5\t10.0\t2.0"]
    for order in ("acb", "bca"):
        page.click("#results th >> text=val/score")
        assert "".join(page.locator("#results td:first-child").all_inner_texts()) == order

    page.fill("#search", "LOS")
    page.wait_for_function(IS_DRAWN)
    assert page.locator("#charts figcaption strong").all_inner_texts() == ["loss"]
    chart = page.locator(".chart")
    assert chart.locator(".scatterlayer .trace").count() == 3
    assert hover(page, chart, 4, 10 / 7) == f"b{10.0 * (1 / 7)!r}step 4"

    zoom_in(page, chart)
    page.wait_for_function("() => document.querySelector('.chart').layout.xaxis.range[0] > 3")
    assert chart.evaluate("({layout}) => layout.xaxis.range[1]") < 16
    page.check("#log-scale")
    assert chart.evaluate("({layout}) => layout.yaxis.type") == "log"
    assert chart.evaluate("({layout}) => layout.xaxis.range[0]") > 3
    page.fill("#search", "val/*")
    assert page.locator("#charts figcaption strong").all_inner_texts() == ["val/score"]


def test_hostile_text_stays_text_and_secrets_stay_masked(report, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    Path("page.html").write_text(
        "<script>alert(1)</script><meta http-equiv=refresh content='0;url=//a.invalid'>"
    )
    with make_tracker(run_id="a", name=HOSTILE, system_metrics=False) as tracker:
        tracker.log_params({HOSTILE: HOSTILE, "command": f"--with {SECRET}"})
        tracker.log_metrics({HOSTILE: 1.0}, 0)
        tracker.log_table("rows", [{HOSTILE: HOSTILE}], 0)
        tracker.log_histogram(f"h{HOSTILE}", [1.0, 2.0], 0)
        tracker.log_image("image", np.zeros((4, 4), np.uint8), 0, caption=HOSTILE)
        tracker.log_media("page", "page.html", 0)
        print(HOSTILE, SECRET)
    page = report("a")
    for place in (
        "h1",
        "#charts figcaption",
        "#details td",
        ".logged",
        "#histograms",
        "figure:has(img)",
        "#console",
    ):
        assert HOSTILE in page.locator(place).all_text_contents()[0], place
    assert "<script>alert(1)</script>" in page.inner_text("figure pre")
    (source,) = page.locator("img").evaluate_all("(images) => images.map((image) => image.src)")
    assert base64.b64decode(source.partition(",")[2]).startswith(b"\x89PNG")
    assert SECRET not in Path("a.html").read_text()

    hosts = ["<b>x</b>&amp;"] * 2
    history = History("b").attempt(0, 9, cause(8, text=HOSTILE), stepping=[1, 2, 3], hosts=hosts)
    history.attempt(20, 30, stepping=[21, 22], hosts=hosts)
    page = report("b")
    assert hosts[0] in page.text_content("#map .ytick")
    assert hosts[0] in hover(page, page.locator("#map"), 2.5, 0)
    assert {"restart", "exception"} <= set(page.locator("#map .annotation-text").all_text_contents())
    assert page.evaluate("document.getElementById('map').layout.xaxis.range[1]") < 20
    assert "No metrics have been logged" in page.inner_text("#curves")

    page = report("a", "b")
    assert HOSTILE[:50] in hover(page, page.locator(".chart"), 0, 1)
    assert not page.locator("a, img").count()
