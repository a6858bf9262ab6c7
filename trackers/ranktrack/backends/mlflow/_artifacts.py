"""What MLflow keeps among a run's artifacts: files, media, texts, tables and the console.

An artifact store cannot append, and some cannot overwrite. `MlflowFiles` uploads single records. `TableFiles`
stores each part of a table as a file of its own, and `ConsoleLog` spreads the console over a few files.
"""

from __future__ import annotations

import json
import math
import posixpath
import re
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ranktrack._model.records import Artifact, Console, Image, Media, Reference, Rows, Text
from ranktrack.backends._files import UploadProgress, files_in, temporary_file
from ranktrack.backends._names import NOT_A_PATH, AdaptedNames, NameRule, media_file
from ranktrack.backends._tables import RowSpan, TablePart, spans_in
from ranktrack.backends._text import for_json
from ranktrack.backends.mlflow._store import is_overwrite_refused, is_throttled

if TYPE_CHECKING:
    from mlflow import MlflowClient

_REFUSED = r"[^\w./ ,=+@()\[\]-]"
_OUR_NAMES = (
    r"^(images|texts|ranktrack-(tables|captions|media|references)|console(-[0-9a-f]{8})?(\.\d+)?\.log)(/|$)"
)
"""Matches the folders and files that this backend makes itself, which no artifact may replace."""
FILE = NameRule("artifact", 200, _REFUSED, f"{NOT_A_PATH}|{_OUR_NAMES}", file=True)
TEXT = NameRule("text name", 200, _REFUSED, rf"{NOT_A_PATH}|\.txt/", file=True)
FOLDER = NameRule("key", 150, _REFUSED, rf"{NOT_A_PATH}|^README\.txt", file=True)
TABLE = replace(FOLDER, what="table key", refused=r"[^\w./ =+@()-]")
"""A table's key is stricter, because `load_table` refuses a path that has a comma or a bracket."""
IMAGE = NameRule("image key", 100, r"[^A-Za-z0-9_./ -]", NOT_A_PATH)


_LISTED = "mlflow.loggedArtifacts"
"""The tag that lists the files which the UI shows as tables."""
LONGEST_TAG = 5000
"""The characters that MLflow keeps of a tag's value."""
_README = b"Each folder is one table. Its files are named after their first and last row, and their time.\n"
SMALL_LOG = 32_000
"""A console file of fewer bytes is uploaded again for any new text."""
LARGE_LOG = 4_000_000
"""A console file of more bytes is never uploaded again."""
LONGEST_CONSOLE_WAIT = 60.0
"""The seconds for which console text is held back at most."""
_THUMBNAIL = (256, 256)
"""The size of the small copy that the UI's image grid shows, as MLflow's own `log_image` makes it."""


