"""The code that an attempt ran, and the patches that tell it from a commit or from another attempt's.

An attempt keeps each file that differs from its commit as two whole texts, before and after. A stored patch
would be smaller, but masking a secret could break it, and two patches cannot be compared.
"""

from __future__ import annotations

import dataclasses
import difflib
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from ranktrack._model import secret_files
from ranktrack._model.entries import CodeEntry, CodeFile, TextEntry
from ranktrack._model.secret_files import FileKind
from ranktrack._model.secrets import MASK, process_masker

ELSEWHERE = "imported-from-elsewhere"
"""Files from outside the checkout are kept under this folder, since a patch cannot reach beyond that."""

_PLAIN_PATH = re.compile(r"[\w./+-]+", re.ASCII)


@dataclasses.dataclass
class Code:
    """What all of an attempt's `CodeEntry`s add up to. Its fields mean what theirs do."""

    commit: str | None = None
    files: dict[str, CodeFile] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)
    packages: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, entry: CodeEntry) -> None:
        self.commit = entry.commit or self.commit
        self.files.update((file.path, file) for file in entry.files)
        self.left_out |= entry.left_out
        self.doubts |= entry.doubts
        self.packages |= entry.packages

    def texts_changed_by(self, entry: CodeEntry) -> Iterator[TextEntry]:
        """Yields what backends get of the code, as far as an entry that was just added has changed it."""
        if entry.files:
            yield TextEntry("code/changes.diff", patch(self.files.values()), entry.time)
        if entry.packages:
            lines = [f"{name}=={version}\n" for name, version in sorted(self.packages.items())]
            yield TextEntry("code/packages.txt", "".join(lines), entry.time)


def masked(path: str, text: str) -> str:
    """Returns a file's text as it is kept."""
    kind = secret_files.kind_of(PurePosixPath(path)) or FileKind.DATA
    text = secret_files.without_known(text, kind, process_masker.known)
    return secret_files.without_recognised(text, kind)[0]


def differing_files(old: Code, new: Code) -> list[CodeFile]:
    """Returns the files that differ between two attempts, as far as they themselves have kept both texts.

    An untracked module that only the old one has imported is left out, since it may well still be there.
    """
    found = []
    for path in sorted({*old.files, *new.files} - {*old.left_out, *new.left_out}):
        in_old = old.files.get(path)
        in_new = new.files.get(path)
        if in_old and in_new:
            found.append(in_new._replace(before=in_old.after))
        elif in_new and old.commit == new.commit:
            found.append(in_new)
        elif in_old and in_old.before is not None and old.commit == new.commit:
            found.append(in_old._replace(before=in_old.after, after=in_old.before))
    return [file for file in found if file.before != file.after]


def patch(files: Iterable[CodeFile]) -> str:
    """Returns a patch that `git apply` takes."""
    return "".join(line for file in sorted(files, key=lambda file: file.path) for line in _patch_lines(file))


def _patch_lines(file: CodeFile) -> Iterator[str]:
    if file.before == file.after:
        return
    old_name = _quoted(f"a/{file.path}")
    new_name = _quoted(f"b/{file.path}")
    mode = "100755" if file.is_executable else "100644"
    yield f"diff --git {old_name} {new_name}\n"
    if file.before is None:
        yield f"new file mode {mode}\n"
        old_name = "/dev/null"
    if file.after is None:
        yield f"deleted file mode {mode}\n"
        new_name = "/dev/null"

    # A masked line would not match the checkout, so the context shrinks to avoid one.
    for context in (3, 2, 1):
        lines = list(
            difflib.unified_diff(_lines(file.before), _lines(file.after), old_name, new_name, n=context)
        )
        if not any(line.startswith(" ") and MASK in line for line in lines):
            break
    for line in lines:
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _lines(text: str | None) -> list[str]:
    """Splits at newlines alone, as git does. `str.splitlines` also splits at form feeds and more."""
    return io.StringIO(text, newline="\n").readlines()


def _quoted(path: str) -> str:
    return path if _PLAIN_PATH.fullmatch(path) else json.dumps(path, ensure_ascii=False)
