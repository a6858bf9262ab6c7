"""What MLflow keeps as a run's files: artifacts, references, images, media and text."""

from __future__ import annotations

import posixpath
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ranktrack._model.records import Artifact, Image, Media, Reference, Text
from ranktrack.backends._mlflow_errors import is_overwrite_refused, is_throttled
from ranktrack.backends._names import NOT_A_PATH, Names, Rule, media_file
from ranktrack.backends._progress import Progress, files_in
from ranktrack.backends._scratch import file_of

if TYPE_CHECKING:
    from mlflow import MlflowClient

_REFUSED = r"[^\w./ ,=+@()\[\]-]"
_OURS = (
    r"^(images|texts|ranktrack-(tables|captions|media|references)|console(-[0-9a-f]{8})?(\.\d+)?\.log)(/|$)"
)
FILE = Rule("artifact", 200, _REFUSED, f"{NOT_A_PATH}|{_OURS}", file=True)
TEXT = Rule("text name", 200, _REFUSED, rf"{NOT_A_PATH}|\.txt/", file=True)
FOLDER = Rule("key", 150, _REFUSED, rf"{NOT_A_PATH}|^README\.txt", file=True)
TABLE = replace(FOLDER, what="table key", refused=r"[^\w./ =+@()-]")
"""`load_table` refuses a path that has a comma or a bracket."""
IMAGE = Rule("image key", 100, r"[^A-Za-z0-9_./ -]", NOT_A_PATH)


class Files:
    """One thread may add artifacts and images while another adds text."""

    def __init__(
        self, client: MlflowClient, run_id: str, warn: Callable[[str], None], *, is_shared: bool
    ) -> None:
        """A run `is_shared` if it was made by someone else, who may have put files into it."""
        self._client, self._id, self._warn = client, run_id, warn
        self._is_shared = is_shared
        self._created: set[str] = set()
        self._files, self._texts, self._images = (Names(rule, warn) for rule in (FILE, TEXT, IMAGE))
        self._folders = Names(FOLDER, warn)
        self._progress, self._has_warned, self._has_images = Progress(), False, False

    def add_artifact(self, artifact: Artifact) -> None:
        name = self._files[artifact.name]
        if not self._progress.has_begun((name, artifact.time)):
            folder = posixpath.dirname(name) or None
            old = [file for file in self._client.list_artifacts(self._id, folder) if file.path == name]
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
        """For a name that only this content can have."""
        with file_of(content) as file:
            self._add_once(name, file, 0)

    def add_image(self, image: Image) -> str:
        """As `log_image(key=, step=)` does, but without a random name, which would show a repeat twice.

        Returns its name, without a suffix.
        """
        import PIL.Image

        key = self._images[image.key].replace("/", "~")
        unique = uuid.uuid5(uuid.NAMESPACE_OID, f"{key} {image.step} {image.time}")
        stamp = int(image.time * 1000) + image.index  # keeps a batch apart, and in order
        name = f"images/{key}+step+{image.step}+timestamp+{stamp}+{unique}"
        with PIL.Image.open(image.path) as picture, tempfile.TemporaryDirectory() as scratch:
            picture.thumbnail((256, 256))
            picture.save(small := Path(scratch, "small.webp"))
            self._add_once(f"{name}.png", image.path, image.time)
            self._add_once(f"{name}+compressed.webp", small, image.time)
        if not self._has_images:
            self._client.set_tag(self._id, "mlflow.loggedImages", True, synchronous=True)
            self._has_images = True
        return name

    def _replace_text(self, name: str, text: str, time: float) -> None:
        with file_of(text.encode()) as file:
            self._replace(name, file, time)

    def _replace(self, name: str, path: Path, time: float) -> None:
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
        """For a name that only this content can have, so that a file which exists is a repeat."""
        for file in self._progress.remaining((name, time), files_in(path)):
            try:
                self._upload(file, name / file.relative_to(path))
            except Exception as error:
                if not is_overwrite_refused(error):
                    raise

    def _upload(self, file: Path, name: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:  # MLflow names an artifact after its file
            (link := Path(scratch, name.name)).symlink_to(file.absolute())
            self._client.log_artifact(self._id, str(link), posixpath.dirname(name) or None)

    def _delete(self, name: str) -> None:
        try:
            delete_artifact(self._client, self._id, name)
        except Exception as error:
            if is_throttled(error):
                raise
            self._client.list_artifacts(self._id)  # raises if the cause is an outage
            self._warn(f"files of an older {name!r} remain, since MLflow could not delete them: {error}")


def _dated(name: str, time: float) -> str:
    stem, extension = posixpath.splitext(name)
    return f"{stem}-{datetime.fromtimestamp(time, timezone.utc):%Y%m%dT%H%M%S.%fZ}{extension}"


def delete_artifact(client: Any, run_id: str, name: str) -> None:
    """Private API: the client has no call for this."""
    client._tracking_client._get_artifact_repo(run_id).delete_artifacts(name)
