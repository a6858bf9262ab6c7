"""All that MLflow keeps as a run's files: artifacts, images, text and the console log."""

from __future__ import annotations

import posixpath
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ranktrack._model.records import Artifact, Console, Image, Text
from ranktrack.backends._names import NOT_A_PATH, Names, Rule

if TYPE_CHECKING:
    from mlflow import MlflowClient

_REFUSED = r"[^\w./ ,=+@()\[\]-]"
_OURS = r"^(images|texts|console(-[0-9a-f]{8})?(\.\d+)?\.log)(/|$)"
FILE = Rule("artifact", 200, _REFUSED, f"{NOT_A_PATH}|{_OURS}", file=True)
TEXT = Rule("text name", 200, _REFUSED, rf"{NOT_A_PATH}|\.txt/", file=True)
IMAGE = Rule("image key", 100, r"[^A-Za-z0-9_./ -]", NOT_A_PATH)

PART = 4_000_000
"""Bytes per console file. MLflow cannot append, so each flush uploads the whole of the last one."""


class Files:
    def __init__(self, client: MlflowClient, run_id: str, console: str, warn: Callable[[str], None]) -> None:
        self._client, self._id, self._console = client, run_id, console
        self._files, self._texts, self._images = (Names(rule, warn) for rule in (FILE, TEXT, IMAGE))
        self._warn = warn
        self._part, self._content, self._changed = "", bytearray(), False

    def add_artifact(self, artifact: Artifact) -> None:
        name = self._files[artifact.name]
        folder, base = posixpath.split(name)
        old = [file for file in self._client.list_artifacts(self._id, folder or None) if file.path == name]
        if old and (old[0].is_dir or artifact.path.is_dir()):
            self._delete(name)
        if artifact.path.is_dir():
            self._client.log_artifacts(self._id, str(artifact.path), name)
            return
        with tempfile.TemporaryDirectory() as scratch:  # MLflow names an artifact after its file
            (link := Path(scratch, base)).symlink_to(artifact.path.absolute())
            self._client.log_artifact(self._id, str(link), folder or None)

    def add_text(self, text: Text) -> None:
        self._client.log_text(self._id, text.text, f"texts/{self._texts[text.name]}.txt")

    def add_image(self, image: Image) -> None:
        """As `log_image(key=, step=)` does, but without a random name, which would show a repeat twice."""
        import PIL.Image

        key = self._images[image.key].replace("/", "~")
        unique = uuid.uuid5(uuid.NAMESPACE_OID, f"{key} {image.step} {image.time}")
        name = f"images/{key}+step+{image.step}+timestamp+{int(image.time * 1000)}+{unique}"
        with PIL.Image.open(image.path) as picture:
            self._client.log_image(self._id, picture, f"{name}.png")
            picture.thumbnail((256, 256))
            self._client.log_image(self._id, picture, f"{name}+compressed.webp")
        self._client.set_tag(self._id, "mlflow.loggedImages", True, synchronous=True)

    def add_console(self, console: Console) -> None:
        """Puts the text at its offset, so a repeat overwrites itself."""
        data, offset = console.text.encode(), console.offset
        while data:
            index, start = divmod(offset, PART)
            self._turn_to(f"{self._console}.{index + 1}.log" if index else f"{self._console}.log")
            piece, data = data[: PART - start], data[PART - start :]
            self._content += b" " * (start - len(self._content))
            self._content[start : start + len(piece)] = piece
            self._changed = True
            offset += len(piece)

    def flush(self) -> None:
        if self._changed:
            with tempfile.TemporaryDirectory() as scratch:
                (file := Path(scratch, self._part)).write_bytes(self._content)
                self._client.log_artifact(self._id, str(file))
            self._changed = False

    def _turn_to(self, part: str) -> None:
        if part == self._part:
            return
        self.flush()
        content = b""
        if any(file.path == part for file in self._client.list_artifacts(self._id)):
            with tempfile.TemporaryDirectory() as scratch:
                content = Path(self._client.download_artifacts(self._id, part, scratch)).read_bytes()
        self._part, self._content = part, bytearray(content)

    def _delete(self, name: str) -> None:
        try:
            delete_artifact(self._client, self._id, name)
        except Exception as error:
            self._client.list_artifacts(self._id)  # raises if the cause is an outage
            self._warn(f"files of an older {name!r} remain, since MLflow could not delete them: {error}")


def delete_artifact(client: Any, run_id: str, name: str) -> None:
    """Private API: the client has no call for this."""
    client._tracking_client._get_artifact_repo(run_id).delete_artifacts(name)
