"""The manual's samples run, and its links lead somewhere."""

import re

import pytest

from tests.support.jobs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in PAGES
    if page.name != "metrics.md"  # its recipes run on two ranks, in test_recipes.py
    for index, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1)
]


@pytest.mark.slow
@pytest.mark.parametrize("code", SAMPLES)
def test_a_sample_runs(jobs, code):
    assert "Traceback" not in jobs.python(code).output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