class MlflowFiles:
    """Uploads a run's files.

    The uploader's file thread may add artifacts and media while its own adds text.
    """

    def __init__(
        self, client: MlflowClient, run_id: str, warn: Callable[[str], None], *, is_shared: bool
    ) -> None:
        """Takes as `is_shared` whether someone else has made the run, and so may have put files into it."""
        self._client = client
        self._run_id = run_id
        self._warn = warn
        self._is_shared = is_shared
        self._created: set[str] = set()
        """The artifacts that this uploader has made, which it may delete even in a shared run."""
        self._files = AdaptedNames(FILE, warn)
        self._texts = AdaptedNames(TEXT, warn)
        self._images = AdaptedNames(IMAGE, warn)
        self._folders = AdaptedNames(FOLDER, warn)
        self._progress = UploadProgress()
        self._has_warned = False
        self._has_images = False

    def add_artifact(self, artifact: Artifact) -> None:
        """Uploads an artifact.

        An older folder of that name is deleted first, or its other files would stay.
        """
        name = self._files[artifact.name]
        if not self._progress.has_begun((name, artifact.time)):
            folder = posixpath.dirname(name) or None
            old = [file for file in self._client.list_artifacts(self._run_id, folder) if file.path == name]
            if not old:
                self._created.add(name)
            elif old[0].is_dir or artifact.path.is_dir():
                if self._is_shared and name not in self._created:
                    self._warn(f"the run already has {name!r}, whose other files are left as they are")
                else:
                    self._delete(name)
        self._replace(name, artifact.path, artifact.time)

    def add_text(self, text: Text) -> None:
        self._replace_text(f"texts/{self._texts[text.name]}.txt", text.text, text.time)

    def add_reference(self, reference: Reference) -> None:
        name = f"ranktrack-references/{self._texts[reference.name]}.txt"
        self._replace_text(name, reference.uri, reference.time)

    def add_media(self, media: Media) -> None:
        name = f"ranktrack-media/{media_file(self._folders[media.key], media)}"
        self._replace(name, media.path, media.time)
        if media.caption:
            self._replace_text(f"{name}.txt", media.caption, media.time)

    def add_bytes(self, name: str, content: bytes) -> None:
        """Uploads content under a name that no other content can have."""
        with temporary_file(content) as file:
            self._add_once(name, file, 0)

    def add_image(self, image: Image) -> str:
        """Uploads an image for the UI's grid, and returns its name without a suffix.

        It does what `log_image(key=, step=)` does, but without a random name, which would show a repeat
        twice.
        """
        import PIL.Image

        key = self._images[image.key].replace("/", "~")
        unique = uuid.uuid5(uuid.NAMESPACE_OID, f"{key} {image.step} {image.time}")
        # Adding the index keeps the images of a batch apart, and in order.
        stamp = int(image.time * 1000) + image.index
        name = f"images/{key}+step+{image.step}+timestamp+{stamp}+{unique}"
        with PIL.Image.open(image.path) as picture, tempfile.TemporaryDirectory() as scratch:
            picture.thumbnail(_THUMBNAIL)
            small = Path(scratch, "small.webp")
            picture.save(small)
            self._add_once(f"{name}.png", image.path, image.time)
            self._add_once(f"{name}+compressed.webp", small, image.time)
        if not self._has_images:
            self._client.set_tag(self._run_id, "mlflow.loggedImages", True, synchronous=True)
            self._has_images = True
        return name

    def _replace_text(self, name: str, text: str, time: float) -> None:
        with temporary_file(text.encode()) as file:
            self._replace(name, file, time)

    def _replace(self, name: str, path: Path, time: float) -> None:
        """Uploads a file or folder over its older version, or beside it if the store cannot overwrite."""
        dated = _dated(name, time)
        if not self._progress.has_begun((dated, time)):
            try:
                for file in self._progress.remaining((name, time), files_in(path)):
                    self._upload(file, name / file.relative_to(path))
                return
            except Exception as error:
                if not is_overwrite_refused(error):
                    raise
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"MLflow's store cannot overwrite, so a new version gets a name such as {dated!r}")
        self._add_once(dated, path, time)

    def _add_once(self, name: str, path: Path, time: float) -> None:
        """Uploads under a name that no other content can have, so that a file which exists is a repeat."""
        for file in self._progress.remaining((name, time), files_in(path)):
            try:
                self._upload(file, name / file.relative_to(path))
            except Exception as error:
                if not is_overwrite_refused(error):
                    raise

    def _upload(self, file: Path, name: Path) -> None:
        """Uploads one file through a link, because MLflow names an artifact after its file."""
        with tempfile.TemporaryDirectory() as scratch:
            link = Path(scratch, name.name)
            link.symlink_to(file.absolute())
            self._client.log_artifact(self._run_id, str(link), posixpath.dirname(name) or None)

    def _delete(self, name: str) -> None:
        try:
            delete_artifact(self._client, self._run_id, name)
        except Exception as error:
            if is_throttled(error):
                raise
            self._client.list_artifacts(self._run_id)  # This raises if the cause is an outage.
            self._warn(f"files of an older {name!r} remain, since MLflow could not delete them: {error}")


