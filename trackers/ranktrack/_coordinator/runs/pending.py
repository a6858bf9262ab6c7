"""Carries out the plan for a pending run. The package's docstring says what a pending run is.

`Runs` first tries `commit_in_place`. If the plan needs another folder, it opens the planned run, and has
`RunWriter.copy_into` bring over what was logged.
"""

from __future__ import annotations

import os
from pathlib import Path

from msgspec.structs import asdict, replace

from ranktrack._coordinator.runs.plan import RunPlan, continued_summary, new_summary
from ranktrack._coordinator.writer.run_writer import RunWriter
from ranktrack._journal.layout import is_run
from ranktrack._model.entries import RunSummary
from ranktrack._runtime.warnings import Warnings


def note_likely_plan(writer: RunWriter, plan: RunPlan) -> None:
    """Records what a pending run is likely to become, so that a restart can recognise it after a kill.

    It is for the plan of a rank other than 0, which a lower rank may still overrule.
    """
    writer.expected_id = plan.public_id
    is_new_run = plan.folder == writer.folder or not is_run(plan.folder)
    if is_new_run and not plan.parent:
        config = plan.config
        writer.set_summary(
            replace(writer.summary, project=config.project, group=config.group, launch=asdict(plan.marks))
        )


def commit_in_place(writer: RunWriter, plan: RunPlan, warn: Warnings) -> bool:
    """Gives the run the plan's labels, id and backends, and renames its folder if the id is another.

    Returns False, and leaves the run uncommitted, if the plan needs a folder that this one cannot become.
    """
    if plan.parent:  # A fork's journal must begin with its parent's history.
        return False
    if plan.folder != writer.folder and (plan.role or not _can_be_renamed(writer, plan.folder)):
        return False

    before = writer.summary
    if writer.is_pending:  # What `note_likely_plan` has recorded may not be the lowest rank's.
        before = replace(before, project=writer.plan.config.project, group=writer.plan.config.group)
    writer.set_summary(_committed_summary(writer, before, plan, warn))
    if not writer.move_folder(plan.folder):  # Another job has just taken the id.
        writer.set_summary(before)
        return False
    writer.adopt_plan(plan)
    return True


def _can_be_renamed(writer: RunWriter, path: Path) -> bool:
    """A folder whose name the user has given may hold the script's own files, which must stay there."""
    may_leave = writer.can_move and not (writer.has_users_folder_name or writer.plan.role)
    return may_leave and not os.path.lexists(path)


def _committed_summary(writer: RunWriter, before: RunSummary, plan: RunPlan, warn: Warnings) -> RunSummary:
    """Returns the run's summary with the plan's labels, as far as the run can still take them."""
    asked = new_summary(plan, plan.run_id, before.world_size)
    after = replace(
        continued_summary(before, asked), stalled_since=before.stalled_since, outcome=before.outcome
    )
    if writer.can_move:
        after = replace(after, id=asked.id, project=asked.project or before.project, backends=asked.backends)
    elif writer.has_started_uploads:
        # On a backend, another project would be another run. That holds for a run without a project too.
        after = replace(after, project=before.project)
    if asked.project not in (None, after.project) and not writer.has_earlier_attempts:
        warn(f"the project {asked.project!r} was given after the backends had opened the run: it stays")
    return after
