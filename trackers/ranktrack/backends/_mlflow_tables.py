"""MLflow's tables. Its `log_table` downloads and uploads the whole table, so each part is one of its own."""

from __future__ import annotations

import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ranktrack._model.records import Image, Rows
from ranktrack.backends._mlflow_files import TABLE, Files
from ranktrack.backends._names import Names
from ranktrack.backends._tables import Part, Span, spans_in
from ranktrack.backends._text import for_json

if TYPE_CHECKING:
    from mlflow import MlflowClient

_LISTED = "mlflow.loggedArtifacts"
"""The tag that lists the files which the UI shows as tables."""
_LONGEST_TAG = 5000
_README = b"Each folder is one table. Its files are named after their first and last row, and their time.\n"


class TableFiles:
    """The `Store` of a run's tables. The keys that it sees are folders, from `in_folder` and `captioned`."""

    def __init__(
        self,
        client: MlflowClient,
        run_id: str,
        files: Files,
        tags: Mapping[str, str],
        warn: Callable[[str], None],
    ) -> None:
        self._client, self._id, self._files = client, run_id, files
        self._names = Names(TABLE, warn)
        self._listed: list[dict[str, str]] = json.loads(tags.get(_LISTED, "[]"))
        self._has_readme = False

    def in_folder(self, record: Rows) -> Rows:
        if not self._has_readme:  # also finds a store that cannot be written before rows are held back
            self._files.add_bytes("ranktrack-tables/README.txt", _README)
            self._has_readme = True
        folder = f"ranktrack-tables/{self._names[record.key]}"
        return Rows(key=folder, rows=record.rows, offset=record.offset, time=record.time)

    def captioned(self, image: Image, name: str) -> Rows:
        """The image grid has no captions, but a table can show a picture beside one."""
        cell = {"type": "image", "filepath": f"{name}.png", "compressed_filepath": f"{name}+compressed.webp"}
        folder = f"ranktrack-captions/{self._names[image.key]}/step-{image.step}"
        row = {"step": image.step, "image": cell, "caption": image.caption}
        return Rows(key=folder, rows=[row], offset=image.index, time=image.time)

    def spans(self, key: str) -> list[Span]:
        return spans_in(file.path for file in self._client.list_artifacts(self._id, key))

    def put(self, part: Part) -> None:
        path, columns = f"{part.key}/{part.span.name}.json", part.columns
        # Listed first: a file that exists is not stored again, and so would never be listed.
        if (entry := {"path": path, "type": "table"}) not in self._listed:
            listed = _fitted([*self._listed, entry])
            self._client.set_tag(self._id, _LISTED, json.dumps(listed), synchronous=True)
            self._listed = listed
        table = {"columns": columns, "data": part.cells(columns, for_json)}
        self._files.add_bytes(path, json.dumps(table, ensure_ascii=False).encode())


def _fitted(listed: list[dict[str, str]]) -> list[dict[str, str]]:
    """Leaves out the oldest parts of the tables that have the most."""
    while len(json.dumps(listed)) > _LONGEST_TAG:
        tables = [re.sub(r"/step--?\d+$", "", posixpath.dirname(entry["path"])) for entry in listed]
        del listed[tables.index(Counter(tables).most_common(1)[0][0])]
    return listed