def _dated(name: str, time: float) -> str:
    """Returns the name with the time before its extension."""
    stem, extension = posixpath.splitext(name)
    return f"{stem}-{datetime.fromtimestamp(time, timezone.utc):%Y%m%dT%H%M%S.%fZ}{extension}"


def delete_artifact(client: Any, run_id: str, name: str) -> None:
    """Deletes a file or folder by private API, since the client has no call for that."""
    client._tracking_client._get_artifact_repo(run_id).delete_artifacts(name)


class TableFiles:
    """The `TableStore` of a run. The keys that it sees are folders, from `in_folder` and `captioned`.

    MLflow's `log_table` downloads and uploads the whole table, so each part is stored as a table of its own.
    """

    def __init__(
        self,
        client: MlflowClient,
        run_id: str,
        files: MlflowFiles,
        tags: Mapping[str, str],
        warn: Callable[[str], None],
    ) -> None:
        self._client = client
        self._run_id = run_id
        self._files = files
        self._names = AdaptedNames(TABLE, warn)
        self._listed: list[dict[str, str]] = json.loads(tags.get(_LISTED, "[]"))
        self._has_readme = False

    def in_folder(self, record: Rows) -> Rows:
        """Returns the rows with their table's folder as the key."""
        # This upload also reveals a store that cannot be written, before any rows are held back.
        if not self._has_readme:
            self._files.add_bytes("ranktrack-tables/README.txt", _README)
            self._has_readme = True
        folder = f"ranktrack-tables/{self._names[record.key]}"
        return Rows(key=folder, rows=record.rows, offset=record.offset, time=record.time)

    def captioned(self, image: Image, name: str) -> Rows:
        """Returns a row that shows the image beside its caption, since the UI's image grid has no
        captions.
        """
        cell = {"type": "image", "filepath": f"{name}.png", "compressed_filepath": f"{name}+compressed.webp"}
        folder = f"ranktrack-captions/{self._names[image.key]}/step-{image.step}"
        row = {"step": image.step, "image": cell, "caption": image.caption}
        return Rows(key=folder, rows=[row], offset=image.index, time=image.time)

    def spans(self, key: str) -> list[RowSpan]:
        return spans_in(file.path for file in self._client.list_artifacts(self._run_id, key))

    def put(self, part: TablePart) -> None:
        path = f"{part.key}/{part.span.name}.json"
        columns = part.columns
        # The file is listed first: one that exists is not stored again, and so would never be listed.
        entry = {"path": path, "type": "table"}
        if entry not in self._listed:
            listed = _fitted_into_tag([*self._listed, entry])
            self._client.set_tag(self._run_id, _LISTED, json.dumps(listed), synchronous=True)
            self._listed = listed
        table = {"columns": columns, "data": part.cells(columns, for_json)}
        self._files.add_bytes(path, json.dumps(table, ensure_ascii=False).encode())


def _fitted_into_tag(listed: list[dict[str, str]]) -> list[dict[str, str]]:
    """Shortens the list of tables to a tag's length, by dropping the oldest parts of the largest tables."""
    while len(json.dumps(listed)) > LONGEST_TAG:
        tables = [re.sub(r"/step--?\d+$", "", posixpath.dirname(entry["path"])) for entry in listed]
        del listed[tables.index(Counter(tables).most_common(1)[0][0])]
    return listed


