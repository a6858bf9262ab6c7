"""The demo's run, as a user sees it in MLflow's own web pages."""

import contextlib
import re
import shlex
import shutil
import sys

import pytest

from ranktrack import list_runs
from tests.support.jobs import free_port, require_program, until
from tests.support.servers import LEAN, answers

OFFLINE = [
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
TIMEOUT_MS = 180_000
"""On a crowded machine, drawing all charts has taken over a minute."""
NO_ANIMATIONS = """
    const sheet = new CSSStyleSheet();
    sheet.replaceSync("*, ::before, ::after { animation: none !important; transition: none !important }");
    document.adoptedStyleSheets = [sheet];
"""
"""Without a GPU, the pages' spinners would take the time that the charts need."""


@contextlib.contextmanager
def browsing(url):
    """Yields a page in a headless Chromium that can reach only `url`, and Playwright's `expect`."""
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1600, "height": 3600})  # Charts load only when in view.
        page.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        page.add_init_script(NO_ANIMATIONS)
        # The assistant's panel would have the server look for other programs on this machine.
        page.route(
            lambda asked: not asked.startswith(f"{url}/") or "/assistant/" in asked, lambda r: r.abort()
        )
        try:
            yield page, expect
        finally:
            page.screenshot(path="last-page.png")
            browser.close()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.preloaded("torch")
def test_the_demos_params_curves_tables_images_and_log_are_in_the_mlflow_ui(jobs):
    require_program("chromium", "chromium")
    demo = sys.executable, "-m", "ranktrack_integrations.mnist", "--nproc", 2, "--epochs", 2
    trained = jobs.run(*demo, env={"RANKTRACK_BACKEND": "mlflow", "PWD": jobs.folder})
    (run,) = list_runs()
    printed = shlex.split(re.search("see the run on mlflow: (.*)", trained.output)[1])
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    server = jobs.start(*printed, "--port", port, "--workers", 1, env=LEAN)
    until(lambda: answers(url) or server.process.poll() is not None, timeout=180)
    assert answers(url), server.output

    with browsing(url) as (page, expect):
        page.goto(f"{url}/#/experiments/1/runs")
        page.locator(".ag-row a[href*='/runs/']").first.click()
        expect(page.get_by_text("Finished", exact=True)).to_be_visible()
        for name, value in run.params.items():
            cells = re.compile(f"^{re.escape(name)}{re.escape(str(value))}$")
            expect(page.get_by_role("row").filter(has_text=cells)).to_be_visible()
        best = page.get_by_role("row").filter(has_text="val/accuracy.best")
        expect(best).to_contain_text(str(run.summary["val/accuracy.best"]))
        page.screenshot(path="overview.png")

        page.get_by_role("tab", name="Model metrics").click()
        cards = page.get_by_test_id("experiment-view-compare-runs-card")
        medians = [(step, found.quantile(0.5)) for step, found in run.histograms["val/true_probability"]]
        for key, points in {**run.metrics, "val/true_probability/histogram.p50": medians}.items():
            chart = cards.filter(has_text=f"({key})").locator(".js-plotly-plot")
            expect(chart.locator("path.js-line").first).to_be_attached()
            drawn = chart.evaluate("plot => plot.data[0].x.map((step, i) => [step, plot.data[0].y[i]])")
            assert list(map(tuple, drawn)) == points, key
        assert run.images.keys() == {"val/confusion_matrix", "val/misclassified"}
        for key, images in run.images.items():
            card = cards.filter(has_text=key)
            step = card.get_by_role("spinbutton")  # It starts at 0, where there is no image.
            step.fill(str(images[-1][0]))
            step.blur()
            image = card.locator("img").first
            expect(image).to_have_js_property("complete", True)
            expect(image).not_to_have_js_property("naturalWidth", 0)
        page.screenshot(path="charts.png")

        page.get_by_role("tab", name="Artifacts").click()
        expect(page.get_by_text("model.pt", exact=True)).to_be_visible()
        page.get_by_text("console.log", exact=True).first.click()
        assert "val/accuracy" in run.console
        expect(page.locator("pre").first).to_have_text(run.console)

        artifacts = re.sub("/artifacts.*", "/artifacts", page.url)
        folder = next(jobs.folder.rglob("ranktrack-tables")).parent

        def open_first(pattern):
            page.goto(f"{artifacts}/{min(folder.glob(pattern)).relative_to(folder)}")
            page.reload()

        open_first("ranktrack-tables/val/confusion/*.json")
        expect(page.get_by_role("columnheader", name="read as 0")).to_be_visible()
        rows = "|".join("".join(map(str, row.values())) for row in run.tables["val/confusion"])
        expect(page.get_by_role("row").filter(has_text=re.compile(f"^({rows})$")).nth(9)).to_be_visible()
        page.screenshot(path="table.png")

        open_first("ranktrack-captions/val/misclassified/*/*.json")
        captioned = page.get_by_role("row").filter(has_text=re.compile(r"\d read as \d")).first
        expect(captioned.locator("img").first).to_have_js_property("naturalWidth", 112)
        page.screenshot(path="captions.png")
