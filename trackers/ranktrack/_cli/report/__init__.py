"""`ranktrack report`: one HTML file about a run, or about several.

`facts` makes the texts and tables, and `rank_map` and `thinning` the numbers for the charts. The folder page/
has the templates, the style, and the script that draws the charts with Plotly. Users' text is escaped by the
templates, and by `inert` in that script. Besides, the page's policy allows no other script and no network.
"""

from __future__ import annotations

import base64
import hashlib
import importlib.util
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ranktrack._cli.report import facts, rank_map, thinning
from ranktrack._cli.runs import RunDetails
from ranktrack._model.records import TrackerError
from ranktrack._model.text import printable

_PAGE = Path(__file__).with_name("page")


def write_report(folders: Sequence[Path], output: Path | None) -> Path:
    """Writes the page, and returns its path."""
    library = _plotting_library()
    runs = [RunDetails(folder) for folder in dict.fromkeys(folders)]
    data: dict[str, Any] = {"runs": [run.overview.label for run in runs], "curves": thinning.curves_of(runs)}
    if len(runs) == 1:
        data["map"] = rank_map.rank_map(runs[0])
        page = _render("run.html", library, data, facts.of_run(runs[0]))
        output = output or Path(f"{runs[0].folder.name}.html")
    else:
        page = _render("runs.html", library, data, facts.of_runs(runs))
        output = output or Path("comparison.html")
    output.write_text(page, "utf-8")
    return output.absolute()


def _plotting_library() -> str:
    """Returns Plotly's JavaScript. Its Python is not needed, and is not imported."""
    plotly = importlib.util.find_spec("plotly")
    if not (plotly and plotly.origin and importlib.util.find_spec("jinja2")):
        raise TrackerError("a report needs Plotly and Jinja: pip install plotly jinja2")
    return (Path(plotly.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def _render(template: str, library: str, data: dict[str, Any], texts: dict[str, Any]) -> str:
    import jinja2
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    scripts = [library, (_PAGE / "report.js").read_text("utf-8")]
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    # Without any "<", no name can end the element that holds the data.
    encoded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return environment.get_template(template).render(
        texts,
        data=data,
        encoded_data=Markup(encoded),
        scripts=list(map(Markup, scripts)),
        allowed_scripts=" ".join(f"'sha256-{each}'" for each in hashes),
        written=facts.moment(time.time()),
    )