class ConsoleLog:
    """Keeps the console in `console.log`, `console.2.log` and so on, since the store cannot append.

    The last file is uploaded again only once it has grown by a quarter, so the traffic stays in proportion to
    the text. Text that has waited too long for that goes into a new file, unless the last one is small.
    """

    def __init__(self, client: MlflowClient, run_id: str, stem: str) -> None:
        self._client = client
        self._run_id = run_id
        self._stem = stem
        self._number = 1
        """The number of the last file."""
        self._stored = b""
        """The content of the last file."""
        self._waiting = b""
        self._uploaded_at = -math.inf
        self._offset: int | None = None
        """The console offset of the next record, or None before the stored files have been looked at."""
        self._stored_ahead = b""
        """The text that an earlier uploader has stored from `_offset` on."""
        self._can_overwrite = True

    def add(self, records: Sequence[Console]) -> None:
        """Takes the text that is not stored already. If this raises, none of the records was taken."""
        if self._offset is None:
            self._load(records[0].offset)
        records = [record for record in records if record.offset >= (self._offset or 0)]
        if not records:
            return
        text = "".join(record.text for record in records).encode()
        # Offsets alone cannot tell a repeat: a journal that lost its end gives them to new text.
        repeated = min(len(text), len(self._stored_ahead))
        is_repeat = _is_same_but_for_masking(text[:repeated], self._stored_ahead[:repeated])
        waiting = self._waiting + (text[repeated:] if is_repeat else text)
        self._waiting = b"" if self._upload_if_due(waiting) else waiting
        self._stored_ahead = self._stored_ahead[repeated:] if is_repeat else b""
        self._offset = records[-1].offset + len(records[-1].text.encode())

    def flush(self, *, now: bool = False) -> bool:
        """Uploads the waiting text if it is due, or `now`. Returns whether all text is stored."""
        if self._upload_if_due(self._waiting, now=now):
            self._waiting = b""
        return not self._waiting

    def _upload_if_due(self, text: bytes, *, now: bool = False) -> bool:
        """Uploads the text if there is enough of it, or it has waited long enough. Returns whether it did."""
        # Where nothing can be overwritten, each upload makes a file.
        is_worth_it = len(text) >= (len(self._stored) / 4 if self._can_overwrite else SMALL_LOG)
        if not text or not (
            now or is_worth_it or time.monotonic() - self._uploaded_at > LONGEST_CONSOLE_WAIT
        ):
            return False
        extends = (
            self._can_overwrite
            and len(self._stored) < LARGE_LOG
            and (is_worth_it or len(self._stored) < SMALL_LOG)
        )
        number = self._number if extends else self._number + 1
        content = self._stored + text if extends else text
        try:
            with temporary_file(content, self._name(number)) as file:
                self._client.log_artifact(self._run_id, str(file))
        except Exception as error:
            if not is_overwrite_refused(error):
                raise
            # The file may also be from an upload whose answer was lost, and then it has some of the text.
            self._stored = self._download(number)
            self._number = number
            self._can_overwrite = False
            self._upload_if_due(content[len(self._stored) :], now=True)
            return True
        self._number = number
        self._stored = content
        self._uploaded_at = time.monotonic()
        return True

    def _load(self, offset: int) -> None:
        """Downloads the last file, and all that earlier uploaders have stored from the console offset on."""
        sizes = {file.path: file.file_size or 0 for file in self._client.list_artifacts(self._run_id)}
        number = 1
        end = 0
        stored = b""
        ahead = b""
        while self._name(number) in sizes:
            begin = end
            end += sizes[self._name(number)]
            if end > offset or self._name(number + 1) not in sizes:
                stored = self._download(number)
                ahead += stored[max(0, offset - begin) :]
            number += 1
        self._number = max(1, number - 1)
        self._stored = stored
        self._stored_ahead = ahead
        self._offset = offset

    def _download(self, number: int) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            return Path(
                self._client.download_artifacts(self._run_id, self._name(number), scratch)
            ).read_bytes()

    def _name(self, number: int) -> str:
        return f"{self._stem}.{number}.log" if number > 1 else f"{self._stem}.log"


def _is_same_but_for_masking(text: bytes, stored: bytes) -> bool:
    """Compares two texts of one length. A secret that became known in between is stars in one of them."""
    return text == stored or all(
        new == old or ord("*") in (new, old) for new, old in zip(text, stored, strict=True)
    )
