"""Runs an uploader in the test's own thread."""

from pathlib import Path

from ranktrack._delivery.reports import Reporter, UploaderControl, UploadTask
from ranktrack._delivery.uploader import deliver
from ranktrack._runtime.warnings import Warnings


def sync_to(create, name, *, folder="runs/r", options=None, report=print, control=None):
    """Does what `ranktrack sync` does for the backend that `create` gives. Returns whether it has all."""
    task = UploadTask(Path(folder).absolute(), name, options or {}, None, 60)
    reporter = Reporter(report, task.options, in_trainer=False)
    return deliver(task, create, control or UploaderControl(is_sync=True), reporter, Warnings())
