"""`ranktrack diff`: one run's code as a patch, or what differs between two runs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from rich.text import Text

from ranktrack._capture import git
from ranktrack._cli.render import terminal
from ranktrack._journal.read import summary
from ranktrack._journal.read.attempts import attempts_of
from ranktrack._journal.read.replay import Replay
from ranktrack._model import code
from ranktrack._model.code import Code
from ranktrack._model.entries import CodeFile
from ranktrack._model.records import TrackerError
from ranktrack._model.text import printable
from ranktrack._runtime.warnings import say
from ranktrack._worker.code import why_not_code

_COLOURS = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}


def print_patch(folder: Path, attempt: int | None) -> None:
    """Prints the patch on stdout, and on stderr what it applies to and what it lacks."""
    kept = code_of(_replay(folder), attempt)
    base = f"commit {kept.commit}" if kept.commit else "an empty folder"
    say(f"apply this to {base}" if kept.files else f"no file that was kept differs from {base}")
    for path, why in kept.left_out.items():
        say(printable(f"{path} was not kept: {why}"))
    for path, why in kept.doubts.items():
        say(printable(f"{path} may differ from what ran: {why}"))
    _print_diff(code.patch(kept.files.values()))


def print_differences(old_folder: Path, new_folder: Path) -> None:
    """Prints the params and versions that differ, and then the patch from the first run's code."""
    old = _replay(old_folder)
    new = _replay(new_folder)
    lines = _section("params", old.contents.params, new.contents.params)
    try:
        old_code = code_of(old, None)
        new_code = code_of(new, None)
    except TrackerError as error:
        _print_lines([*lines, terminal.line(str(error), "yellow")])
        return
    lines += _section("versions", _versions(old, old_code), _versions(new, new_code))

    if not add_committed_files(old_code, new_code):
        note = "committed files are not compared: run this in a checkout that has the runs' commits"
        lines.append(Text(note, "yellow"))
    for path, why in (old_code.left_out | new_code.left_out).items():
        lines.append(terminal.line(f"{path} is not compared: {why}", "yellow"))
    files = code.differing_files(old_code, new_code)
    _print_lines(lines or ([] if files else [Text("no code, version or param differs")]))
    _print_diff(code.patch(files))


def _replay(folder: Path) -> Replay:
    summary.load(folder)  # It refuses a newer format.
    return Replay(folder, skipped=say).advance()


def code_of(replay: Replay, attempt: int | None) -> Code:
    """Returns the code of an attempt, counted from 1, or else of the last that has kept any."""
    attempts = attempts_of(replay.folder, replay.contents, writer_is_alive=False)
    by_attempt = {each.number: each.index for each in attempts if replay.contents.facts[each.index].code}
    if not by_attempt:
        raise TrackerError(f"the run {replay.folder.name} has kept no code")
    if attempt is not None and attempt not in by_attempt:
        numbers = ", ".join(map(str, by_attempt))
        raise TrackerError(
            f"the run {replay.folder.name} has no code of attempt {attempt}: choose from {numbers}"
        )
    return replay.code(by_attempt[attempt or max(by_attempt)])


def _versions(replay: Replay, kept: Code) -> dict[str, str | None]:
    provenance = replay.contents.provenance
    return {
        "commit": kept.commit,
        **{name: provenance.get(name) for name in ("python", "cuda")},
        **kept.packages,
    }


def _section(title: str, old: Mapping[str, object], new: Mapping[str, object]) -> list[Text]:
    def shown(values: Mapping[str, object], name: str) -> str:
        return terminal.line(values[name]).plain if name in values else "(none)"

    # The values themselves would not do, since True == 1 and NaN != NaN.
    names = [name for name in sorted({*old, *new}) if repr(old.get(name, ...)) != repr(new.get(name, ...))]
    rows = [terminal.line(f"  {name}: {shown(old, name)} -> {shown(new, name)}") for name in names]
    return [Text(title.upper(), "bold"), *rows, Text()] if rows else []


def add_committed_files(old: Code, new: Code) -> bool:
    """Gives both runs every file in which they may differ. Returns False if git here lacks a commit."""
    if old.commit == new.commit:
        return True
    checkout = git.checkout_of(Path.cwd())
    if checkout:
        with contextlib.suppress(git.GitError):
            changed = (
                git.changed_between(checkout, old.commit, new.commit) if old.commit and new.commit else []
            )
            paths = {*filter(str.isprintable, changed), *old.files, *new.files}
            for kept, commit in [(each, each.commit) for each in (old, new) if each.commit]:
                git.require_commit(checkout, commit)
                missing = sorted(paths - {*kept.files, *kept.left_out})
                kept.files |= {
                    file.path: file for file in _committed(checkout, commit, missing, kept.left_out)
                }
            return True
    return False


def _committed(checkout: Path, commit: str, paths: list[str], left_out: dict[str, str]) -> Iterator[CodeFile]:
    sizes = git.sizes(checkout, commit, paths)
    for path, size in sizes.items():
        why_not = why_not_code(PurePosixPath(path), size)
        if why_not:
            left_out[path] = why_not
    contents = git.contents(checkout, commit, [path for path in sizes if path not in left_out])
    for path in paths:
        text = code.masked(path, contents[path].decode(errors="replace")) if path in contents else None
        yield CodeFile(path, text, text)


def _print_lines(lines: list[Text]) -> None:
    if lines:
        terminal.console().print(Text("\n").join(lines), soft_wrap=True)


def _print_diff(patch: str) -> None:
    """Prints a patch exactly, unless it goes to a terminal, where it is made inert and coloured."""
    if sys.stdout.isatty():
        _print_lines([Text(line, _COLOURS.get(line[:1], "")) for line in printable(patch).splitlines()])
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(patch.encode())
