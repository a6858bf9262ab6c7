"""Opens reports in a real Chromium that has no network."""

import contextlib
import shutil

from tests.support.jobs import require_program

OFFLINE = ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
TIMEOUT_MS = 180_000
IS_DRAWN = (
    "() => [...document.querySelectorAll('.chart, #map')].every((each) => each.querySelector('.xtick'))"
)


@contextlib.contextmanager
def chromium():
    require_program("chromium", "chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@contextlib.contextmanager
def opened(browser, path, width=1280):
    """Yields the page once its charts are drawn. It may log no error, open no dialog and ask for nothing."""
    troubles = []
    page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
    page.set_default_timeout(TIMEOUT_MS)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", troubles.append)
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda asked: asked.url == path.as_uri() or troubles.append(asked.url[:200]))
    with contextlib.closing(page):
        page.goto(path.as_uri())
        page.wait_for_function(IS_DRAWN)
        yield page
    assert not troubles
