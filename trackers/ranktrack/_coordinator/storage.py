"""All that the coordinator knows of the run folder and the deliveries."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from ranktrack._coordinator.plan import RunPlan, open_run
from ranktrack._coordinator.recorder import Recorder
from ranktrack._delivery.positions import DELIVERY
from ranktrack._delivery.uploads import Uploads, sync_command
from ranktrack._journal import files
from ranktrack._journal.frozen_disk import call_unless_stuck
from ranktrack._journal.replay import Replay
from ranktrack._journal.writer import JournalWriter
from ranktrack._model.blocks import Block
from ranktrack._model.endings import Verdict
from ranktrack._model.entries import Logged
from ranktrack._model.messages import NextSteps
from ranktrack._model.secrets import Masker
from ranktrack._runtime import Warnings, say, start_thread, wait_until

_RESCUE_AFTER = 10.0
"""At the end, a folder that has not answered for this long is given up."""
CLOSE_WAIT = 2.0


class Storage:
    """Owns one attempt's recorder, journal writer and uploads, from `__init__` to `close` or `discard`.

    Any thread may call `store_file` and read the properties. The rest is for the coordinator's
    thread, and waits for the disk only in `__init__`, and to read earlier attempts.

    A `tentative` run is the safety copy of a process that does not know its rank yet. It is always
    a new run, delivers nothing, and leaves staged files where they are.
    """

    def __init__(
        self, plan: RunPlan, world_size: int, masker: Masker, warn: Warnings, *, tentative: bool = False
    ) -> None:
        self.plan, self._warn, self._made_root = plan, warn, not plan.root.exists()
        folder, self._run = open_run(plan, world_size, tentative=tentative)
        self._attempt = folder.size
        self._writer = JournalWriter(folder, self._run, warn)
        self._recorder = Recorder(self._writer, self._run, masker, keeps_staged=tentative)
        self._staging = files.Staging()
        self._rescue: threading.Thread | None = None
        self._has_ended = False
        self._writer.start()
        self._place = self._writer.place
        self._uploads = Uploads(folder.path, self._attempt, warn, plan.cwd)
        online = plan.backends if plan.mode == "online" and not tentative else {}
        self._awaits_sync = not online.keys() >= set(self._run.backends)
        for name, instance in online.items():
            self._uploads.start(name, instance, plan.options.get(name, {}), plan.finish_timeout)

    @property
    def run_id(self) -> str:
        return self._run.id

    @property
    def folder(self) -> Path:
        """Where the run is now: it may have been moved."""
        return self._writer.place.path

    @property
    def urls(self) -> Mapping[str, str]:
        return self._uploads.urls

    @property
    def verdict(self) -> Verdict:
        return self._recorder.verdict

    @property
    def is_written(self) -> bool:
        """Whether all that was added is in the journal, or cannot be while the disk is full or frozen."""
        return not self._recorder.has_unwritten and self._writer.is_written

    def read_history(self) -> dict[str, int]:
        """Each key's next step after earlier attempts. Call it once, before anything is added."""
        return self._recorder.resume(Replay(self.folder).advance()) if self._attempt else {}

    def take_answers(self) -> list[NextSteps]:
        return self._recorder.take_answers()

    def store_file(self, name: str, write: Callable[[Path], object]) -> str:
        """Has `write` make a file or folder, and returns the `path` for its entry. May raise OSError."""
        writer, folder = self._writer, self.folder
        if not writer.is_frozen:
            path = call_unless_stuck(
                lambda: files.store(folder, files.new_path(name), write), lambda: writer.is_frozen, self._warn
            )
            if not path.done():
                path.add_done_callback(
                    lambda late: None if late.exception() else files.delete(folder / late.result())
                )
            elif not isinstance(path.exception(), FileNotFoundError | NotADirectoryError):
                return path.result()
        # The folder is frozen, or gone for the moment. The disk thread moves the file in when it can.
        return self._staging.store_file(name, write)

    def add(self, entry: Logged) -> None:
        if not self._has_ended:
            self._recorder.add(entry)

    def add_points(self, block: Block) -> None:
        if not self._has_ended:
            self._recorder.add_points(block)

    def add_system(self, values: Mapping[str, float], at: float | None = None) -> None:
        """One point for each `system/NAME`, at the next system step."""
        if values and not self._has_ended:
            self._recorder.add_system(values, at or time.time())

    def set_world_size(self, size: int) -> None:
        self._recorder.set_world_size(size)

    def commit(self) -> None:
        """Hands what was added to the disk, and looks after the deliveries."""
        if not self._has_ended:
            self._recorder.commit()
        # Superseded artifacts are kept for the backends that only a later `sync` reaches.
        self._writer.commit(0 if self._awaits_sync else self._uploads.have_artifacts_to)
        if self._place != (place := self._writer.place):
            self._place = place
            self._uploads.move_to(place.path, is_old_frozen=self._rescue is not None)
        self._uploads.poll()

    def end(self) -> None:
        """Writes the end entry. Whatever is added after this is ignored."""
        if not self._has_ended:
            self._has_ended = True
            self._recorder.end()
            self._uploads.hurry()
            self.commit()

    def poll_end(self, seconds_left: float) -> bool:
        """Returns whether there is nothing more to wait for, or no more time."""
        self._rescue_if_stalled(min(_RESCUE_AFTER, seconds_left))
        writer = self._writer
        is_stored = writer.has_ended and not self._is_rescuing  # first: `commit` must see the final place
        self._uploads.watch_time(seconds_left)
        self.commit()
        return seconds_left <= 0 or (is_stored and self._uploads.have_ended)

    def close(self) -> None:
        """Ends the run if `end` has not, and lets go of everything within a few seconds."""
        with self._warn.on_error("ending the run"):
            self.end()
        with self._warn.on_error("ending the run"):
            wait_until(lambda: self._writer.has_ended or self._writer.is_frozen, CLOSE_WAIT)
            self._rescue_if_stalled(0)
            wait_until(lambda: not self._is_rescuing, CLOSE_WAIT)
            self.commit()
        with self._warn.on_error("ending the deliveries"):
            self._uploads.close()
        if self._writer.close(CLOSE_WAIT):
            self._staging.close()
        if not self._writer.has_ended:
            self._warn(f"{self.folder} does not answer, so the end of the run is not stored")
        elif self.plan.mode == "offline":
            to = "" if self._run.backends else "BACKEND"
            say(f"the run is offline. To deliver it: {sync_command(self.folder, to)}")

    def discard(self) -> None:
        """Removes a tentative run, in place of `close`."""
        self._has_ended = True
        is_gone = self._writer.close(CLOSE_WAIT, discard=True)
        self._staging.close()
        if is_gone and self._made_root:
            with contextlib.suppress(OSError):  # other runs are in it
                self.plan.root.rmdir()

    @property
    def _is_rescuing(self) -> bool:
        return self._rescue is not None and self._rescue.is_alive()

    def _rescue_if_stalled(self, patience: float) -> None:
        if not (self._rescue or self._writer.has_ended) and self._writer.stalled_for > max(patience, 1):
            self._rescue = start_thread("rescue", self._move_to_a_copy, self._warn)

    def _move_to_a_copy(self) -> None:
        frozen = self.folder
        try:
            self._writer = self._writer.rescue([files.FILES, DELIVERY, *self.plan.backends])
        except OSError as error:
            self._warn(f"{frozen} does not answer, and no copy of the run can be made: {error}")
        else:
            self._warn(
                f"{frozen} does not answer, and lacks the end of the run. The whole run is in "
                f"{self.folder}: keep that folder in its place, and sync or resume only that one"
            )
