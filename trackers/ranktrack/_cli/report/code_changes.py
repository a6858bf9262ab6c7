"""Makes the patches on the page: of a run's code, between its attempts, and between runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ranktrack._cli.commands import diff
from ranktrack._cli.render import terminal
from ranktrack._cli.runs import RunDetails
from ranktrack._model import code
from ranktrack._model.code import Code
from ranktrack._model.entries import CodeFile
from ranktrack._model.text import cut

_MOST_PATCHES = 10
_LONGEST_PATCH = 40_000
_MOST_NOTES = 20


class Patch(NamedTuple):
    title: str
    outcome: str
    lines: list[str]
    notes: list[str]


def of_run(run: RunDetails) -> list[Patch]:
    """Returns what each of the last attempts changed, the latest first, and then the last one's own patch."""
    attempts = [each for each in run.attempts if run.replay.contents.facts[each.index].code]
    kept = {each.number: run.replay.code(each.index) for each in attempts[-_MOST_PATCHES:]}
    if not kept:
        return []
    patches = [
        _between(f"From attempt {old} to attempt {new}", kept[old], kept[new])
        for new, old in itertools.pairwise(reversed(kept))
    ]
    last = run.replay.code(attempts[-1].index)  # The comparison has added the commits' files to the others.
    title = f"Changes to commit {last.commit[:10]}" if last.commit else "Code with no git commit"
    notes = [f"{path} was not kept: {why}" for path, why in last.left_out.items()]
    notes += [f"{path} may differ from what ran: {why}" for path, why in last.doubts.items()]
    if len(attempts) > len(kept):
        notes.insert(0, f"Only the last {len(kept)} attempts are compared.")
    changed = [patch for patch in patches if patch.lines or patch.notes]
    return [*changed, _patch(title, last.files.values(), notes)]


def of_runs(labels: Mapping[RunDetails, str]) -> list[Patch]:
    """Compares the first run that has kept its code with the next few."""
    having = [
        run for run in labels if any(run.replay.contents.facts[each.index].code for each in run.attempts)
    ]
    return [
        _between(
            f"From {labels[having[0]]} to {labels[run]}",
            diff.code_of(having[0].replay, None),
            diff.code_of(run.replay, None),
        )
        for run in having[1 : 1 + _MOST_PATCHES]
    ]


def _between(title: str, old: Code, new: Code) -> Patch:
    notes = []
    is_whole = diff.add_committed_files(old, new)
    if not is_whole:
        notes.append("Committed files are not compared: write the report in a checkout that has the commits.")
    before, after = ({"commit": each.commit, **each.packages} for each in (old, new))
    for name in sorted({*before, *after}):
        if before.get(name) != after.get(name):
            notes.append(f"{name}: {before.get(name) or 'none'} -> {after.get(name) or 'none'}")
    notes += [f"{path} is not compared: {why}" for path, why in (old.left_out | new.left_out).items()]
    patch = _patch(title, code.differing_files(old, new), notes)
    if is_whole:
        return patch
    return patch._replace(outcome=f"at least {patch.outcome}" if patch.lines else "cannot be compared")


def _patch(title: str, files: Iterable[CodeFile], notes: list[str]) -> Patch:
    changed = [file for file in files if file.before != file.after]
    text = cut(code.patch(changed), _LONGEST_PATCH, "; `ranktrack diff` has all")
    if len(notes) > _MOST_NOTES:
        notes = [*notes[:_MOST_NOTES], f"`ranktrack diff` has {len(notes) - _MOST_NOTES:,} more."]
    outcome = f"{len(changed) or 'no'} {terminal.plural('file', len(changed))}"
    return Patch(title, outcome, text.splitlines(), notes)
